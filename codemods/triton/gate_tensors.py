"""What a gate may ask of the tensors that a launch passes, without raising in any call that works today."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from codemods.core.gate import NoGate
from codemods.triton.addresses import Addresses
from codemods.triton.launches import Site
from codemods.triton.values import Condition, Op, ancestors

_STORAGE = "{0}.untyped_storage().size() // {0}.element_size()"


@dataclass(frozen=True)
class Passed:
    """What the text of one argument comes to, in every call."""

    is_tensor: bool
    """Where a variant of the kernel does not access it, it may be None, a number or anything else."""
    is_dense: bool


def spans(tensors: dict[str, Passed]) -> str:
    """The most elements that any of `tensors` spans.

    A view may hold few elements and span many, so only a tensor that is known to be dense is counted.
    """
    are_dense = all(own.is_dense for own in tensors.values())
    are_tensors = [own.is_tensor for own in tensors.values()]
    size = "{0}.numel()" if are_dense else _STORAGE
    if are_tensors == [True]:
        return size.format(*tensors)
    if are_dense and all(are_tensors):
        return f"max({', '.join(map(size.format, tensors))})"
    listed = f"({', '.join(tensors)}{',' * (len(tensors) == 1)})"
    each = f"{size.format('t')} for t in {listed}" + ("" if all(are_tensors) else " if isinstance(t, torch.Tensor)")
    # torch.compile cannot trace `default=0`.
    return f"max({each})" if any(are_tensors) else f"max([0, *({each})])"


def require_torch(site: Site) -> None:
    """Triton takes anything that has a `data_ptr`, such as Paddle's tensors, or what `triton.reinterpret` wraps."""
    module = site.module
    imports = (own for own in module.bindings(module.tree).get("torch", ()) if isinstance(own, ast.Import))
    if not any(own in module.tree.body for own in imports) or "reinterpret(" in module.source.text:
        raise NoGate("its tensors may not be torch's")


def always_accessed(addresses: Addresses) -> set[str]:
    """The parameters that are pointers in every variant of the kernel."""
    guards: dict[str, list[list[Condition]]] = {}
    for access in addresses.flow.accesses:
        for name in addresses.sure_bases(access.address):
            guards.setdefault(name, []).append([own for own in access.guard if picks_variant([own])])
    return {name for name, own in guards.items() if _are_exhaustive(own)}


def _are_exhaustive(guards: Sequence[Sequence[Condition]]) -> bool:
    """Whether one of them holds, whichever way each `if` goes."""
    if not all(guards):
        return True
    for test in dict.fromkeys(guard[0][0] for guard in guards):
        arms = ([guard[1:] for guard in guards if guard[0] == (test, holds)] for holds in (True, False))
        if all(map(_are_exhaustive, arms)):
            return True
    return False


def picks_variant(guard: Iterable[Condition]) -> bool:
    """Whether some constexpr may keep the guarded code from being compiled at all."""
    tests = [test for test, _ in guard if test.op is not Op.COUNTER]
    parts = ancestors(tests, lambda v: v.args if v.op in (Op.AND, Op.OR, Op.NOT, Op.SAME) else ())
    return any(part.constexpr for part in parts)
