"""Each fixture is patched to its expected text, and that text is run and compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.codemods import run_scenarios
from tests.codemods.snippets import findings, patched

CASES = sorted(folder.parent for folder in run_scenarios.FIXTURES.glob("*/before"))
PATCHED = [case for case in CASES if (case / "after").exists()]
LEFT_ALONE = [case for case in CASES if case not in PATCHED]
ORDERED = sorted(folder.parent for folder in run_scenarios.ATOMICS.glob("*/after"))


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def read(folder: Path):
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """What a case does before and after its patch. One process runs every case of a mode."""
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    by_mode = {}

    def of(case, mode, stages=("before", "after")):
        if mode not in by_mode:
            command = [sys.executable, run_scenarios.__file__, mode]
            by_mode[mode] = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert by_mode[mode].returncode == 0, by_mode[mode].stderr
        found = tuple(json.loads(by_mode[mode].stdout)[f"{case.name}/{stage}"] for stage in stages)
        if found[0].startswith("skipped: "):
            pytest.skip(found[0].removeprefix("skipped: "))
        return found

    return of


@each(LEFT_ALONE)
def test_is_left_alone(case):
    assert findings(read(case / "before")) == []
    assert not (case / "scenario.py").exists()


@each(PATCHED)
def test_is_patched_to_the_expected_text(case):
    before = read(case / "before")
    assert before | patched(before) == read(case / "after") != before


@each(PATCHED)
def test_a_second_run_finds_nothing(case):
    assert findings(read(case / "after")) == []


@each(PATCHED)
def test_the_last_candidate_leaves_nothing_either(case):
    before = read(case / "before")
    assert findings(before | patched(before, candidate=-1)) == []


@each(PATCHED)
def test_is_wrong_before_and_right_after_in_the_interpreter(case, outcomes):
    assert outcomes(case, "interpret") == ("wrong", "right")


@each(PATCHED)
def test_compiles_for_sm_90(case, outcomes):
    assert outcomes(case, "compile") == ("compiled", "compiled")


@each(ORDERED)
def test_an_ordered_protocol_is_right_in_the_interpreter_and_compiles(case, outcomes):
    assert outcomes(case, "interpret", ["after"]) + outcomes(case, "compile", ["after"]) == ("right", "compiled")


@pytest.mark.gpu
@each(PATCHED)
def test_is_wrong_before_and_right_after_on_the_gpu(case, outcomes):
    assert outcomes(case, "gpu") == ("wrong", "right")
