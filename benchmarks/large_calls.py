"""Whether large calls give right values on a GPU, forward and backward.

python -m benchmarks.large_calls FOLDER...

Each folder holds the packages `mamba_ssm`, `fla` and `liger_kernel`. The reference is a small part of the call, run
alone: the last sequence of a batch, and of one long sequence the last two heads.
"""

import argparse
import multiprocessing
import sys
from typing import NamedTuple

import torch

from benchmarks.configs import fix_config
from benchmarks.workloads import Inputs, Shape, run

_TOLERANCE = 0.02
_MANY, _LONG = Shape(4097, 128, head_size=64), Shape(130, 8192)
_CALLS = (
    ("mamba_chunk_scan_combined", Shape(5, 32768, 256, 64)),
    ("mamba_chunk_scan_combined", Shape(1, 131073, 256, 64)),
    ("chunk_gla", Shape(65, 8192)),
    ("chunk_gla", Shape(4096, 128, head_size=64)),
    ("_mask_inf_forward", Shape(65536, 64)),
    ("chunk_delta_rule", _MANY),
    ("chunk_gated_delta_rule", _MANY._replace(is_packed=True)),
    ("parallel_attn", Shape(65537, 64, 2, 64)),
    ("chunk_simple_gla", Shape(65, 8192, is_packed=True)),
    ("causal_conv1d", _LONG),
    ("rotary_embedding", _LONG),
    ("rmsnorm_fn", _LONG),
)


class Job(NamedTuple):
    folder: str
    name: str
    shape: Shape


def _part(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    if shape.batch == 1:
        return tensor.detach()[:, :, -2:].clone()
    return tensor.detach()[-1:, -shape.length :].clone()


def _error(name: str, shape: Shape) -> float:
    inputs = Inputs(shape)
    results = [_part(tensor, shape) for tensor in run(name, inputs)]
    alone = shape._replace(heads=2) if shape.batch == 1 else shape._replace(batch=1)
    inputs = Inputs(alone, [_part(tensor, shape) for tensor in inputs.leaves])
    # What all heads share gets another gradient from two of them.
    pairs = (pair for pair in zip(results, run(name, inputs), strict=True) if shape.batch > 1 or pair[0].size(2) == 2)
    return max(float(((a.float() - b.float()).norm() / b.float().norm()).nan_to_num(1e9)) for a, b in pairs)


def _outcome(job: Job) -> tuple[Job, str]:
    sys.path.insert(0, job.folder)
    fix_config(0)
    try:
        error = _error(job.name, job.shape)
    except Exception as failure:
        return job, f"FAILS: {type(failure).__name__}: {str(failure).strip().splitlines()[0][:100]}"
    return job, f"{'right' if error < _TOLERANCE else 'WRONG VALUES'}, relative error {error:.2g}"


def _short_of_memory(jobs: list[Job], processes: int) -> list[Job]:
    """Prints the outcomes of the others."""
    again = []
    # A fault spoils its process's CUDA context.
    with multiprocessing.get_context("spawn").Pool(processes, maxtasksperchild=1) as pool:
        for job, outcome in pool.imap_unordered(_outcome, jobs):
            if "out of memory" in outcome and processes > 1:
                again.append(job)
                print(f"{job.name} at {job.shape} is out of memory beside the others, and runs again last", flush=True)
            else:
                print(f"{job.name} at {job.shape}, in {job.folder}: {outcome}", flush=True)
    return again


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--processes", type=int, default=3, help="calls at a time; one may take 60 GB")
    parser.add_argument("--calls", type=int, nargs="+", default=range(len(_CALLS)), help="by their places, from 0")
    arguments = parser.parse_args()
    jobs = [Job(folder, *_CALLS[place]) for folder in arguments.folders for place in arguments.calls]
    if again := _short_of_memory(jobs, arguments.processes):
        _short_of_memory(again, 1)


if __name__ == "__main__":
    main()
