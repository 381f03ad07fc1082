"""Verdicts, time ratios and checking time of whole libraries' Triton patches, beside casting every `program_id`.

python -m benchmarks.libraries FOLDER...
"""

import argparse
import ast
import math
import os
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from codemods.patches import Edit, KernelId
from codemods.project import is_cpp
from codemods.triton.analysis import kernel_named
from codemods.triton.overflows import Overflows
from codemods.triton.values import Op
from patcher.outcomes import Outcome
from patcher.pipeline import decide
from patcher.survey import Survey, survey
from patcher.verify.checker import Checker
from patcher.verify.plan.planner import Change
from patcher.verify.policy import Policy
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Evidence, Verdict

_LISTED = 5


def cast_every_program_id(found: Survey) -> dict[KernelId, Evidence]:
    """The usual fix by hand, compared and timed as a patch is, but not asked to cure anything."""
    kernels = [kernel for patch in found.patches if patch.fixable for kernel in patch.kernels]

    def check(name: KernelId) -> Evidence:
        with checker.analysis:
            original = kernel_named(found.project, name)
            assert original is not None
            reads = {v.syntax: v.function for v in original.flow.values if v.op is Op.PID}
            ends = [(f, f.module.source.span(n)[1]) for n, f in reads.items() if f and isinstance(n, ast.Call)]
            after = found.project.edited(Edit(f.module.path, end, end, f".to({f.language}.int64)") for f, end in ends)
            patched = kernel_named(after, name)
            assert patched is not None
        return checker.check(Change(original, patched, found.project, after, Overflows(original), False))

    with Pool(len(kernels)) as pool:
        checker = Checker(pool, Policy(max_slowdown=math.inf, cache=False))
        return dict(zip(kernels, checker.each("Casting every program_id", kernels, check), strict=True))


def describe_ratios(evidence: Sequence[Evidence]) -> str:
    ratios = [item.time_ratio for item in evidence if item.time_ratio]
    if not ratios:
        return "none timed"
    spread = f"median {statistics.median(ratios):.3f}, worst {max(ratios):.3f}"
    return f"{len(ratios)} timed, {spread}, {sum(ratio > 1.02 for ratio in ratios)} over 1.02"


def report(name: str, outcomes: Sequence[Outcome]) -> None:
    evidence = [outcome.evidence for outcome in outcomes]
    counts = {
        "verified or better": sum(item.verdict >= Verdict.VERIFIED for item in evidence),
        "proved": sum(item.verdict is Verdict.PROVED for item in evidence),
        "held back for speed": sum(item.too_slow for item in evidence),
        "width chosen at launch": sum(bool(o.evidence.wide_time_ratio) and not o.held_back for o in outcomes),
    }
    print(f"{name}: {len(outcomes)} patches")
    for label, count in counts.items():
        print(f"  {label}: {count} ({count / max(len(outcomes), 1):.1%})")
    print(f"  written patches: {describe_ratios([o.evidence for o in outcomes if not o.held_back])}")
    notes = " ".join(note for item in evidence for note in item.notes)
    if added := [float(time) for time in re.findall(r"adds ([\d.]+) µs", notes)]:
        print(f"  host time of a launch condition: median {statistics.median(added):.1f} µs, worst {max(added):.1f} µs")


def report_beside(name: str, outcomes: Sequence[Outcome], by_hand: dict[KernelId, Evidence]) -> None:
    usual = [by_hand[kernel] for outcome in outcomes for kernel in outcome.patch.kernels]
    refused = sum((item.reason or "").startswith("it does not compile") for item in usual)
    print(f"{name}, every program_id cast: {describe_ratios(usual)}; {refused} of {len(usual)} do not compile")
    for outcome in outcomes if len(outcomes) < _LISTED else ():
        kernel, ours = outcome.patch.kernels[0], outcome.evidence
        print(
            f"  {kernel.name}: {by_hand[kernel].time_ratio}; kpatch {ours.time_ratio}, wide arm {ours.wide_time_ratio}"
        )


def measure(folders: Sequence[Path], select: str | None, only_kpatch: bool) -> None:
    start = time.monotonic()
    found = survey(folders, select, possible=False, fixes=True)
    found = replace(found, patches=[patch for patch in found.patches if not is_cpp(patch.kernels[0].path)])
    outcomes = decide(found, Policy(cache=False))
    seconds, kernels = time.monotonic() - start, len({kernel for o in outcomes for kernel in o.patch.kernels})
    for outcome in outcomes:
        if outcome.evidence.verdict is not Verdict.PROVED:
            kernel = outcome.patch.kernels[0]
            print(f"{outcome.evidence.verdict!s} {kernel.path.parent.name}/{kernel.name}: {outcome.evidence.reason}")
    print(f"{kernels} kernels in {seconds:.0f} s from a cold cache: {seconds / kernels:.2f} s each")
    by_folder = {f.name: [o for o in outcomes if o.patch.kernels[0].path.is_relative_to(f.resolve())] for f in folders}
    for name, inside in {**by_folder, "all": outcomes}.items():
        report(name, inside)
    if not only_kpatch:
        by_hand = cast_every_program_id(found)
        for name, inside in by_folder.items():
            report_beside(name, inside, by_hand)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--select", default="int64-offsets", help="the rules to run")
    parser.add_argument("--only-kpatch", action="store_true", help="leave out the casts of every program_id")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cold:
        os.environ["TRITON_CACHE_DIR"] = cold
        measure(arguments.folders, arguments.select, arguments.only_kpatch)


if __name__ == "__main__":
    main()
