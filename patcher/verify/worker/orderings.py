"""Reading the order and scope of a protocol's atomics in the compiled PTX. A stress run alone would prove nothing."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from unittest import mock

from patcher.verify.jobs import Lifted, Ordering, Protocol, Trial
from patcher.verify.worker.compiling import Compiler
from patcher.verify.worker.loading import load
from patcher.verify.worker.stages import COMPILE_SECONDS, Progress, Rejected

_FILE = re.compile(r'\.file\s+(\d+)\s+"(?:[^"]*"\s+")?(?:[^"]*/)?(\w+)\.py"')
# A plain access may be given the line of an atomic near it, but has none of these.
_ORDERS = frozenset({"atom", "red", "relaxed", "acquire", "release"})
_INSTRUCTION = re.compile(r"\.loc\s+(\d+)\s+(\d+)|\b((?:atom|red|ld|st|bar|barrier)\.[\w.:]+)")


@dataclass(frozen=True)
class _Instruction:
    module: str | None
    line: int
    parts: frozenset[str]


def check_orderings(
    protocol: Protocol, lifted: Lifted, compiler: Compiler, trials: Sequence[Trial], progress: Progress
) -> None:
    progress.stage("reading the patch's PTX", COMPILE_SECONDS)
    # Triton's cache ignores file names, so it could return the line table of an equal kernel in another module.
    with mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="0", TRITON_ALWAYS_COMPILE="1"):
        kernel = load(lifted)
        listings = [compiler(kernel, trial.patched, trial.buffers).asm["ptx"] for trial in trials]
    found = [check_ptx(ptx, ordering, lifted) for ordering in protocol.orderings for ptx in listings]
    if trials and not any(found):
        raise Rejected("its atomics cannot be found in the PTX")


def _instructions(ptx: str) -> Iterator[_Instruction]:
    files = dict(_FILE.findall(ptx))
    module, line = None, 0
    for file, number, opcode in _INSTRUCTION.findall(ptx):
        if opcode:
            yield _Instruction(module, line, frozenset(opcode.split(".")))
        else:
            module, line = files.get(file), int(number)


def check_ptx(ptx: str, ordering: Ordering, lifted: Lifted) -> bool:
    """Whether this variant of the kernel has the atomic at all. Raises `Rejected` if it has it too weakly ordered."""
    if "atomic_" not in ordering.call.partition("(")[0]:
        raise Rejected(f"{ordering.call} is no atomic, so nothing orders it")
    places = {
        (name, number)
        for name, text in lifted.modules.items()
        for number, line in enumerate(text.split("\n"), 1)
        if ordering.call in line
    }
    seen, unfenced = False, False
    for instruction in _instructions(ptx):
        parts = instruction.parts
        if parts & {"bar", "barrier"}:
            unfenced = False
        elif parts & _ORDERS and "global" in parts and (instruction.module, instruction.line) in places:
            seen = True
            needs = {
                "acquire": ordering.acquires and not parts & {"acquire", "acq_rel"},
                "release": ordering.releases and not parts & {"release", "acq_rel"},
                "a scope of the GPU or the system": not parts & {"gpu", "sys"},
                "a barrier before it": ordering.barrier and unfenced,
            }
            if lacking := [name for name, lacks in needs.items() if lacks]:
                raise Rejected(f"in the PTX, {ordering.call} lacks {lacking[0]}")
        elif "global" in parts and "ld" not in parts:
            unfenced = True
    return seen
