"""The paths through a compiled kernel, and what its values and branches depend on, whatever the instruction set."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from codemods.core.ordering import Scope
from patcher.verify.cuda.jobs import Line

START, END = 0, 1
THREAD, LANE = "%tid", "%laneid"

Edges = Mapping[int, Sequence[int]]
Test = frozenset[str]
"""What a condition is computed from. A compiler may compute one test twice, negate it, or turn `> 0` into `>= 1`."""


class Barrier(IntEnum):
    """The threads that an instruction holds."""

    NONE = 0
    WARP = 1
    SOME = 2
    BLOCK = 3


@dataclass(frozen=True)
class Instruction:
    """Operands are registers, numbers or the names of arguments."""

    name: str = ""
    lines: frozenset[Line] = frozenset()
    """Its own source line, and those of the calls through which it was inlined."""
    results: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()
    addends: frozenset[str] = frozenset()
    """The inputs that reach a result unscaled, as a pointer does."""
    guard: frozenset[str] = frozenset()
    address: frozenset[str] = frozenset()
    reads: bool = False
    writes: bool = False
    """These two are of memory that another block may see."""
    stashes: bool = False
    fetches: bool = False
    """These two are of any other memory."""
    strong: bool = False
    scope: Scope = Scope.DEVICE
    releases: bool = False
    acquires: bool = False
    barrier: Barrier = Barrier.NONE

    @property
    def is_access(self) -> bool:
        return self.reads or self.writes


class Flow:
    """`instructions` begins with stand-ins for `START` and `END`. Each is known by its index."""

    def __init__(self, instructions: Sequence[Instruction], links: Iterable[tuple[int, int]]) -> None:
        self.instructions = instructions
        self.after: dict[int, list[int]] = defaultdict(list)
        self.before: dict[int, list[int]] = defaultdict(list)
        for source, target in links:
            self.after[source].append(target)
            self.before[target].append(source)
        self._setters: dict[str, set[int]] = defaultdict(set)
        for index, instruction in enumerate(instructions):
            for result in instruction.results:
                self._setters[result].add(index)
        self._definitions = functools.cache(self._find_definitions)
        self._condition = functools.cache(lambda index: self.sources(index, instructions[index].guard))

    def __getitem__(self, index: int) -> Instruction:
        return self.instructions[index]

    def where(self, accepts: Callable[[Instruction], bool]) -> set[int]:
        return {index for index, instruction in enumerate(self.instructions) if accepts(instruction)}

    def walk(self, start: int, edges: Edges, stops: Callable[[int], bool]) -> set[int]:
        """All that can be reached. A path ends where it `stops`, unless other threads may skip that instruction."""
        seen, waiting = set[int](), list(edges[start])
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                if not (stops(index) and self[index].guard <= self[start].guard):
                    waiting += edges[index]
        return seen

    def _find_definitions(self, index: int, register: str) -> set[int]:
        setters = self._setters[register]
        return setters if len(setters) < 2 else setters & self.walk(index, self.before, setters.__contains__)

    def sources(self, index: int, operands: Iterable[str], unscaled: bool = False) -> tuple[set[int], frozenset[str]]:
        """The instructions that compute these operands, and the numbers, arguments and indices that they start from."""
        computing, leaves = set[int](), set[str]()
        waiting = [(index, operand) for operand in operands]
        while waiting:
            user, operand = waiting.pop()
            if not (definitions := self._definitions(user, operand)):
                leaves.add(operand)
            for definition in definitions - computing:
                computing.add(definition)
                inputs = self[definition].addends if unscaled else self[definition].inputs
                waiting += [(definition, name) for name in inputs]
        return computing, frozenset(leaves)

    def pointers(self, access: int) -> set[str]:
        """The arguments and variables that an address is an offset from."""
        _, leaves = self.sources(access, self[access].address, unscaled=True)
        return {leaf for leaf in leaves if leaf[0].isalpha() or leaf[0] == "_"}

    def has_own_address(self, access: int) -> bool:
        """Whether it differs from thread to thread."""
        return _varies(self.sources(access, self[access].address)[1])

    @cached_property
    def _postdominators(self) -> list[int]:
        """For each instruction, a bit for each one that is on all its ways to the end."""
        everything = (1 << len(self.instructions)) - 1
        masks, changed = [everything] * len(self.instructions), True
        masks[END] = 1 << END
        while changed:
            changed = False
            for index in range(len(masks) - 1, END, -1):
                mask = 1 << index | functools.reduce(operator.and_, (masks[i] for i in self.after[index]), everything)
                changed |= mask != masks[index]
                masks[index] = mask
        return masks

    @cached_property
    def deciders(self) -> Mapping[int, set[int]]:
        """For each instruction, the branches that decide whether it runs, and itself if it has a guard."""
        found: dict[int, set[int]] = defaultdict(set)
        for branch in self.where(lambda instruction: bool(instruction.guard)):
            for index in self._arms(branch) if len(self.after[branch]) > 1 else [branch]:
                found[index].add(branch)
        return found

    def _arms(self, branch: int) -> set[int]:
        def is_joined(index: int) -> bool:
            return index != branch and bool(self._postdominators[branch] >> index & 1)

        arms, waiting = set[int](), list(self.after[branch])
        while waiting:
            if (index := waiting.pop()) not in arms and not is_joined(index):
                arms.add(index)
                waiting += self.after[index]
        return arms

    @cached_property
    def _stashed(self) -> set[int]:
        return {source for i in self.where(lambda i: i.stashes) for source in self.sources(i, self[i].inputs)[0]}

    def turns_on(self, branch: int, read: int) -> bool:
        """Whether the value that was read decides the branch."""
        return read in self._condition(branch)[0] or self.is_handed(branch, read)

    def is_handed(self, branch: int, read: int) -> bool:
        """Whether it may do so by way of shared memory or a call."""
        return any(self[index].fetches for index in self._condition(branch)[0]) and read in self._stashed

    def choosers(self, index: int) -> set[Test]:
        """The tests that let only some threads get to an instruction. What a poll has seen is none."""
        conditions = map(self._condition, self.deciders[index])
        return {
            test - {"0", "1"}
            for computing, test in conditions
            if _varies(test) and not any(self[i].strong and self[i].reads for i in computing)
        }


def _varies(leaves: frozenset[str]) -> bool:
    return any(leaf.startswith((THREAD, LANE)) for leaf in leaves)
