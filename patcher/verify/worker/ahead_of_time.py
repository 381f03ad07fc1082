"""With no GPU: compiling both versions for one NVIDIA and one AMD target."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from patcher.verify.jobs import Buffer, Call, Job
from patcher.verify.messages import Machine
from patcher.verify.verdicts import Verdict
from patcher.verify.worker import machine_code
from patcher.verify.worker.compiling import compile_both, keeps_code, versions
from patcher.verify.worker.loading import load, scalar_arguments, triton_dtype
from patcher.verify.worker.orderings import check_orderings
from patcher.verify.worker.stages import COMPILE_SECONDS, Progress

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
_SHORT_NAMES = {"int1": "i1", "uint": "u", "int": "i"}


def check(job: Job, machine: Machine, progress: Progress) -> None:
    progress.stage("loading the kernel", COMPILE_SECONDS)
    original, patched = load(job.original), load(job.patched)
    compiled: dict[str, set[int]] = {name: set() for name in TARGETS}
    for name, target in TARGETS.items():
        for index, trial in enumerate(job.trials):
            if compile_both(partial(compile_for, target), original, patched, trial, progress, f" for {name}"):
                compiled[name].add(index)
    if job.protocol:
        trials = [job.trials[index] for index in compiled["sm_90"]]
        check_orderings(job.protocol, job.patched, partial(compile_for, TARGETS["sm_90"]), trials, progress)
    if targets := [name for name in TARGETS if compiled[name]]:
        progress.note(verdict=Verdict.COMPILED, reason=f"compiled for {' and '.join(targets)}, not run: {machine.lack}")
        progress.result = replace(progress.result, compiled=frozenset().union(*compiled.values()))
        progress.stage("comparing machine code", COMPILE_SECONDS)
        trials_for = {name: [job.trials[index] for index in compiled[name]] for name in TARGETS}
        same = all(keeps_code(partial(compile_for, TARGETS[n]), original, patched, trials_for[n]) for n in targets)
        pairs = (versions(partial(compile_for, TARGETS["sm_90"]), original, patched, t) for t in trials_for["sm_90"])
        has_budget = math.isfinite(job.max_slowdown)
        too_slow = has_budget and not same and any(machine_code.needs_more(*pair) for pair in pairs)
        progress.note(same_code=same, too_slow=too_slow)


def compile_for(target: Any, kernel: Any, call: Call, buffers: Mapping[str, Buffer]) -> Any:
    """Specialises on the arguments as a launch does."""
    scalars, signature, constants, aligned = scalar_arguments(call), {}, {}, []
    for position, parameter in enumerate(kernel.params):
        name, special = parameter.name, not parameter.do_not_specialize
        value = scalars.get(name, parameter.default)
        if name in buffers:
            signature[name] = "*" + _type_name(buffers[name].dtype)
            aligned.append(position)
        elif (
            parameter.is_constexpr
            or not isinstance(value, int | float)
            or (type(value) is int and value == 1 and special)
        ):
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = parameter.annotation_type or _scalar_type(value)
            aligned += [position] * (type(value) is int and value % 16 == 0 and special)
    attributes: Any = {(position,): [["tt.divisibility", 16]] for position in aligned}
    if "constants" in inspect.signature(ASTSource).parameters:  # Triton 3.2
        signature = {name: kind for name, kind in signature.items() if name not in constants}
        properties = {"tt.divisibility": aligned, "tt.equal_to": []}
        attributes = triton.backends.compiler.AttrsDescriptor.from_dict(
            {"arg_properties": properties, "cls": "AttrsDescriptor"}
        )
    return triton.compile(
        ASTSource(kernel, signature, constants, attributes), target=target, options=dict(call.options)
    )


def _type_name(dtype: str) -> str:
    name = str(triton_dtype(dtype))
    return next(
        (
            name.replace(long, short)
            for long, short in _SHORT_NAMES.items()
            if name == long or name.rstrip("0123456789") == long
        ),
        name,
    )


def _scalar_type(value: float) -> str:
    if isinstance(value, bool):
        return "i1"
    return "fp32" if isinstance(value, float) else "i32" if -(2**31) <= value < 2**31 else "i64"
