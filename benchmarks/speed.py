"""How long `check` and a dry run take, as CPU time over `ast.parse` of the same tree in the same run.

    python -m benchmarks.speed TREE [--rounds N] [--copies N] [--file FILE]

Memory is the peak, over the run, of the proportional set size of all of kpatch's processes together. Linux only.
"""

import argparse
import ast
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    megabytes: float


def parse_seconds(tree: Path) -> float:
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for path in tree.rglob("*.py"):
            with contextlib.suppress(SyntaxError):
                ast.parse(path.read_bytes())
    return time.process_time() - start


def _megabytes(pid: int) -> float:
    with contextlib.suppress(OSError):
        own = re.findall(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, own)) / 1024 + sum(_megabytes(int(child)) for child in children)
    return 0


def cost(tree: Path, *arguments: str) -> Cost:
    start, peak = time.monotonic(), 0.0
    command = [sys.executable, "-m", "patcher", *arguments]
    process = subprocess.Popen(command, cwd=tree, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak = max(peak, _megabytes(process.pid))
        time.sleep(min(0.2, (time.monotonic() - start) / 50))
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode not in (0, 1):
        raise SystemExit(f"kpatch {' '.join(arguments)} ended with status {process.returncode}")
    return Cost(ended[2].ru_utime + ended[2].ru_stime, time.monotonic() - start, peak)


def measure(label: str, tree: Path, rounds: int, *arguments: str) -> float:
    """Medians. Each round is set against the parses just before and after it, since a machine's speed drifts."""
    parses, costs = [parse_seconds(tree)], []
    for _ in range(rounds):
        costs.append(cost(tree, *arguments))
        parses.append(parse_seconds(tree))
    ratios = [2 * run.cpu / (parses[n] + parses[n + 1]) for n, run in enumerate(costs)]
    cpu, wall = statistics.median(run.cpu for run in costs), statistics.median(run.wall for run in costs)
    print(
        f"{label}: {statistics.median(ratios):.2f} times the parse ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{cpu:.2f} s of CPU in {wall:.2f} s; {max(run.megabytes for run in costs):.0f} MB",
        flush=True,
    )
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--copies", type=int, help="also check this many copies of the tree at once")
    parser.add_argument("--file", help="also check this one file of the tree")
    parser.add_argument("--no-dry-run", action="store_true")
    given = parser.parse_args()
    # A first run leaves bytecode for kpatch and what it imports, as pip does when it installs them.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    cost(given.tree, *(["check"] if given.no_dry_run else ["apply", "--dry-run"]))
    once = measure("check", given.tree, given.rounds, "check")
    if not given.no_dry_run:
        measure("apply --dry-run", given.tree, given.rounds, "apply", "--dry-run")
    if given.file:
        print(f"one file: {statistics.median(cost(given.tree, 'check', given.file).wall for _ in range(9)):.2f} s")
    if given.copies:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(given.copies):
                shutil.copytree(given.tree, Path(folder, f"copy{number}"))
            many = cost(Path(folder), "check")
        print(f"{given.copies} copies: {many.cpu / once:.1f} times the CPU of one; {many.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
