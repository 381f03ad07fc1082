import shutil
import subprocess
from dataclasses import replace

import pytest

from patcher.verify import cache
from patcher.verify.cuda.jobs import PERIOD, Data, Fill, Job, Launch, Program, Race, Slot, Trial, Window, Witness
from patcher.verify.cuda.ptx import alone, entries
from patcher.verify.messages import Machine
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Verdict

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SOURCE = r"""#include <mma.h>
#define KERNEL(name) extern "C" __global__ void name(const float* x, float* y, int* ids, int stride, int n)
#define ROW(at) y[at + threadIdx.x] = x[at + threadIdx.x] * 3;
#define WIDE(row) ROW((long long)(row) * stride)
#define ROWS(step) for (unsigned row = blockIdx.y; row < n; row += step) { WIDE(row) }
KERNEL(narrow) { ROW((int)blockIdx.x * stride) }
KERNEL(wide) { WIDE(blockIdx.x) }
KERNEL(late) { ROW((long long)((int)blockIdx.x * stride)) }
KERNEL(branching) {
  if (n == 7)
    ids[0] = 5;
  WIDE(blockIdx.x)
}
KERNEL(wrong) { WIDE(blockIdx.x) y[-3] = 1; }
KERNEL(wild) { WIDE(blockIdx.x) y[(1ll << 44) * blockIdx.x] = 1; }
KERNEL(faulting) { WIDE(blockIdx.x) *(volatile int*)(size_t)(8 * n) = 1; }
KERNEL(idle) {}
#define SPIN(times) float v = x[threadIdx.x]; for (int i = 0; i < times; i++) v = v * v + .1f; y[threadIdx.x] = v;
KERNEL(busy) { SPIN(n) }
KERNEL(busier) { SPIN(n + n / 10) }
KERNEL(gather) { y[blockIdx.x * 256 + threadIdx.x] = x[ids[blockIdx.x] * stride + (int)threadIdx.x]; }
KERNEL(gather_wide) { y[blockIdx.x * 256 + threadIdx.x] = x[(long long)ids[blockIdx.x] * stride + threadIdx.x]; }
KERNEL(tall) { WIDE(blockIdx.y) }
KERNEL(looped) { ROWS(gridDim.y) }
KERNEL(badly_looped) { ROWS(65536) }
KERNEL(overlapping) { y[threadIdx.x] = blockIdx.x; }
KERNEL(overlapping_otherwise) { if (!blockIdx.x) y[threadIdx.x] = -1; }
KERNEL(tiles) {
  using namespace nvcuda::wmma;
  extern __shared__ float staged[];
  fragment<accumulator, 16, 16, 16, float> tile;
  load_matrix_sync(tile, x, stride, mem_row_major);
  store_matrix_sync(staged + 15000, tile, 16, mem_row_major);
  load_matrix_sync(tile, staged + 15000, 16, mem_row_major);
  store_matrix_sync(y, tile, stride, mem_row_major);
}
// The last block to arrive adds up what the others wrote. Each has read the sums before, so its cache holds old ones.
#define REDUCE(fence) \
  __shared__ bool last; float old = 0, sum = 0; \
  for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) old += __ldca(y + 32 + i); \
  if (__syncthreads_or(old > 1e9f)) return; \
  if (!threadIdx.x) { y[32 + blockIdx.x] = x[blockIdx.x]; fence; last = atomicAdd(ids, 1) == gridDim.x - 1; fence; } \
  __syncthreads(); \
  if (last && !threadIdx.x) { for (int i = 0; i < gridDim.x; i++) sum += __ldca(y + 32 + i); y[0] = sum; }
KERNEL(racy) { REDUCE() }
KERNEL(fenced) { REDUCE(__threadfence()) }
"""
NAMES = [line[7 : line.index(")")] for line in SOURCE.splitlines() if line.startswith("KERNEL")]
SLOTS = tuple(Slot(name, index, 0, "PPPii"[index]) for index, name in enumerate(["x", "y", "ids", "stride", "n"]))
BUFFERS = {"x": Data("float32"), "y": Data("float32"), "ids": Data("int32", Fill.INDICES)}
FLOATS = PERIOD // 4


def launch(name, x=8, y=1, threads=256, shared=0, **scalars):
    return Launch(NAMES.index(name), (x, y, 1), (threads, 1, 1), shared, {"stride": 256, "n": 1} | scalars)


def trial(original, patched, *grid, **arguments):
    return Trial(BUFFERS, launch(original, *grid, **arguments), launch(patched, *grid, **arguments))


def witness(original, patched, place):
    """`place` gives a window that is moved by some number of periods."""
    windows = place(original, 0), place(original, 1), place(original, 1000), place(patched, 1000)
    return Witness("a large input", BUFFERS, *windows)


def by_stride(name, periods):
    return Window(launch(name, stride=256 + periods * FLOATS), (0, 0, 0), (8, 1, 1))


def by_block(name, periods):
    return Window(launch(name, 2**30), (4 * periods * FLOATS // 256, 0, 0), (8, 1, 1))


def by_index(name, periods):
    return Window(launch(name), (0, 0, 0), (8, 1, 1), {"ids": 2 * periods * FLOATS // 256})


@pytest.fixture(scope="module")
def pool():
    with Pool(1) as pool:
        yield pool


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("worker") / "kernels.cu"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def run(pool, source):
    arch = f"-arch={pool.machine.arch}"
    subprocess.run(["nvcc", arch, "-lineinfo", "-ptx", source], cwd=source.parent, check=True)
    subprocess.run(["ptxas", arch, "kernels.ptx", "-o", "kernels.cubin"], cwd=source.parent, check=True)
    ptx, cubin = source.with_suffix(".ptx").read_text(), source.with_suffix(".cubin").read_bytes()
    assert {entry.symbol for entry in entries(ptx)} == set(NAMES)
    programs = tuple(Program(name, alone(ptx, name), cubin, SLOTS) for name in NAMES)
    return lambda *trials, max_slowdown=50, **more: pool.run(Job(programs, trials, max_slowdown=max_slowdown, **more))


def test_without_a_gpu_a_job_stays_compiled(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Pool(1) as pool:
        result = pool.run(Job((), ()))
    assert (pool.machine.arch, result.evidence.verdict, result.broken) == (None, Verdict.COMPILED, False)
    assert "GPU" in result.evidence.reason


def test_a_stored_result_belongs_to_its_machine_code():
    jobs = [Job((Program("k", "", cubin, SLOTS),), (trial("narrow", "wide"),)) for cubin in (b"1", b"1", b"2")]
    first, same, other = (cache.entry_for(job, Machine(None, "H100", arch="sm_90")) for job in jobs)
    assert first == same != other


@pytest.mark.gpu
@needs_nvcc
class TestOnGpu:
    def test_conclusive_trials_and_their_lines_are_reported(self, run, source):
        refused, large = trial("narrow", "wide", threads=2048), trial("wide", "wide", stride=2**28)
        trials = refused, trial("idle", "idle"), large, trial("narrow", "branching")
        result = run(*trials, lines=tuple((source, number) for number in (10, 11, 12, 6)))
        assert (result.evidence.verdict, result.evidence.reason) == (Verdict.VERIFIED, None)
        assert (result.compiled, result.ran) == ({3}, {0, 2})

    @pytest.mark.parametrize(
        ("patched", "reason"),
        [("wrong", "changes the results in y"), ("wild", "reaches memory far"), ("faulting", "illegal memory access")],
    )
    def test_a_wrong_patch_is_rejected_and_costs_one_job(self, run, patched, reason):
        evidence = run(trial("narrow", patched)).evidence
        assert (evidence.verdict, reason in evidence.reason) == (Verdict.REJECTED, True), evidence
        assert run(trial("narrow", "wide")).evidence.verdict is Verdict.VERIFIED

    def test_every_launch_of_the_patch_is_compared(self, run):
        assert run(replace(trial("narrow", "wide"), others=(launch("wrong"),))).evidence.verdict is Verdict.REJECTED

    def test_blocks_that_overwrite_each_other_are_no_reference(self, run):
        evidence = run(trial("overlapping", "overlapping_otherwise")).evidence
        assert evidence.verdict is Verdict.COMPILED, evidence

    def test_tiles_and_large_shared_memory(self, run):
        evidence = run(trial("tiles", "tiles", 1, threads=32, shared=2**16, stride=2**20)).evidence
        assert evidence.verdict is Verdict.VERIFIED, evidence

    def test_ten_percent_slower_is_rejected(self, run):
        timings = tuple(trial("busy", "busier", 2048, n=n) for n in (100, 20000))
        evidence = run(trial("busy", "busy", n=3), timings=timings, max_slowdown=2).evidence
        assert (evidence.verdict, evidence.too_slow) == (Verdict.REJECTED, True), evidence
        assert 1.07 < evidence.time_ratio < 1.13

    def test_a_large_launch_is_timed_with_its_wide_arm(self, run):
        timed = replace(trial("narrow", "narrow", 2**19), wide=launch("wide", 2**19))
        evidence = run(trial("narrow", "wide"), timings=(timed,)).evidence
        assert (evidence.verdict, evidence.time_ratio) == (Verdict.VERIFIED, 1.0), evidence
        assert evidence.wide_time_ratio not in (None, 0)

    @pytest.mark.parametrize(
        ("original", "patched", "place"),
        [("narrow", "wide", by_stride), ("narrow", "wide", by_block), ("gather", "gather_wide", by_index)],
    )
    def test_a_wrap_is_proved(self, run, original, patched, place):
        small = trial(original, patched)
        evidence = run(small, timings=(small,), witnesses=(witness(original, patched, place),)).evidence
        assert evidence.verdict is Verdict.PROVED, evidence

    @pytest.mark.parametrize(
        ("original", "patched", "verdict", "reason"),
        [
            ("narrow", "late", Verdict.REJECTED, "the patch is still wrong"),
            ("wide", "wide", Verdict.VERIFIED, "no witness: the original is right"),
        ],
    )
    def test_a_witness_that_proves_nothing(self, run, original, patched, verdict, reason):
        small, witnesses = trial(original, patched), (witness(original, patched, by_stride),)
        evidence = run(small, timings=(small,), witnesses=witnesses).evidence
        assert (evidence.verdict, evidence.reason[: len(reason)]) == (verdict, reason)

    @pytest.mark.parametrize(("patched", "verdict"), [("looped", Verdict.PROVED), ("badly_looped", Verdict.REJECTED)])
    def test_an_oversized_grid(self, run, patched, verdict):
        small = trial("tall", patched, 1, 8, n=8)
        oversized = Trial(BUFFERS, launch("tall", 1, 140000), launch(patched, 1, 65535, n=140000))
        evidence = run(small, timings=(small,), oversized=(oversized,)).evidence
        assert evidence.verdict is verdict, evidence

    @pytest.mark.parametrize("serial", [True, False])
    def test_a_race_is_proved(self, run, serial):
        buffers = BUFFERS | {"ids": Data("int32", Fill.ZEROS)}
        small, large = (replace(trial("racy", "fenced", blocks), buffers=buffers) for blocks in (8, 512))
        evidence = run(small, timings=(large,), race=Race(serial, (small, large)), max_slowdown=500).evidence
        assert evidence.verdict is Verdict.PROVED, evidence
