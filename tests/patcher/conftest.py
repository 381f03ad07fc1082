from pathlib import Path

import pytest

from codemods.priors.model import SizeModel
from codemods.request import Request
from codemods.search import find_patches
from codemods.triton.analysis import kernel_named, kernels_in
from codemods.triton.modules import Project
from codemods.triton.ranked import find_overflows
from patcher.verify.plan.planner import Change

FILE = Path("/project/ops.py")


@pytest.fixture(scope="session")
def example():
    return lambda name: (Path(__file__).parents[2] / f"examples/{name}.py").read_text()


@pytest.fixture(scope="session")
def candidates():
    """The text of a file under each candidate of its first patch."""

    def texts(source):
        project = Project({FILE: source.encode()})
        patch = next(patch for patch in find_patches(project, Request(frozenset([FILE]))) if patch.candidates)
        return [project.edited_sources(candidate.edits)[0].text for candidate in patch.candidates]

    return texts


@pytest.fixture(scope="session")
def change():
    """The first kernel of a file, before and after."""

    def make(before, after, cures_all=True):
        then, now = (Project({FILE: text.encode()}) for text in (before, after))
        original = kernels_in(then, [FILE])[0]
        overflows = find_overflows(original, SizeModel(), possible=False)
        return Change(original, kernel_named(now, original.function.id), then, now, overflows, cures_all)

    return make
