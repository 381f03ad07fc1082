"""Each CUDA and HIP fixture is patched to its expected text, and that text is compiled and run."""

import fcntl
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from patcher.outcomes import patched_files
from patcher.pipeline import decide
from patcher.survey import survey
from patcher.verify.policy import DEFAULT_SLOWDOWN, Policy
from patcher.verify.verdicts import Verdict

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "fixtures/cuda"
CASES = sorted(folder.parent for folder in FIXTURES.glob("*/*/before"))
LEFT_ALONE = [case for case in CASES if case.name.startswith("keep-")]
WITHOUT_FIX = [case for case in CASES if case.name.startswith("no-fix-")]
PATCHED = [case for case in CASES if case not in LEFT_ALONE + WITHOUT_FIX]
VERSIONS = [case / "before" for case in CASES] + [case / "after" for case in PATCHED]

# A format that no longer matches its operand, or a narrowing in braces, is only a warning.
NVCC_FLAGS = ["-std=c++17", "--extended-lambda", "-Werror=all-warnings", f"-I{FIXTURES}", f"-I{FIXTURES}/hip-on-cuda"]
HIPCC_FLAGS = ["-std=c++17", "-Werror=format", "--offload-arch=gfx1030", "--offload-arch=gfx90a"]
# The oldest target of CUDA 13. It takes the other `#if` branches, and a newer GPU runs it from its PTX.
OLD_TARGET = "sm_75"
OUTCOMES = {0: "right", 1: "wrong"}


def name_of(folder: Path):
    return folder.relative_to(FIXTURES).as_posix()


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=name_of)


def read(folder: Path):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def host_code(folder: Path):
    """All but the bodies of kernels and device functions."""
    body = re.compile(rb"(?ms)^((?:static )?__(?:global|device)__ (?!__host__)[^{;]*\{\n).*?^\}")
    return {name: body.sub(rb"\1", text) for name, text in read(folder).items()}


def targets(case: Path, usual: str):
    branches = any(b"__CUDA_ARCH__" in text for text in read(case / "before").values())
    return [usual, OLD_TARGET] if branches else [usual]


@pytest.fixture
def apply(tmp_path):
    """The findings in a copy of a folder, and its files as `kpatch apply --require none` leaves them."""

    def to(folder: Path):
        found = survey([shutil.copytree(folder, tmp_path / folder.name)], select=None, possible=False, fixes=True)
        assert found.skipped == []
        outcomes = decide(found, Policy(Verdict.UNCHECKED, DEFAULT_SLOWDOWN))
        changed = {path.name: text for path, text in patched_files(found.project, outcomes).items()}
        return found.findings, read(folder) | changed

    return to


def compile_with(compiler: str, *arguments):
    program = shutil.which(compiler, path=os.pathsep.join([*os.get_exec_path(), str(ROOT / ".hip/bin")]))
    if program is None:
        pytest.skip(f"needs {compiler}, which is not on PATH")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


def run(driver: Path, size: str):
    # A large run takes up to 9 GiB, and a GPU that many test processes share has room for few of those.
    with (FIXTURES / "harness.cuh").open() as lock:
        if size == "large":
            fcntl.flock(lock, fcntl.LOCK_EX)
        result = subprocess.run([driver, size], capture_output=True, text=True, timeout=60)
    print(driver.name, size, result.stdout, result.stderr)
    return OUTCOMES.get(result.returncode, "not run")


@each(LEFT_ALONE)
def test_is_left_alone(case, apply):
    assert apply(case / "before") == ([], read(case / "before"))


@each(WITHOUT_FIX)
def test_is_found_with_a_reason_for_no_fix(case, apply):
    findings, files = apply(case / "before")
    assert {finding.rule for finding in findings} == {case.parent.name}
    assert all(finding.no_fix for finding in findings)
    assert files == read(case / "before")


@each(PATCHED)
def test_is_patched_to_the_expected_text(case, apply):
    findings, files = apply(case / "before")
    assert {finding.rule for finding in findings} == {case.parent.name}
    assert files == read(case / "after") != read(case / "before")


@each(PATCHED)
def test_a_second_run_finds_nothing(case, apply):
    assert apply(case / "after") == ([], read(case / "after"))


@pytest.mark.parametrize("version", VERSIONS, ids=name_of)
def test_compiles_with_nvcc(version, tmp_path):
    case = version.parent
    # The driver includes every source of its case.
    sources = [case / "main.cu"] if version.name == "after" else [*version.glob("*.cu"), *version.glob("*.hip")]
    # `--cubin` checks host code too but generates none, which takes a third of the time.
    output = "--cubin" if host_code(version) == host_code(case / "before") else "--compile"
    assert sources
    for source in sources:
        for target in targets(case, "sm_90"):
            # Relocatable, since a kernel may call a function that is only declared.
            flags = [*NVCC_FLAGS, f"-arch={target}", f"-I{version}", "-x", "cu", "-rdc=true", output]
            compile_with("nvcc", *flags, source, "-o", tmp_path / "kernel.o")


@pytest.mark.parametrize("version", [v for v in VERSIONS if (v.parent / "before/kernel.hip").exists()], ids=name_of)
def test_compiles_with_hipcc(version, tmp_path):
    compile_with("hipcc", *HIPCC_FLAGS, "-c", version / "kernel.hip", "-o", tmp_path / "kernel.o")


@pytest.mark.gpu
@pytest.mark.parametrize(("version", "when_large"), [("before", "wrong"), ("after", "right")])
@each(PATCHED)
def test_is_wrong_on_the_gpu_only_when_large_and_unpatched(case, version, when_large, tmp_path):
    for target in targets(case, "native"):
        driver = tmp_path / target
        compile_with("nvcc", *NVCC_FLAGS, f"-arch={target}", f"-I{case / version}", case / "main.cu", "-o", driver)
        assert (run(driver, "small"), run(driver, "large")) == ("right", when_large)
