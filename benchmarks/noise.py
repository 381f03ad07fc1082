"""How often the timing calls a kernel slower than itself, and how often it catches a 5% slowdown.

python -m benchmarks.noise
"""

import itertools
import statistics
from dataclasses import replace
from pathlib import Path

from codemods.triton.analysis import Kernel, kernels_in
from codemods.triton.modules import Project
from codemods.triton.overflows import Overflows
from patcher.discovery import open_workspace
from patcher.verify.checker import Checker
from patcher.verify.jobs import Job, Trial
from patcher.verify.plan.planner import Change, Planner
from patcher.verify.policy import DEFAULT_SLOWDOWN, Policy
from patcher.verify.pool import Pool

SELF_COMPARISONS = 200
PLANTED = 100
SLOWDOWN = 1.05


def against_itself(project: Project, kernel: Kernel) -> Job:
    change = Change(kernel, kernel, project, project, Overflows(kernel), cures_all=False)
    return replace(next(Planner(change, on_gpu=True).plans()).job, max_slowdown=DEFAULT_SLOWDOWN, always_time=True)


def with_less_work(trial: Trial) -> Trial:
    """The original gets fewer programs, so that the same kernel with all of them is the slower one."""
    grid = (round(trial.original.grid[0] / SLOWDOWN), *trial.original.grid[1:])
    return replace(trial, original=replace(trial.original, grid=grid))


def main() -> None:
    workspace = open_workspace([Path(__file__).parents[1] / "examples"])
    kernels = kernels_in(workspace.project, sorted(workspace.paths))
    equal = [against_itself(workspace.project, kernel) for kernel in kernels]
    slower = [replace(job, timings=(tuple(map(with_less_work, job.timings[0])),)) for job in equal]
    with Pool(SELF_COMPARISONS) as pool:
        checker = Checker(pool, Policy(cache=False))
        for label, jobs, count in (("against itself", equal, SELF_COMPARISONS), ("5% slower", slower, PLANTED)):
            results = checker.each(label, list(itertools.islice(itertools.cycle(jobs), count)), checker.run)
            ratios = [result.evidence.time_ratio for result in results if result.evidence.time_ratio]
            spread = f"ratios {min(ratios):.4f} to {max(ratios):.4f}, median {statistics.median(ratios):.4f}"
            print(f"{label}: {sum(r.evidence.too_slow for r in results)} of {len(ratios)} called slower; {spread}")
        print(pool.machine.gpu, pool.machine.toolchain)


if __name__ == "__main__":
    main()
