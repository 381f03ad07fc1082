"""Planning the checks of a patch that orders a signalling protocol."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from codemods.core.ordering import Lack, Scope
from codemods.priors.model import Role
from codemods.triton.analysis import Kernel
from codemods.triton.atomics import call_of
from codemods.triton.protocols import Kind, Step, protocol_steps, widest_scopes
from codemods.triton.release_atomics import faults
from patcher.verify.jobs import TURN, Lifted, Ordering, Protocol, Trial
from patcher.verify.plan.pairing import Pairing
from patcher.verify.plan.scenarios import fits_grid
from patcher.verify.plan.sketch import Sketch

_PROGRAMS = 8192
_MAX_ELEMENTS = 2**28
# Locks, values under each, and warps. Which of them races depends on the GPU.
_SHAPES = ((256, 8192, 8), (64, 2048, 4), (256, 4096, 16), (16, 8192, 8))
_SERIAL = """

@triton.jit
def kpatch_serial({turn}, {declared}):
    me = triton.language.program_id(1) + triton.language.num_programs(1) * triton.language.program_id(2)
    me = triton.language.program_id(0) + triton.language.num_programs(0) * me
    while triton.language.atomic_add({turn}, 0) != me:
        pass
    {kernel}({passed})
    triton.language.debug_barrier()
    triton.language.atomic_xchg({turn}, me + 1)
"""


def changed_steps(original: Kernel, patched: Kernel) -> list[Step]:
    """The patched kernel's protocol, if it has fewer faults than the original's."""
    # Any parameter may be a flag that another kernel waits on.
    anywhere = dict.fromkeys([*original.flow.parameters, *patched.flow.parameters], Scope.DEVICE)
    before, after = (faults(kernel, anywhere) for kernel in (original, patched))
    if len(after) >= len(before) and _system_wide(patched) <= _system_wide(original):
        return []
    faulty = {step.access for step in after}
    return [
        step
        for step in protocol_steps(patched) or protocol_steps(patched, anywhere)
        if not (step.remote and step.access in faulty)
    ]


def _system_wide(kernel: Kernel) -> int:
    """How many of its tensors have an atomic of system scope, which only another kernel may show to be needed."""
    return list(widest_scopes(kernel).values()).count(Scope.SYSTEM)


def _ordering(step: Step) -> Ordering:
    needed = (lack in step.needs for lack in (Lack.ACQUIRE, Lack.RELEASE, Lack.BARRIER_BEFORE))
    return Ordering(ast.unparse(call_of(step.access)), *needed)


def plan_protocol(steps: Sequence[Step], pairing: Pairing, lifted: Lifted, sketches: Sequence[Sketch]) -> Protocol:
    orderings = map(_ordering, steps)
    runnable = not any(step.remote for step in steps)
    serial = _serial(pairing.patched, lifted) if all(step.kind is not Kind.FLAG for step in steps) else None
    stress = [
        trial for sketch in sketches if runnable for shape in _SHAPES if (trial := _stress(pairing, sketch, *shape))
    ]
    return Protocol(tuple(dict.fromkeys(orderings)), runnable, serial, tuple(stress))


def _serial(kernel: Kernel, lifted: Lifted) -> Lifted:
    """Blocks start in the order of their ids, so each can wait for the one before it."""
    function = kernel.function
    declared = (
        name + ": triton.language.constexpr" * ("constexpr" in function.annotation(name))
        for name in function.parameters
    )
    text = _SERIAL.format(
        turn=TURN, declared=", ".join(declared), kernel=function.name, passed=", ".join(function.parameters)
    )
    return replace(
        lifted, modules={**lifted.modules, lifted.entry: lifted.modules[lifted.entry] + text}, function="kpatch_serial"
    )


def _stress(pairing: Pairing, small: Sketch, locks: int, values: int, warps: int) -> Trial | None:
    sizes = {Role.ROWS: _PROGRAMS, Role.ELEMENTS: _PROGRAMS * values, Role.HIDDEN: values, Role.OTHER: locks}
    sketch = pairing.sketcher.sketch(small.scenario.sized(sizes))
    if not fits_grid(sketch.inputs.grid) or sketch.elements > _MAX_ELEMENTS or sketch.programs > 4 * _PROGRAMS:
        return None
    trial = pairing.trial(sketch)
    original, patched = (replace(c, options={"num_warps": warps, **c.options}) for c in (trial.original, trial.patched))
    return replace(trial, original=original, patched=patched)
