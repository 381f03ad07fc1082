"""Reading the order and scope of a protocol's atomics in the compiled PTX. A stress run alone would prove nothing."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from unittest import mock

from patcher.verify.jobs import Lifted, Ordering, Protocol, Trial
from patcher.verify.worker.compiling import Compiler
from patcher.verify.worker.loading import load
from patcher.verify.worker.stages import COMPILE_SECONDS, Progress, Rejected

_FILE = re.compile(r'\.file\s+(\d+)\s+"(?:[^"]*"\s+")?(?:[^"]*/)?(\w+)\.py"')
# A plain access may be given the line of an atomic near it, but has none of these.
_ORDERS = frozenset({"atom", "red", "relaxed", "acquire", "release"})
_STATEMENT = re.compile(
    r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)|(?P<label>[\w$]+):(?!:)"
    r"|(?P<predicate>@!?%?\w+\s+)?(?<![\w.%$])"
    r"(?P<opcode>(?:atom|red|ld|st|bar|barrier|fence|membar)\.[\w.:]+|(?:bra(?:\.uni)?|ret|exit)\b)(?P<operands>[^;]*);"
)
_AMONG_BLOCKS = frozenset({"gpu", "gl", "sys"})


@dataclass(eq=False)
class _Instruction:
    place: tuple[str | None, int]
    parts: frozenset[str]
    operands: str = ""
    predicated: bool = False
    before: list["_Instruction"] = field(default_factory=list)
    after: list["_Instruction"] = field(default_factory=list)

    @property
    def is_access(self) -> bool:
        return "global" in self.parts and bool(self.parts & {"atom", "red", "ld", "st"})

    @property
    def writes(self) -> bool:
        return self.is_access and "ld" not in self.parts

    @property
    def reads_data(self) -> bool:
        return self.is_access and "ld" in self.parts and not self.parts & _ORDERS

    @property
    def is_barrier(self) -> bool:
        return bool(self.parts & {"bar", "barrier"}) and not self.parts & {"warp", "arrive"}

    def fences(self, order: str) -> bool:
        """A fence that names no order has both."""
        one_way = self.parts & {"acquire", "release"}
        is_fence = bool(self.parts & {"fence", "membar"}) and "proxy" not in self.parts
        return is_fence and bool(self.parts & _AMONG_BLOCKS) and one_way <= {order}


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


def _instructions(ptx: str) -> list[_Instruction]:
    """The accesses, barriers, fences and branches, each linked with those that can run next to it."""
    files = dict(_FILE.findall(ptx))
    place: tuple[str | None, int] = (None, 0)
    listing, labels = list[_Instruction](), dict[str, int]()
    for match in _STATEMENT.finditer(re.sub(r"//.*", "", ptx)):
        if match["file"]:
            place = files.get(match["file"]), int(match["line"])
        elif match["label"]:
            labels[match["label"]] = len(listing)
        else:
            parts = frozenset(match["opcode"].split("."))
            listing.append(_Instruction(place, parts, match["operands"].strip(), bool(match["predicate"])))
    for position, instruction in enumerate(listing):
        falls_through = instruction.predicated or not instruction.parts & {"bra", "ret", "exit"}
        targets = [position + 1] if falls_through else []
        if "bra" in instruction.parts and instruction.operands in labels:
            targets.append(labels[instruction.operands])
        instruction.after = [listing[target] for target in targets if target < len(listing)]
        for following in instruction.after:
            following.before.append(instruction)
    return listing


def _reached(start: _Instruction, until: Callable[[_Instruction], bool], backwards: bool = False) -> set[_Instruction]:
    """What lies on the paths from `start`, each followed up to the first instruction that `until` accepts."""
    reached, pending = set[_Instruction](), [start]
    while pending:
        current = pending.pop()
        for neighbour in current.before if backwards else current.after:
            if neighbour not in reached and not until(neighbour):
                reached.add(neighbour)
                pending.append(neighbour)
    return reached


def _lacking(atomics: Sequence[_Instruction], fences: Sequence[_Instruction], ordering: Ordering) -> Iterator[str]:
    """`atomics` and `fences` are what one call compiled to. Its PTX or the plan can make it a wait or a signal."""

    def is_other_access(instruction: _Instruction) -> bool:
        return instruction.is_access and instruction not in atomics

    def follows_write(atomic: _Instruction, until: Callable[[_Instruction], bool]) -> bool:
        return any(other.writes and other not in atomics for other in _reached(atomic, until, backwards=True))

    def precedes_read(atomic: _Instruction, until: Callable[[_Instruction], bool]) -> bool:
        return any(other.reads_data for other in _reached(atomic, until))

    spins = any(atomic in _reached(atomic, is_other_access) for atomic in atomics)
    for atomic in atomics:
        parts = atomic.parts
        waits = ordering.acquires or (spins and bool(parts & {"ld", "cas"}))
        signals = ordering.releases or bool(parts & {"st", "red"})
        # A poll that can time out has its fence on one path only.
        acquires = parts & {"acquire", "acq_rel"} or any(fence.fences("acquire") for fence in fences)
        if waits and not acquires:
            unfenced = _reached(atomic, lambda other: other.fences("acquire"))
            if any(map(is_other_access, unfenced)):
                yield "acquire"
        if signals and not parts & {"release", "acq_rel"} and follows_write(atomic, lambda i: i.fences("release")):
            yield "release"
        if not parts & _AMONG_BLOCKS:
            yield "a scope of the GPU or the system"
        if ordering.barrier and follows_write(atomic, lambda other: other.is_barrier):
            yield "a barrier before it"
        if waits and atomic.predicated and precedes_read(atomic, lambda other: other.is_barrier):
            yield "a barrier after it"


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
    own = [instruction for instruction in _instructions(ptx) if instruction.place in places]
    atomics = [instruction for instruction in own if instruction.is_access and instruction.parts & _ORDERS]
    fences = [instruction for instruction in own if "fence" in instruction.parts]
    if lacking := next(_lacking(atomics, fences, ordering), None):
        raise Rejected(f"in the PTX, {ordering.call} lacks {lacking}")
    return bool(atomics)
