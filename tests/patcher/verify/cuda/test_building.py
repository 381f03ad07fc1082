import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from patcher.errors import KpatchError
from patcher.verify.cuda import building, flags
from patcher.verify.cuda.building import Builder, BuildError, Unit
from patcher.verify.cuda.flags import ProjectFlags

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_hipcc = pytest.mark.skipif(not shutil.which("hipcc"), reason="needs hipcc, which scripts/setup-hip unpacks")
both = pytest.mark.parametrize(
    "arch", [pytest.param("sm_90", marks=needs_nvcc), pytest.param("gfx90a", marks=needs_hipcc)]
)
HEADER = b"#pragma once\n__device__ inline int scale(int n) { return n * 7001; }\n"
SOURCE = b"""#include "../include/scale.h"
#include <linked/scale.h>
namespace {
template <class T> __global__ void k(T* x, const char** file) { *x = scale(*x); *file = __FILE__; }
template __global__ void k<int>(int*, const char**);
}
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    folder = tmp_path / "my projéct, v2"
    (folder / "src").mkdir(parents=True)
    (folder / "include").mkdir()
    (folder / "linked").symlink_to(folder / "include")
    (folder / "include/scale.h").write_bytes(HEADER)
    (folder / "src/k.cuh").write_bytes(SOURCE)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def builder():
    with Builder() as builder:
        yield builder


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch):
    """Makes a script the only compiler, and returns the file that gets each compile's process id."""

    def install(script):
        program, log = tmp_path / "cuda/bin/nvcc", tmp_path / "log"
        program.parent.mkdir(parents=True)
        log.touch()
        program.write_text(f'#!/bin/sh\nPATH={os.defpath}\n[ "$1" = -c ] || exit 0\necho $$ >> {log}\n{script}\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
        return log

    return install


def unit_of(root, arch="sm_90"):
    return Unit(root / "src/k.cuh", root, (root / "include/scale.h",), (root,), arch.startswith("gfx"))


def failure(builder, unit, overlay, arch="sm_90"):
    with pytest.raises(BuildError) as caught:
        builder.build(unit, overlay, arch)
    return str(caught.value), caught.value.missing


@both
def test_a_replaced_header_is_the_only_difference(builder, root, arch):
    header, files = root / "include/scale.h", sorted(root.rglob("*"))
    original = builder.build(unit_of(root, arch), {}, arch)
    patched = builder.build(unit_of(root, arch), {header: HEADER.replace(b"7001", b"7003")}, arch)
    assert patched.ptx != original.ptx
    assert patched.ptx == original.ptx.replace("7001", "7003").replace(hex(7001), hex(7003))
    assert {str(header), str(root / "src/k.cuh")} <= set(re.findall(r'\.file\s+\d+ "(.*)"', patched.ptx))
    assert patched.cubin[:4] == (b"\x7fELF" if arch == "sm_90" else b"")
    assert (header.read_bytes(), sorted(root.rglob("*"))) == (HEADER, files)
    assert re.fullmatch(r"(nvcc|hipcc) \d+\.\d+", builder.compiler(arch != "sm_90"))


@both
@pytest.mark.parametrize("odd", ["a$b", "`echo a` $(echo b) 'c' \"d\", e;f\\g&%20"], ids=["dollar", "all"])
def test_no_name_is_read_by_a_shell(builder, root, arch, odd, monkeypatch):
    root = root.rename(root.with_name(odd))
    header, source = root / "include/scale.h", root / f"src/{odd}.cuh"
    outside, wheels = root.with_name(f"{odd} headers"), root / ".venv"
    for file in (outside / "outside.h", wheels / "torch/include/wheel.h", root / "src/a$b/near.h"):
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setattr(flags, "_package_folders", lambda name: [wheels / name])
    (root / "linked").unlink()
    (root / "linked").symlink_to("include")
    (root / "kpatch.toml").write_text(f"include-dirs = [{json.dumps(str(outside))}]")
    source.write_bytes(b'#include <outside.h>\n#include <wheel.h>\n#include "a$b/near.h"\n' + SOURCE)
    unit = replace(unit_of(root, arch), path=source)
    code = builder.build(unit, {header: HEADER.replace(b"7001", b"7003")}, arch).ptx
    assert "7003" in code or hex(7003) in code
    assert {str(header), str(source)} <= set(re.findall(r'\.file\s+\d+ "(.*)"', code))


@both
def test_an_error_in_host_code_has_its_real_place(builder, root, arch):
    overlay = {root / "include/scale.h": HEADER + b"#ifndef __CUDA_ARCH__\nint host() { return oops; }\n#endif\n"}
    message, missing = failure(builder, unit_of(root, arch), overlay, arch)
    assert re.fullmatch(r"include/scale\.h:4: .*oops.*", message)
    assert not missing


@both
def test_a_missing_header_says_what_to_set(builder, root, arch):
    message, missing = failure(builder, unit_of(root, arch), {root / "src/k.cuh": b"\n#include <a/b.h>\n"}, arch)
    assert message.startswith("src/k.cuh:2: cannot find a/b.h; set include-dirs in kpatch.toml")
    assert missing


@needs_nvcc
@pytest.mark.slow
def test_a_made_up_file_with_an_instruction_of_sm_90a(builder, root):
    text = '__global__ void k() {\n  asm volatile("wgmma.fence.sync.aligned;");\n}\n'
    unit = Unit(root / "nowhere/made.cpp", root, (), (), False, text)
    assert "wgmma" in builder.build(unit, {}, "sm_90").ptx
    assert re.match(r"nowhere/made\.cpp:2: .*wgmma", failure(builder, unit, {}, "sm_80")[0])


@needs_nvcc
@pytest.mark.slow
def test_a_header_that_only_a_flag_brings_in_is_replaced(builder, root):
    (root / "kpatch.toml").write_text('compiler-flags = ["-include", "include/scale.h"]')
    unit = Unit(root / "made.cu", root, (), (), False, "__global__ void k(int* x) { *x = scale(*x); }")
    assert "7003" in builder.build(unit, {root / "include/scale.h": HEADER.replace(b"7001", b"7003")}, "sm_80").ptx


@needs_nvcc
def test_a_replacement_that_the_compiler_would_miss_is_an_error(builder, root):
    unit = replace(unit_of(root), text=f'#include "{root}/include/scale.h"\n')
    message, missing = failure(builder, unit, {root / "include/scale.h": b"broken"})
    assert message.startswith("include/scale.h is included by an absolute path")
    assert missing


@needs_nvcc
def test_headers_of_wheels_come_after_the_toolkit(builder, root, monkeypatch):
    folder = root.parent / "site packages/nvidia/cu0/include"
    folder.mkdir(parents=True)
    (folder / "cuda_runtime.h").write_text("#error another release")
    (folder / "from_wheel.h").write_text("#error found")
    monkeypatch.syspath_prepend(root.parent / "site packages")
    message, _ = failure(builder, replace(unit_of(root), text="#include <from_wheel.h>\n"), {})
    assert message.endswith("from_wheel.h:1: #error found")


def test_a_missing_compiler_says_what_to_install(builder, root, monkeypatch):
    for name in ("PATH", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH"):
        monkeypatch.setenv(name, str(root))
    assert builder.compiler(hip=False) is None
    assert failure(builder, unit_of(root), {})[0] == "nvcc is not on PATH: install the CUDA toolkit, or set CUDA_HOME"
    assert failure(builder, unit_of(root, "gfx90a"), {}) == (
        "hipcc is not on PATH: install ROCm, or set ROCM_PATH",
        True,
    )


def test_threads_share_a_build_and_its_error(builder, root, fake_nvcc):
    log = fake_nvcc("sleep 0.1; echo 'nvcc fatal   : no'; exit 1")
    with ThreadPoolExecutor(4) as threads:
        results = set(threads.map(lambda n: failure(builder, unit_of(root), {root / f"{n}.h": b""}), range(8)))
    assert results == {("src/k.cuh: nvcc fatal : no", False)}
    assert len(log.read_text().split()) == 1


def test_a_slow_compiler_is_stopped(builder, root, fake_nvcc, monkeypatch):
    fake_nvcc("sleep 60")
    monkeypatch.setattr(building, "_SECONDS", 0.2)
    assert failure(builder, unit_of(root), {}) == ("src/k.cuh: compiling was stopped after 0.2 s", True)


def test_closing_stops_the_compilers_and_wakes_every_thread(builder, root, fake_nvcc):
    log = fake_nvcc("sleep 60")
    with ThreadPoolExecutor(4) as threads:
        builds = [threads.submit(builder.build, unit_of(root), {}, f"sm_{n}") for n in range(4)]
        while not log.read_text():
            time.sleep(0.01)
        builder.close()
        assert all(isinstance(build.exception(5), KpatchError) for build in builds)
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.read_text().split()[0]), 0)


@pytest.fixture
def flags_of(root, monkeypatch):
    monkeypatch.setattr(flags, "_installed", lambda hip: [])

    def of(name, *entries, hip=False):
        (root / "build-gpu").mkdir(exist_ok=True)
        entries = [{"directory": str(root / "build-gpu"), **entry} for entry in entries]
        (root / "build-gpu/compile_commands.json").write_text(json.dumps(entries))
        found = ProjectFlags(root).of(root / name, [], hip)
        return " ".join(f"{flag.name}{flag.value}" for flag in found).replace(str(root), "")

    return of


def test_only_flags_that_shape_the_code_are_kept(root, flags_of):
    (root / "includes.rsp").write_text('-I"../include" -isystem=/opt/x')
    command = (
        "ccache nvcc -ccbin ./cc -DA=1 -D B -UC --options-file ../includes.rsp -std=gnu++20 --use_fast_math -O0 -G"
        " -Xcompiler=-fplugin=p.so,-mavx2 -Xcudafe -DNO -MD -MF k.d -gencode arch=compute_80,code=sm_80 --fmad false"
        " --pre-include ../include/scale.h '-DWHEN=$(date)' --expt-extended-lambda -dc ../src/k.cu -o k.o"
    )
    assert flags_of("src/k.cu", {"file": "../src/k.cu", "command": command}) == (
        "-std=c++20 -fmad=false -rdc=true -DA=1 -DB -UC -I/include -isystem/opt/x --use_fast_math -Xcompiler=-mavx2"
        " -include/include/scale.h --expt-extended-lambda"
    )


def test_a_header_takes_the_nearest_entry_in_its_language(flags_of):
    entries = [
        {"file": "../far/k.cu", "arguments": ["nvcc", "-DFAR"]},
        {"file": "../src/a.cu", "arguments": ["nvcc", "-DNEAR"]},
        {"file": "../src/k.cpp", "arguments": ["c++", "-DHOST"]},
        {"file": "../src/k.cu", "arguments": ["clang++", "-x", "hip", "-DAMD", "-Xclang", "-include-pch"]},
    ]
    assert flags_of("src/k.cuh", *entries) == "-std=c++17 -DNEAR"
    assert flags_of("src/k.cuh", *entries, hip=True) == "-std=c++17 -DAMD"


def test_settings_add_to_the_defaults(root, flags_of):
    (root / "kpatch.toml").write_text('include-dirs = ["a"]\ncompiler-flags = ["-Ib", "-std=c++20", "-ccbin=g++-12"]')
    assert flags_of("k.cu") == "-std=c++20 -I/a -I/b -ccbin=g++-12 --expt-relaxed-constexpr --extended-lambda"


def test_only_files_that_include_torch_get_its_standard(root, monkeypatch):
    (root / "include/ATen").mkdir()
    (root / "include/ATen/ATen.h").write_text("#error C++20 or later")
    monkeypatch.setattr(flags, "_package_folders", lambda name: [root])
    assert flags.default_standard([SOURCE]) == "c++17"
    assert flags.default_standard([SOURCE, b"#include <torch/all.h>"]) == "c++20"


@pytest.mark.parametrize("text", [None, "{", "[1]", "[{}]"])
def test_a_bad_list_of_commands_is_named(root, text):
    (root / "kpatch.toml").write_text('compile-commands = "commands.json"')
    if text:
        Path("commands.json").write_text(text)
    with pytest.raises(KpatchError, match=r"^commands\.json: "):
        ProjectFlags(root)
