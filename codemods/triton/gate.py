"""Choosing the width at launch, so that inputs which fit in 32 bits run the original's machine code."""

import ast
import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import reduce

from codemods.core.gate import NoGate
from codemods.core.terms import UNIT, Product, Terms, added, joined, spelled_powers
from codemods.patches import Edit
from codemods.request import Request
from codemods.triton.analysis import Kernel
from codemods.triton.casts import Cast, Planner
from codemods.triton.gate_exits import GatedLaunch
from codemods.triton.gate_site import spelled
from codemods.triton.gate_tensors import Passed, always_accessed, require_torch, spans
from codemods.triton.launches import Site
from codemods.triton.passing import hidden_builtin, keeps_compiled_kernel, names_all_its_kernels
from codemods.triton.signatures import add_arguments, add_parameters
from codemods.triton.spelling import spell
from codemods.triton.tensors import is_dense
from codemods.triton.values import Value
from codemods.triton.widths import is_declared

FLAG = "INT64_OFFSETS"
_SHORT = 50


def gated_edits(planner: Planner, casts: Sequence[Cast], request: Request) -> list[Edit] | None:
    """None where no condition is sure to be right. A helper cannot see the flag, so its casts always act."""
    kernels = [member for member in planner.kernels if any(cast.function is member.kernel.function for cast in casts)]
    functions = {member.kernel.function for member in kernels}
    gated = [cast for cast in casts if cast.function in functions and not cast.narrows]
    if any(is_declared(value) for cast in casts for value in planner.values_at(cast)):
        return None  # An annotation cannot depend on a flag.
    if not gated or not planner.is_sound([cast for cast in casts if cast not in gated]):
        return None
    changed = planner.effect(casts).changed - planner.effect(cast for cast in casts if cast not in gated).wide
    try:
        launches = list(_host_edits([member.kernel for member in kernels], planner, changed, request))
    except NoGate:
        return None
    return [*launches, *spell(planner, casts, gated, FLAG)]


def _host_edits(
    kernels: Sequence[Kernel], planner: Planner, changed: Collection[Value], request: Request
) -> Iterator[Edit]:
    """A launch that picks one of several kernels passes one flag, which serves them all."""
    by_site: dict[Site, list[GatedLaunch]] = {}
    sites: dict[ast.Call, Site] = {}
    for kernel in kernels:
        function = kernel.function
        if FLAG in function.module.source.segment(function.node):
            raise NoGate("it has a gate already")
        # The default is wide, so a launch that kpatch cannot see stays right.
        yield add_parameters(function, {FLAG: "True"}, f"{function.language}.constexpr")
        for launch in kernel.launches:
            if launch.site is None or not _takes_a_keyword(launch.site, kernels, request):
                raise NoGate("a launch cannot take a keyword")
            site = sites.setdefault(launch.site.call, launch.site)
            by_site.setdefault(site, []).append(GatedLaunch(kernel.addresses, launch, planner, changed))
    for site, launches in by_site.items():
        if name := hidden_builtin(site, "min", "max", "isinstance"):
            raise NoGate(f"`{name}` has another meaning at the launch")
        yield add_arguments(site.module.source, site.call, {FLAG: _shortest_condition(launches)})


def _shortest_condition(launches: Sequence[GatedLaunch]) -> str:
    """A few products of sizes cost the host least. Many cost more than asking each tensor for its storage."""
    exact = _condition(launches, prefers_spans=False)
    if _tokens(exact) > _SHORT:
        with suppress(NoGate):
            return min(exact, _condition(launches, prefers_spans=True), key=_tokens)
    return exact


def _tokens(text: str) -> int:
    """No name's length counts."""
    return len(re.findall(r"\w+|\S", text))


def _takes_a_keyword(site: Site, gated: Sequence[Kernel], request: Request) -> bool:
    are_all_gated = {kernel.function for kernel in gated}.issuperset(site.kernels) and names_all_its_kernels(site)
    return are_all_gated and not keeps_compiled_kernel(site) and site.module.path in request.paths


def _tidy(texts: Sequence[str]) -> list[str]:
    """Each once, and with no parentheses around a lone operand."""
    return [ast.get_source_segment(text, ast.parse(text, mode="eval").body) or text for text in dict.fromkeys(texts)]


def _condition(launches: Sequence[GatedLaunch], prefers_spans: bool) -> str:
    sizes, signed, margin = list[str](), list[str](), Terms()
    tensors, doubled = dict[str, Passed](), False
    accessed = set.intersection(*map(_accessed, launches))
    for launch in launches:
        gate, binding = launch.gate(prefers_spans), launch.site
        sizes, doubled = [*sizes, *map(_text, gate.bounds)], doubled or gate.doubles_spans
        signed += (size.spelling for size in gate.signed)
        for name, margins in gate.spans.items():
            if (tensor := spelled(binding.passed[name]) if name in binding.passed else None) is None:
                raise NoGate("the launch site cannot spell a tensor")
            if tensor != "(None)":
                tensors[tensor] = Passed(tensor in accessed, is_dense(binding.launch.arguments[name]))
                margin = reduce(joined, margins, margin)
    if tensors:
        require_torch(launches[0].site.site)
        sizes.append(spans(tensors) + " * 2" * doubled + f" + {_text(margin)}" * bool(margin))
    if not (sizes := _tidy(sizes)):
        raise NoGate("no size at the launch decides it")
    signs = f" or {_extreme('min', _tidy(signed))} < 0" if signed else ""
    return f"{_extreme('max', sizes)} >= 2**31{signs}"


def _accessed(launch: GatedLaunch) -> set[str | None]:
    """The text of each argument that is a pointer in every variant of the kernel."""
    passed = launch.site.passed
    return {spelled(passed[name]) for name in always_accessed(launch.addresses) if name in passed}


def _extreme(function: str, texts: Sequence[str]) -> str:
    """As the left side of a comparison."""
    if len(texts) > 1:
        return f"{function}({', '.join(texts)})"
    is_loose = isinstance(ast.parse(texts[0], mode="eval").body, ast.IfExp | ast.BoolOp | ast.Compare | ast.UnaryOp)
    return f"({texts[0]})" if is_loose else texts[0]


def _text(terms: Terms) -> str:
    quotients = sum("//" in _product_text(*term) for term in terms.items())
    if quotients > 1:
        terms = added(terms, {UNIT: quotients - 1})  # Each `//` rounds down by less than 1.
    texts = sorted((-len(product), _product_text(product, factor)) for product, factor in terms.items())
    return " + ".join(text for _, text in texts)


def _product_text(product: Product, factor: float) -> str:
    above, divisors = spelled_powers(product)
    # An empty tensor launches no program, and must not make the host divide by zero.
    below = [f"max({divisor}, 1)" for divisor in divisors]
    if product and factor <= 0.5:
        below.append(str(math.floor(1 / factor)))
    whole = math.ceil(factor)
    return " // ".join([" * ".join([str(whole)] * (whole != 1 or not above) + above), *below])
