"""No offset of a generated kernel leaves its range, and execution gives the offsets that Python does."""

import itertools
import os
import random

import pytest

from codemods.core import form
from codemods.core.execution import TRUE
from codemods.core.ranges import Range, Ranges, point
from codemods.core.sizes import Between, atoms_in, evaluated
from codemods.triton.concrete import Arguments, ConcreteLaunch
from patcher.diagnose.journal import Tensor
from tests.codemods import snippets
from tests.codemods.core import programs

SEEDS = range(int(os.environ.get("KPATCH_SEEDS", 200)))
LANGUAGES = {"triton": (programs.in_triton, programs.triton_program), "cuda": (programs.in_cuda, programs.cuda_program)}


class Given(Ranges):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def leaf(self, node):
        return point(self.sizes[node.size.spelling]) if isinstance(node, form.Input) else super().leaf(node)


def launches(seed):
    rng = random.Random(seed)
    return [{name: rng.choice([1, 2, 3, 5, 9]) for name in ("n", "m", "programs")} for _ in range(3)]


def number_of(access):
    return int(access.tensors[0][1:-4])


def encloses(found, sizes, offsets, known=None):
    """A `Between` is one number for the whole launch, so some value of each has to do."""
    known = known or {}

    def value(amount):
        return evaluated(amount, lambda size: sizes[size.spelling], dict(known))

    open_ = [atom for atom in atoms_in(found) if isinstance(atom, Between) and atom not in known]
    if not open_:
        return value(found.low) <= min(offsets) and max(offsets) <= value(found.high)
    oldest = min(open_, key=lambda atom: atom.serial)
    low, high = map(value, oldest.parts)
    return any(encloses(found, sizes, offsets, known | {oldest: own}) for own in range(low, high + 1))


def checked(language, lines, seed=0):
    """How many ranges it could check."""
    (spell, lower), count = LANGUAGES[language], 0
    program, symbolic = lower(spell(lines)), Ranges()
    for sizes in launches(seed):
        stored = programs.run(lines, **sizes)
        for ranges, access in itertools.product((symbolic, Given(sizes)), program.accesses):
            offsets = [offset for own in stored[number_of(access)].values() for offset in own]
            found = ranges.under(access.conditions).of(access.address)
            if offsets and isinstance(found, Range):
                count += 1
                is_sound = ranges.allows(access.conditions) and encloses(found, sizes, offsets)
                assert is_sound, "\n".join([f"{seed} {access.tensors} {sizes} {offsets}", *lines])
    return count


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_offset_leaves_its_range(language):
    assert sum(checked(language, programs.Generator(seed).program(), seed) for seed in SEEDS) > 4 * len(SEEDS)


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(
    "text",
    [
        "u = (n != m)\nif (n == m):\n    store(1, u * 9, (pid < 9))\nstore(2, u * 9, (pid < 9))",
        "u = (n != m)\nif (n != m):\n    store(1, u * 9, (pid < 9))\nstore(2, u * 9, (pid < 9))",
        "store(1, ((pid + 2) | (lane < 2)), (pid < 9))",
        "store(1, pid, (((pid * 2 + 2) & (lane < 9)) == 0))",
    ],
)
def test_what_once_left_its_range(language, text):
    assert sum(checked(language, text.splitlines(), seed) for seed in range(4))


def test_the_lanes_of_a_search_compute_what_python_does():
    known = 0
    for seed in SEEDS[: len(SEEDS) // 2]:
        lines, sizes = programs.Generator(seed).program(), launches(seed)[0]
        [kernel] = snippets.kernels(programs.in_triton(lines))
        tensors = {name: Tensor("int8", [1], [1], 0, 1) for name in kernel.flow.parameters if name.endswith("_ptr")}
        search = ConcreteLaunch(kernel.flow, Arguments([sizes["programs"]], sizes, tensors)).search
        stored, finished = programs.run(lines, **sizes), programs.run([*lines, "store(0, 0, True)"], **sizes)[0]
        for access in search.accesses:
            for lane in search.lanes(access):
                place = lane.program[0], (*lane.position, 0)[0]
                if lane.address and lane.runs == TRUE and place in finished:
                    known += 1
                    assert lane.address.exact in stored[number_of(access)][place], (seed, place, access.tensors, lines)
    assert known > 4 * len(SEEDS)
