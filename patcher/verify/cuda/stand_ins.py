"""Made-up headers for NVIDIA's host libraries, which a toolkit may lack and a kernel cannot call."""

import re
from collections.abc import Iterable

_HEADER = re.compile(r"(cublas|cusparse|cusolver|cufft|cudnn|nccl)(?:_v2|_api|Lt|Xt|Dn|Sp)?\.h")
_OPAQUE = re.compile(r"(?:Handle|Descr|Desc|Descriptor|Comm|Layout|Preference)_t$")
_INCLUDED = ("cuda_runtime.h", "library_types.h", "cuComplex.h", "cuda_fp16.h", "cuda_bf16.h")


def library_of(header: str) -> str | None:
    found = _HEADER.fullmatch(header)
    return found[1] if found else None


def names_of(library: str, text: str) -> set[str]:
    """Types, constants, and functions with their opening parenthesis."""
    constants = rf"{library.upper()}_[A-Z0-9_]+\b(?!\s*\()"
    return set(re.findall(rf"\b(?:{library}[A-Z]\w*(?:_t\b|\()|{constants})", text))


def stand_in(library: str, sources: Iterable[str]) -> str:
    """Declares what `sources` use of a library. Its functions are the host's, so a kernel that calls one fails."""
    guard = f"KPATCH_STANDS_IN_FOR_{library}"
    lines = [f"#ifndef {guard}", f"#define {guard}", *(f"#include <{name}>" for name in _INCLUDED)]
    for number, name in enumerate(sorted({name for text in sources for name in names_of(library, text)})):
        lines += [f"#ifndef {name.rstrip('(')}", _declaration(name, number), "#endif"]
    return "\n".join([*lines, "#endif", ""])


def _declaration(name: str, number: int) -> str:
    if name.endswith("("):
        result = "const char*" if name.endswith(("String(", "Name(")) else "int"
        return f"template <class... Given> {result} {name}Given...);"
    if name.endswith("_t"):
        return f"typedef struct {name}_* {name};" if _OPAQUE.search(name) else f"typedef int {name};"
    return f"constexpr int {name} = {number};"
