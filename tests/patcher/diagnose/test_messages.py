import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.diagnose.log_names import base_name
from patcher.diagnose.messages import Kind, Reader, faults_in

TORCH = "RuntimeError: CUDA error: an illegal memory access was encountered"
ADVICE = "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
ASSERTED = "RuntimeError: CUDA error: device-side assert triggered"
GATHER = (
    "/src/Indexing.cu:1308: indexSelectLargeIndex: block: [4,0,0], thread: [{},0,0] "
    "Assertion `srcIndex < srcSelectDimSize` failed."
)
XID = "[ 91.201] NVRM: Xid (PCI:0000:3b:00): 31, pid={}, name=python, MMU Fault: ENGINE GRAPHICS faulted @ 0x7f10_2000."
SANITIZER = """\
========= Invalid __global__ write of size 4 bytes
=========     at put(float *, int)+0x90 in /ci/src/put.cuh:7
=========     by thread (3,0,0) in block (32768,1,0)
=========     Access to 0x7e0000000000 is out of bounds
=========     and is 8,589,934,592 bytes before the nearest allocation at 0x7e0200000000 of size 9,000,000,000 bytes
=========         Device Frame: void ops::fill<float, (int)4>(T1 *, int)+0x40 in /ci/src/fill.cu:21
=========     Saved host backtrace up to driver entry point at kernel launch time
=========         Host Frame: main [0x8c11] in app
=========
"""
TRITON = """\
Traceback (most recent call last):
  File "/ci/ops.py", line 30, in forward
    scale_kernel[(rows, cols)](
  File "/venv/triton/runtime/jit.py", line 330, in <lambda>
RuntimeError: Triton Error [CUDA]: {}
"""
SHADER = ":3:rocvirtual.cpp :3020: 81 us: [pid:7 tid:0x7f] ShaderName : _ZN3ops6gatherIfEEvPT_\n"


def hsa(node=1, address=0x7F3000):
    return f"Memory access fault by GPU node-{node} (Agent handle: 0x55aa) on address {address:#x}. Reason: Unknown.\n"


def faults(*texts):
    return list(faults_in("\n".join(text.rstrip("\n") for text in texts).split("\n")))


def only(*texts):
    (fault,) = faults(*texts)
    return fault


@pytest.mark.parametrize(
    "text",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: out of memory",
        "hipErrorOutOfMemory",
        "Queue 0x7f aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed to allocate",
        "FAILED tests/test_a.py::test_b - AssertionError: Tensor-likes are not close!",
        "IndexError: index out of range in self",
        "app: main.cpp:9: int main(): Assertion `index < size' failed.",
        'Thread 1 "app" received signal SIGSEGV, Segmentation fault.\n0x00007f11 in main () at main.cpp:3',
        "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors",
        '+ grep -c "Memory access fault by GPU node-1" out.txt',
        '    if "an illegal memory access was encountered" in str(error):',
        "tests/test_errors.py::test_name[cudaErrorIllegalAddress] PASSED",
        "NVRM: Xid (PCI:0000:3b:00): 45, pid=3, Ch 00000010",
        ADVICE,
    ],
)
def test_is_no_fault(text):
    assert faults(text) == []


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (TORCH, Kind.ILLEGAL_ADDRESS),
        (f"    | {TORCH}", Kind.ILLEGAL_ADDRESS),
        ("FAILED t.py::test_a - RuntimeError: CUDA error: an illegal memory acc...", Kind.ILLEGAL_ADDRESS),
        ("hipMemcpy returned hipErrorIllegalAddress", Kind.ILLEGAL_ADDRESS),
        ("cuCtxSynchronize: CUDA_ERROR_ILLEGAL_ADDRESS", Kind.ILLEGAL_ADDRESS),
        ("Queue aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: x", "illegal-address"),
        ("aborting with error : HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation", Kind.EXCEPTION),
        ("CUDA error: misaligned address", Kind.MISALIGNED),
        ("failed: unspecified launch failure", Kind.EXCEPTION),
        ("failed: invalid configuration argument", Kind.LAUNCH),
        ("RuntimeError: Triton Error [HIP]:  Code: 1, Messsage: invalid argument", Kind.LAUNCH),
        ("torch.AcceleratorError: HIP error: invalid argument", "launch-perhaps-refused"),
        ("CUDA error at fill.cu:12: invalid argument", "launch-perhaps-refused"),
        ("CUDA kernel failed : invalid argument", "launch-perhaps-refused"),
        ("CUDADriverError: CUDA_ERROR_INVALID_VALUE: invalid argument", "launch-perhaps-refused"),
        ('Error 1 due to "invalid argument" on CUDA API call to cudaLaunchKernel.', "launch-perhaps-refused"),
        (ASSERTED, Kind.ASSERTION),
        (GATHER.format(0), Kind.INDEX),
        ("k.py:9: unknown: block: [0,0,0], thread: [1,0,0] Assertion `index out of bounds` failed.", Kind.INDEX),
        ("k.cu:9: void sample(float *): block: [0,0,0], thread: [1,0,0] Assertion `sum > 0` failed.", Kind.ASSERTION),
        ("k.hip:9: void take(int *): Device-side assertion `idx < n' failed.", Kind.INDEX),
        (XID.format(7), Kind.ILLEGAL_ADDRESS),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus.", Kind.HARDWARE),
        ("CUDA error: uncorrectable ECC error encountered", Kind.HARDWARE),
    ],
)  # fmt: skip
def test_kind(text, kind):
    assert only(text).kind == kind


def test_sanitizer_report():
    fault = only(SANITIZER)
    assert (fault.kernel, fault.file, fault.line) == ("fill", "/ci/src/put.cuh", 7)
    assert (fault.access, fault.size, fault.block, fault.thread) == ("write", 4, (32768, 1, 0), (3, 0, 0))
    assert (fault.address, fault.distance, fault.direction) == (0x7E0000000000, 2**33, "before")
    assert fault.allocation_size == 9 * 10**9


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ("0x70 in /ci/a.cu:12:void ops::scale<float>(float*)", ("scale", "/ci/a.cu", 12)),
        ("0x70 in ops::scale(float*)", ("scale", None, None)),
        ("scale+0xec0 in ops.py:43", ("scale", "ops.py", 43)),
    ],
)
def test_sanitizer_frames(frame, expected):
    fault = only("========= Invalid __global__ read of size 2 bytes", f"=========     at {frame}")
    assert (fault.kernel, fault.file, fault.line) == expected


def test_interleaved_reports_are_kept_apart():
    one, two = SANITIZER.splitlines(), SANITIZER.replace("fill", "copy").replace("(3,", "(9,").splitlines()
    found = faults(*(f"[1,0]<stdout>:{a}\n[1,1]<stdout>:{b}" for a, b in zip(one, two, strict=True)))
    assert [(f.rank, f.kernel, f.thread[0]) for f in found] == [(0, "fill", 3), (1, "copy", 9)]


def test_cuda_gdb():
    fault = only(
        "CUDA Exception: Warp Illegal Address",
        'Thread 1 "app" received signal CUDA_EXCEPTION_14, Warp Illegal Address.',
        "[Switching focus to CUDA kernel 0, grid 2, block (5,0,0), thread (1,0,0), device 0, sm 0, warp 0, lane 1]",
        "0x00007ff0 in load (p=0x7f00) at load.cuh:4",
        "#1  0x00007ff8 in ops::scale<float><<<(9,1,1),(128,1,1)>>> (x=0x7f00) at scale.cu:20",
    )
    assert (fault.kernel, fault.file, fault.line, fault.block) == ("scale", "load.cuh", 4, (5, 0, 0))


def test_rocgdb():
    fault = only(
        hsa(),
        'Thread 6 "app" received signal SIGSEGV, Segmentation fault.',
        "[Switching to thread 6, lane 0 (AMDGPU Lane 1:1:1:8/0 (2,0,0)[64,0,0])]",
        "0x00007ff0 in gather (x=<optimized out>,",
        "    n=4) at gather.hip:57",
    )
    assert (fault.kernel, fault.line, fault.thread, fault.address) == ("gather", 57, (64, 0, 0), 0x7F3000)


def test_amdgpu_page_faults_are_one_for_each_process():
    lines = (
        "[ 4.1] amdgpu 0000:0b:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:8 pasid:{})\n"
        "[ 4.2] amdgpu 0000:0b:00.0: amdgpu:   in page starting at address 0x00007f{}000 from client 0x1b"
    )
    found = faults(lines.format(1, 1), lines.format(1, 2), lines.format(2, 3))
    assert [fault.address for fault in found] == [0x7F1000, 0x7F3000]


def test_an_asynchronous_error_blames_no_reporter():
    illegal = TRITON.format("an illegal memory access was encountered")
    assert only(ADVICE, illegal).kernel is None
    assert only("+ CUDA_LAUNCH_BLOCKING=1 python a.py", illegal).kernel == "scale_kernel"
    assert only("+ CUDA_LAUNCH_BLOCKING=1 python a.py", "+ python b.py", illegal).kernel is None
    assert only(TRITON.format("invalid argument")).kernel == "scale_kernel"
    ggml = only(
        "ggml_cuda_compute_forward: MUL_MAT failed",
        "CUDA error: an illegal memory access was encountered",
        "  current device: 0, in function ggml_cuda_compute_forward at ggml-cuda.cu:2300",
    )
    assert (ggml.kernel, ggml.file, ggml.reported_at) == (None, None, "ggml_cuda_compute_forward at ggml-cuda.cu:2300")


def test_the_last_shader_is_blamed_only_when_launches_are_serialised():
    fault = only(SHADER, hsa())
    assert (fault.kernel, fault.last_launched) == (None, "gather")
    assert only("+ export AMD_SERIALIZE_KERNEL=3", "+ ./app", SHADER, hsa()).kernel == "gather"


def test_echoes_are_one_fault_with_the_best_of_their_details():
    fault = only(
        "$ pytest tests",
        "______ test_embed ______",
        f"E   {ASSERTED}",
        *map(GATHER.format, range(100)),
        "______ test_later ______",
        f"E   {ASSERTED}",
        f"FAILED tests/t.py::test_later - {ASSERTED}",
    )
    assert (fault.kind, fault.kernel, fault.test, fault.echoes) == (
        Kind.INDEX,
        "indexSelectLargeIndex",
        "test_embed",
        102,
    )
    assert only(SANITIZER, SANITIZER, TORCH, "+ ./collect.sh", XID.format(7)).kernel == "fill"
    assert only(*(f"[rank{rank}]: {TORCH}" for rank in (3, 0, 1))).rank == 3
    assert only(hsa(1, 0x1000), hsa(2, 0x2000), hsa(1, 0x1000)).echoes == 2


def test_separate_crashes_stay_separate():
    assert [fault.command for fault in faults("+ ./a", TORCH, "+ ./b", TORCH)] == ["./a", "./b"]
    assert len(faults(hsa(1, 0x1000), hsa(1, 0x2000))) == 2
    assert len(faults(XID.format(7), XID.format(8))) == 2


START, RESULT = "    Start 5: test_scan", "2/6 Test  #5: test_scan ......***Failed  0.4 sec"


@pytest.mark.parametrize(
    "log",
    [
        (RESULT, hsa(4, 0x1000), "3/6 Test  #6: test_sort ......   Passed  0.1 sec", RESULT, hsa(5, 0x2000)),
        (START, RESULT, hsa(), START, RESULT, hsa()),
        (START, f"5: {TORCH}", START, f"5: {TORCH}", RESULT, TORCH),
        (START, "Start 6: test_sort", RESULT.removeprefix("2/6"), TORCH, "6: " + TORCH),
        ("[ RUN      ] Scan.Rows", hsa(4, 0x1000), "[ RUN      ] Scan.Columns", hsa(5, 0x2000)),
    ],
)
def test_another_run_of_a_test_is_another_crash(log):
    assert len(faults(*log)) == 2


def test_ctest_runs_tests_side_by_side():
    found = faults(
        "    Start 12: test_conv",
        "12: Test command: /build/conv --all",
        "    Start 13: test_pool",
        f"12: {hsa()}",
        f"13: {hsa()}",
        "1/2 Test #12: test_conv ....***Failed  8.2 sec",
        hsa(),
    )
    assert [(f.command, f.test, f.rank) for f in found] == [
        ("/build/conv --all", "test_conv", None),
        ("test_pool", "test_pool", None),
    ]


@pytest.mark.parametrize(
    ("text", "gpu"),
    [
        ("|   0  NVIDIA H100 80GB HBM3    On  | 00000000:18:00.0 Off |", "H100"),
        ("  Device 0: NVIDIA GeForce RTX 4090, compute capability 8.9", "RTX 4090"),
        ("  Name:    gfx90a\n  Marketing Name: AMD Instinct MI250X\nwarning about gfx908", "gfx90a"),
        ("GPU 0: AMD Instinct MI300X", "gfx942"),
        ("  Name: gfx1100\n  Name: gfx1036", "gfx1036 + gfx1100"),
        ("[Pipeline] { (Half precision gfx1030)", "gfx1030"),
        ("hipcc --offload-arch=gfx906 a.hip\n-- GPU_TARGETS: gfx908\nHSA_OVERRIDE_GFX_VERSION gfx1030", None),
    ],
)
def test_gpu_model(text, gpu):
    assert only(text, TORCH).gpu == only(TORCH, text).gpu == gpu


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Z5scalePfi", "scale"),
        ("_ZL5scaleIfEvPT_.kd", "scale"),
        ("_ZN3ops12_GLOBAL__N_15scaleIN3c104HalfELi4EEEvPT_", "scale"),
        ("void ops::(anonymous namespace)::scale<a::b<(int)1>, 2>(float*) [clone .kd]", "scale"),
        ("std::enable_if<true, void>::type ops::scale<T>(T*) [with T = float]", "scale"),
        ("_scale_kernel", "_scale_kernel"),
        ("operator()", None),
        ("_Z99cut", None),
    ],
)
def test_base_name(symbol, name):
    assert base_name(symbol) == name


STAMPS = [
    "",
    "2026-03-01T10:20:30.1234567Z ",
    "[2026-03-01T10:20:30.726Z] ",
    "10:20:30  ",
    "\x1b_bk;t=1772360430000\x07",
    "2026-03-01T10:20:30.123456Z 01O ",
    "section_start:1772360430:step_script\r\x1b[0K",
    "gpu tests\tRun pytest\t2026-03-01T10:20:30.1234567Z ",
]
RANKS = [
    "[rank3]: ",
    "[default3]:",
    "[1,3]<stderr>:",
    " 3: ",
    "\x1b[1;36m(VllmWorker rank=3 pid=81)\x1b[0;0m ERROR 03-01 10:20:30 [executor.py:470] ",
    "(Worker_TP3 pid=81) ",
    "(RayWorkerWrapper pid=81, ip=10.0.0.2) [rank3]:",
]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from([SANITIZER, hsa(), GATHER.format(1), TRITON.format("invalid argument")]),
    st.sampled_from(STAMPS),
    st.sampled_from(RANKS),
    st.sampled_from(["", "\x1b[31m", " 40%|####  | 4/10\r"]),
    st.sampled_from(["", "\n", "\x1b[0m\r\n"]),
)
def test_decoration_changes_only_the_rank(log, stamp, rank, before, end):
    (fault,) = faults_in(f"{stamp}{rank}{before}{line}{end}" for line in log.splitlines())
    assert vars(fault) == vars(only(log)) | {"rank": 3}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from((SANITIZER + TRITON + SHADER + hsa() + XID).splitlines()), st.integers(0, 120)))
)
def test_lines_cut_short_give_faults_only_on_their_own_lines(cuts):
    lines = [line[:length] for line, length in cuts]
    assert all(fault.message in lines[fault.line_number - 1] for fault in faults_in(lines))


def test_faults_come_before_the_stream_ends():
    endless = (hsa(1, address) for address in itertools.count(1))
    assert next(faults_in(endless)).address == 1


@pytest.mark.parametrize("template", ["[rank{0}]: " + TORCH, "Start {0}: test_{0}\r{0}: " + TORCH])
def test_memory_does_not_grow_with_ranks_or_faults(template):
    def kept(count):
        reader = Reader()
        tracemalloc.start()
        assert sum(1 for _ in reader.faults((n, template.format(n)) for n in range(count)))
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    assert kept(1500) < kept(500) + 30_000
