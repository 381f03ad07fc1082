"""The C++ litmus kernels, compiled. The finder's verdicts on them, and its patches, are tested with the codemods."""

import itertools
import shutil
import subprocess
from contextlib import nullcontext

import pytest

from codemods.patches import Edit
from codemods.priors.model import SizeModel
from codemods.project import Project
from patcher.verify.cuda.building import Builder
from patcher.verify.cuda.changes import Change
from patcher.verify.cuda.compiling import Compilation, Settled
from patcher.verify.cuda.orderings import read_protocol
from patcher.verify.verdicts import Verdict
from tests.codemods.cuda.test_litmus import (
    BARRIER,
    FENCE,
    RELAXED,
    SCOPES,
    WAIT,
    by_ref,
    by_wait,
    in_hip,
    in_ptx,
    passing,
)

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_hipcc = pytest.mark.skipif(not shutil.which("hipcc"), reason="needs hipcc")

NVCC = ["nvcc", "-lineinfo", "-ptx"]
HIPCC = ["hipcc", "-O3", "-S", "--cuda-device-only", "-gdwarf-4", "-gline-tables-only"]
LACKS = {"before": "a barrier before it", "release": "release", "acquire": "acquire", "after": "a barrier after it"}
NARROW = "the scope of the GPU"


def table(spell, scope):
    """Each kernel as the arguments of `passing`, with the links that it lacks."""
    for kept in itertools.product((False, True), repeat=4):
        has = dict(zip(LACKS, kept, strict=True))
        signal, wait = spell(*(order if has[order] else "relaxed" for order in ("release", "acquire")), scope)
        links = {"before": BARRIER * has["before"], "release": "", "acquire": "", "after": BARRIER * has["after"]}
        yield {"signal": signal, "wait": wait, **links}, {LACKS[link] for link in LACKS if not has[link]}


def with_fences(signal, wait, fence):
    right = {"signal": signal, "wait": wait, "release": fence, "acquire": fence}
    yield right, set()
    yield from ((right | {link: ""}, {lack}) for link, lack in LACKS.items())


def judged(cases, path, header, target):
    """Compiles all at once. For each, its text, what it lacks, and what is found."""
    text, kernels = header, []
    for number, (parts, lacks) in enumerate(cases):
        kernel = passing(**parts).partition("void run")[0].replace("void kernel", f"void kernel{number}")
        accesses = (parts["signal"], parts["wait"].splitlines()[-1].strip())
        rows = enumerate(kernel.splitlines(), text.count("\n") + 1)
        kernels.append((kernel, lacks, [(path, n) for n, row in rows if row.strip() in accesses]))
        text += kernel
    path.write_text(text)
    command = [*HIPCC, f"--offload-arch={target}"] if path.suffix == ".hip" else [*NVCC, f"-arch={target}"]
    code = subprocess.run([*command, "-o", "-", path], capture_output=True, text=True, check=True).stdout
    # As the builder does, join each file's folder and name.
    code = code.replace('" "', "/")
    for kernel, lacks, lines in kernels:
        reading = read_protocol(code, lines)
        assert reading.lines == set(lines), kernel
        yield kernel, lacks, {gap.lack for gap in reading.gaps}


@needs_nvcc
def test_ptx_shows_just_the_links_that_are_missing(tmp_path):
    cases = [case for spelling in RELAXED.values() for case in with_fences(*spelling)]
    for spell in (in_ptx, by_ref, by_wait):
        block, *_, device, system = SCOPES[spell]
        cases += [*table(spell, device), *table(spell, system)]
        cases += [(parts, {NARROW}) for parts, lacks in table(spell, block) if not lacks]
    for kernel, lacks, found in judged(cases, tmp_path / "litmus.cu", "#include <cuda/atomic>\n", "sm_90"):
        assert found == lacks, kernel


@needs_hipcc
@pytest.mark.parametrize("target", ["gfx90a", "gfx1030"])
def test_amd_s_assembly_shows_the_links_that_are_missing(tmp_path, target):
    counted = with_fences("atomicAdd(flag, 1);", WAIT, FENCE)
    cases = [*table(in_hip, "AGENT"), *counted, *with_fences(*RELAXED["volatile"])]
    # A barrier waits for the block's writes, and that is all that a release within the GPU does.
    cases = [(parts, lacks - {"release"} if parts.get("before", BARRIER) else lacks) for parts, lacks in cases]
    voted = "}\nint seen = 0; while (__syncthreads_and(!seen)) if (threadIdx.x == 0)\nseen = *(volatile int*)flag;"
    cases.append(({"signal": "atomicAdd(flag, 1);", "wait": voted, "acquire": f"{FENCE} {{", "after": ""}, set()))
    release, acquire = zip(*(in_hip("release", "acquire", scope) for scope in ("AGENT", "SYSTEM")), strict=True)
    for sent, received in itertools.product((0, 1), repeat=2):
        parts = {"signal": release[sent], "wait": acquire[received], "release": "", "acquire": ""}
        cases.append((parts, {"the scope of the system"} if sent != received and target == "gfx90a" else set()))
    for kernel, lacks, found in judged(cases, tmp_path / "litmus.hip", "#include <hip/hip_runtime.h>\n", target):
        assert found == lacks, kernel


def compiled(folder, name, original, patched):
    """The notes of the checks that need no GPU, and the verdict if they settle it."""
    path = folder / name
    path.write_text(original)
    before = Project({path: original.encode()})
    after = before.edited([Edit(path, 0, len(original), patched)])
    old, new = (project.cuda.kernels_in([path])[0] for project in (before, after))
    with Builder() as builder:
        compilation = Compilation(Change(old, new, before, after, SizeModel(), False, True), builder, nullcontext())
        with pytest.raises(Settled) as settled:
            compilation.run(None)
    return compilation.notes, settled.value.evidence


@needs_nvcc
def test_both_halves_of_a_protocol_between_kernels_are_read(tmp_path):
    text = """\
__global__ void send(int* data, int* flag) {{
  data[0] = 1; {}
  atomicExch(flag, 1);
}}
__global__ void receive(int* data, int* flag) {{
  while (!atomicAdd(flag, 0)) {{}}
  {} data[1] = data[0];
}}
"""
    _, evidence = compiled(tmp_path, "pair.cu", text.format("", ""), text.format(FENCE, ""))
    assert evidence.verdict is Verdict.REJECTED
    assert evidence.reason.endswith("pair.cu:6 lacks acquire")
