"""Whether large calls give right values on a GPU, forward and backward.

python -m benchmarks.large_calls --mamba FOLDER --fla FOLDER --liger FOLDER --past 0 1

Each call runs at the largest size that works in the release, plus each of `--past`. The reference is a small part of
it, run alone: the last sequence of the batch, and of one long sequence the last two heads.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

_TOLERANCE = 0.02
_POOL_BYTES = 70 * 2**30
_PAD_BYTES = 9 * 2**30
"""Below the tensors, so that a wrapped offset gives wrong values and no crash."""


def fix_config(place: float) -> None:
    """Tuning takes minutes, so a kernel gets the config at this fraction of its list, or the next one that fits."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.errors import OutOfResources

    def run(tuner, *args, **keywords):
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(keywords))
        start = round(place * (len(configs) - 1))
        for config in configs[start:] + configs[:start][::-1]:
            tuner.best_config = config
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **keywords, **config.all_kwargs()})
            with contextlib.suppress(OutOfResources):
                return tuner.fn.run(*args, **keywords, **config.all_kwargs())
        raise RuntimeError("no config fits this GPU")

    Autotuner.run = run


@contextlib.contextmanager
def gpu_alone():
    with Path(tempfile.gettempdir(), "kpatch-benchmark.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def outcome(name: str, folders: dict[str, str], past: int) -> None:
    import torch

    from benchmarks.workloads import LARGE

    workload = LARGE[name]
    sys.path.insert(0, folders[workload.library])
    fix_config(0)
    (batch, length), in_length = workload.large, workload.grows_in_length
    batch, length = (batch, length + past) if in_length else (batch + past, length)

    def part(tensor):
        return (tensor[:, :, -2:] if in_length else tensor[-1:]).clone()

    workload.run(workload.inputs(2, min(length, 512) + past * in_length))
    with gpu_alone():
        while torch.cuda.mem_get_info()[0] < _POOL_BYTES:
            time.sleep(0.1)
        try:
            torch.empty(_POOL_BYTES, dtype=torch.uint8, device="cuda")
            pad = torch.zeros(_PAD_BYTES, dtype=torch.uint8, device="cuda")
            inputs = workload.inputs(batch, length)
            small = [*map(part, inputs)]
            # B and C are shared by all heads, so two heads do not give their gradients.
            results = [*map(part, workload.run(inputs)[: 3 if in_length else None])]
            del inputs, pad
            pairs = zip(results, workload.run(small), strict=False)
            error = max(((a.float() - b.float()).norm() / b.float().norm()).nan_to_num(1e9).item() for a, b in pairs)
            said = f"{'right' if error < _TOLERANCE else 'WRONG VALUES'}, relative error {error:.2g}"
        except Exception as failure:
            said = f"FAILS: {str(failure).splitlines()[0][:100]}"
        print(f"{name} at {batch} × {length}, in {folders[workload.library]}: {said}", flush=True)
        os._exit(0)  # Its memory has to be gone before its lock is.


def main() -> None:
    from benchmarks.workloads import LARGE

    parser = argparse.ArgumentParser(description=__doc__)
    for library in ("mamba", "fla", "liger"):
        parser.add_argument(f"--{library}", required=True)
    parser.add_argument("--past", type=int, nargs="+", default=[1])
    parser.add_argument("--only", default="", help="the calls whose names start so")
    arguments = parser.parse_args()
    jobs = [
        (name, vars(arguments), past) for name in LARGE if name.startswith(arguments.only) for past in arguments.past
    ]
    processes = [multiprocessing.get_context("spawn").Process(target=outcome, args=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
