"""Choosing the width at launch, so that inputs which fit in 32 bits run the original's machine code."""

import ast
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from codemods.patches import Edit
from codemods.polynomial import Polynomial, Product
from codemods.request import Request
from codemods.triton.casts import Cast, Planner
from codemods.triton.gate_limits import limits
from codemods.triton.gate_terms import Term, Unbounded
from codemods.triton.launches import Site
from codemods.triton.overflows import Overflows
from codemods.triton.passing import keeps_compiled_kernel
from codemods.triton.ranked import find_overflows
from codemods.triton.signatures import add_arguments, add_parameters
from codemods.triton.spelling import spell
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
    try:
        launches = [edit for member in kernels for edit in _host_edits(member, request)]
    except Unbounded:
        return None
    return [*launches, *spell(planner, casts, gated, FLAG)]


def _host_edits(member: Overflows, request: Request) -> Iterator[Edit]:
    function = member.kernel.function
    if FLAG in function.module.source.segment(function.node):
        raise Unbounded
    # The default is wide, so a launch that kpatch cannot see stays right.
    yield add_parameters(function, {FLAG: "True"}, f"{function.language}.constexpr")
    # The condition has to hold even if a strided loop later takes the grid past its limit.
    member = find_overflows(member.kernel, replace(request.model, lifts_grid=True), request.possible)
    by_site: dict[Site, list[Polynomial[Term]]] = {}
    for launch in member.kernel.launches:
        if launch.site is None or not _takes_a_keyword(launch.site, request):
            raise Unbounded
        by_site.setdefault(launch.site, []).extend(limits(member, launch))
    for site, found in by_site.items():
        yield add_arguments(site.module.source, site.call, {FLAG: _condition(site, _distinct(found))})


def _takes_a_keyword(site: Site, request: Request) -> bool:
    return not keeps_compiled_kernel(site) and len(site.kernels) == 1 and site.module.path in request.paths


def _distinct(polynomials: Iterable[Polynomial[Term]]) -> list[str]:
    """The text of each limit that no other implies."""
    kept: list[Polynomial[Term]] = []
    for polynomial in map(_in_site_terms, polynomials):
        if not any(_covers(other, polynomial) for other in kept):
            kept = [*(other for other in kept if not _covers(polynomial, other)), polynomial]
    if not kept:
        raise Unbounded
    return [ast.unparse(ast.parse(_text(polynomial))) for polynomial in kept]


def _condition(site: Site, sizes: Sequence[str]) -> str:
    if len(sizes) == 1:
        return f"({sizes[0]}) >= 2**31" if sizes[0].startswith("0 if") else f"{sizes[0]} >= 2**31"
    source = site.module.source
    line = source.lines[(site.call.keywords or site.call.args)[-1].lineno - 1]
    indent, newline = line[: len(line) - len(line.lstrip())], source.newline(site.call.lineno)
    if len(one_line := f"max({', '.join(sizes)}) >= 2**31") + len(indent) + len(FLAG) < _LINE_LENGTH:
        return one_line
    inner = indent + ("\t" if "\t" in indent else "    ")
    return f"max({newline}{''.join(f'{inner}{size},{newline}' for size in sizes)}{indent}) >= 2**31"


def _covers(large: Polynomial[Term], small: Polynomial[Term]) -> bool:
    return large.covers(small, lambda unknown: not unknown.may_be_zero)


def _in_site_terms(polynomial: Polynomial[Term]) -> Polynomial[Term]:
    """With each tuned size at its largest, or at 1 where it divides."""
    total: Polynomial[Term] = Polynomial({})
    for product, factor in polynomial.terms.items():
        tuned = math.prod(term.at_most**power for term, power in product if term.at_most and power > 0)
        total += Polynomial({frozenset(item for item in product if not item[0].at_most): factor * tuned})
    return Polynomial({product: math.ceil(factor) for product, factor in total.terms.items()})


def _text(polynomial: Polynomial[Term]) -> str:
    quotients = sum(any(power < 0 for _, power in product) for product in polynomial.terms)
    # Each `//` rounds down by less than 1.
    terms = (polynomial + Polynomial.number(max(quotients - 1, 0))).terms
    texts = [(-len(product), _product_text(product, int(factor))) for product, factor in terms.items()]
    return " + ".join(text for _, text in sorted(texts)) or "0"


def _product_text(product: Product[Term], factor: int) -> str:
    ordered = sorted(product, key=lambda item: (item[0].may_be_zero, item[0].text))
    above = [term.text for term, power in ordered for _ in range(power)]
    # An empty tensor launches no program, and must not make the host divide by zero.
    below = [f" // max({term.text}, 1)" for term, power in ordered for _ in range(-power)]
    return " * ".join([str(factor)] * (factor != 1 or not above) + above) + "".join(below)
