"""Which files to compile so that a kernel, which may be a template in a header, comes out as code."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.declarations import Function, TemplateParameter
from codemods.cuda.launches import builds_as_hip
from codemods.cuda.sources import Sources
from codemods.cuda.values import Op
from patcher.discovery import build_root
from patcher.verify.cuda.building import Unit
from patcher.verify.cuda.stand_ins import library_of, names_of, stand_in

_COMPILED = (".cu", ".hip", ".cpp", ".cc", ".cxx")
_MAX_INCLUDERS = 3
_MAX_LEVELS = 3


def is_hip(sources: Sources, path: Path) -> bool:
    return builds_as_hip(sources.file(path))


def unit_of(analysis: Analysis, path: Path, text: str | None = None) -> Unit:
    """With `text`, a made-up file beside the header at `path`."""
    sources = analysis.sources
    closure = sources.closure(path)
    hip = is_hip(sources, path)
    folders = tuple(dict.fromkeys(filter(None, closure.values())))
    made_up = path.with_name(f"kpatch_{path.stem}{'.hip' if hip else '.cu'}")
    return Unit(made_up if text else path, build_root(path), tuple(closure), folders, hip, text)


def with_header(analysis: Analysis, kernel: Kernel, unit: Unit, header: str) -> Unit | None:
    """`unit` with a way to a header that the compiler missed: a folder just above it, or a stand-in."""
    above = unit.path.parents[:-2][:_MAX_LEVELS]
    folders = (folder for parent in above for folder in (parent, parent / "include"))
    if folder := next((f for f in folders if f not in unit.include_dirs and (f / header).is_file()), None):
        return replace(unit, include_dirs=(*unit.include_dirs, folder))
    library = None if unit.hip or header in dict(unit.stand_ins) else library_of(header)
    if library is None or any(names_of(library, own.syntax.text) for own in kernel.views[0].trace.functions):
        return None
    text = stand_in(library, (analysis.sources.file(path).bare for path in unit.headers))
    return replace(unit, stand_ins=(*unit.stand_ins, (header, text)))


def units_for(analysis: Analysis, kernel: Kernel) -> Iterator[Unit]:
    """The likeliest first."""
    sources, home = analysis.sources, kernel.id.path
    if home.suffix in _COMPILED:
        yield unit_of(analysis, home)
        return
    launchers = list(dict.fromkeys(launch.trace.function for launch in kernel.launches))
    words = {kernel.id.name, *(function.name for function in launchers)}
    macros = (
        macro for path in sources.closure(home) for found in sources.file(path).macros.values() for macro in found
    )
    words |= {m.name for m in macros if any(word in m.file.bare[m.start : m.end] for word in words)}
    named = {path for word in words for path in sources.mentioning(word)}
    includers = {path for path in (*named, *sources.mentioning(home.name)) if path.suffix in _COMPILED}
    includers = {path for path in includers if home in sources.closure(path)}
    ranked = sorted(sorted(includers, reverse=True), key=lambda path: (path not in named, len(sources.file(path).bare)))
    yield from (unit_of(analysis, path) for path in ranked[:_MAX_INCLUDERS])
    include = f'#include "{home.name}"\n'
    nearby = [function for function in launchers if function.syntax.file.path == home and not function.owner]
    for function in (*nearby[:2], kernel.function):
        given = _used_arguments(analysis, function)
        for element in ("float", "__half") if any(p.is_type for p in function.template_parameters) else ("",):
            prelude = "#include <cuda_fp16.h>\n" * (element == "__half")
            yield unit_of(
                analysis, home, f"{prelude}{include}auto* kpatch_instance = &{_instance(function, element, given)};\n"
            )


def _used_arguments(analysis: Analysis, function: Function) -> dict[str, int]:
    """The numbers that the header's own code gives a template."""
    calls = (
        call for trace in analysis.traces_naming(function.name, [function.syntax.file.path]) for call in trace.calls
    )
    callees = (call.callee.data for call in calls if call.callee.op is Op.FUNCTION)
    given = next((callee.template_arguments for callee in callees if callee.name == function.name), ())
    pairs = zip(function.template_parameters, given, strict=False)
    return {parameter.name: value.number for parameter, value in pairs if value.number is not None}


def _instance(function: Function, element: str, given: Mapping[str, int]) -> str:
    def argument(parameter: TemplateParameter) -> str:
        if parameter.is_type:
            return "int" if re.search(r"(?i)id|index|offset", parameter.name) else element
        spelled = parameter.syntax["type"].text
        number = 128 if re.search(r"(?i)thread|block_?size|dim|head_?size", parameter.name) else 2
        number = given.get(parameter.name, number)
        return "true" if spelled == "bool" else str(number) if re.search("int|size_t|unsigned", spelled) else "{}"

    required = [p for p in function.template_parameters if not p.syntax.kind.startswith(("optional", "variadic"))]
    name = "::".join(filter(None, (*function.namespaces, function.name)))
    return f"{name}<{', '.join(map(argument, required))}>" if function.template_parameters else name
