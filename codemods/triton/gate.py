"""Choosing the width at launch, so that inputs which fit in 32 bits run the original's machine code."""

import ast
import math
from collections.abc import Collection, Iterator, Sequence

from codemods.core.gate import Gate, NoGate
from codemods.core.terms import UNIT, Product, Terms, added, spelled_powers
from codemods.patches import Edit
from codemods.request import Request
from codemods.triton.analysis import Kernel
from codemods.triton.casts import Cast, Planner
from codemods.triton.gate_exits import GatedLaunch
from codemods.triton.gate_site import SiteBinding, spelled
from codemods.triton.launches import Site
from codemods.triton.passing import keeps_compiled_kernel
from codemods.triton.signatures import add_arguments, add_parameters
from codemods.triton.spelling import spell
from codemods.triton.tensors import symbol_of
from codemods.triton.values import Value
from codemods.triton.widths import is_declared

FLAG = "INT64_OFFSETS"
_LINE_LENGTH = 100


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
        launches = [edit for member in kernels for edit in _host_edits(member.kernel, planner, changed, request)]
    except NoGate:
        return None
    return [*launches, *spell(planner, casts, gated, FLAG)]


def _host_edits(kernel: Kernel, planner: Planner, changed: Collection[Value], request: Request) -> Iterator[Edit]:
    function = kernel.function
    if FLAG in function.module.source.segment(function.node):
        raise NoGate("it has a gate already")
    # The default is wide, so a launch that kpatch cannot see stays right.
    yield add_parameters(function, {FLAG: "True"}, f"{function.language}.constexpr")
    by_site: dict[Site, tuple[list[str], list[str]]] = {}
    for launch in kernel.launches:
        if launch.site is None or not _takes_a_keyword(launch.site, request):
            raise NoGate("a launch cannot take a keyword")
        lowered = GatedLaunch(kernel.addresses, launch, planner, changed)
        gate, (bounds, signed) = lowered.gate(), by_site.setdefault(launch.site, ([], []))
        bounds += [*map(_text, gate.bounds), *_spans(gate, lowered.site)]
        signed += (size.spelling for size in gate.signed)
    for site, (bounds, signed) in by_site.items():
        yield add_arguments(site.module.source, site.call, {FLAG: _condition(site, _tidy(bounds), _tidy(signed))})


def _takes_a_keyword(site: Site, request: Request) -> bool:
    return not keeps_compiled_kernel(site) and len(site.kernels) == 1 and site.module.path in request.paths


def _spans(gate: Gate, site: SiteBinding) -> Iterator[str]:
    """A view may hold few elements and span many, so only a tensor that is known to be dense is counted."""
    for name, margins in gate.spans.items():
        tensor = spelled(site.passed[name]) if name in site.passed else None
        if tensor is None:
            raise NoGate("the launch site cannot spell a tensor")
        symbol = symbol_of(site.launch.arguments[name])
        span = f"sum((n - 1) * s for n, s in zip({tensor}.shape, {tensor}.stride()))"
        if symbol and symbol.contiguous:
            span = f"{tensor}.numel()"
        for margin in margins if tensor != "(None)" else ():
            text = f"{span} + {_text(margin)}" if margin else span
            yield f"0 if {tensor} is None else {text}" if name in site.optional else text


def _tidy(texts: Sequence[str]) -> list[str]:
    """Each once, and with no parentheses around a lone operand."""
    return [ast.get_source_segment(text, ast.parse(text, mode="eval").body) or text for text in dict.fromkeys(texts)]


def _condition(site: Site, sizes: Sequence[str], signed: Sequence[str]) -> str:
    if not sizes:
        raise NoGate("no size at the launch decides it")
    signs = f" or {_extreme('min', signed)} < 0" if signed else ""
    source = site.module.source
    line = source.lines[(site.call.keywords or site.call.args)[-1].lineno - 1]
    indent, newline = line[: len(line) - len(line.lstrip())], source.newline(site.call.lineno)
    one_line = f"{_extreme('max', sizes)} >= 2**31{signs}"
    if len(sizes) == 1 or len(one_line) + len(indent) + len(FLAG) < _LINE_LENGTH:
        return one_line
    inner = indent + ("\t" if "\t" in indent else "    ")
    return f"max({newline}{''.join(f'{inner}{size},{newline}' for size in sizes)}{indent}) >= 2**31{signs}"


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
