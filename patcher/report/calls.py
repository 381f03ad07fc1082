"""What a script's launches come to, and its limits."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.util import decode_source
from pathlib import Path

from rich.console import Console

from codemods.findings import Finding
from codemods.project import Project
from patcher.calls.call import Judged, Result
from patcher.calls.limits import MAX_BYTES, Limit
from patcher.calls.survey import Aftermath
from patcher.calls.tracer import Caller
from patcher.report import text
from patcher.report.markdown import cell, code, prose
from patcher.report.paths import shown
from patcher.report.pull_request import Repair
from patcher.report.schema import SCHEMA, Entry
from patcher.report.text import counted, listed, say


def shape(result: Result) -> str:
    return ", ".join(f"{name} = {value:,}" for name, value in result.script.integers.items())


def tally(launches: Sequence[Judged]) -> str:
    """As in "8 of 14 kernels wrap"."""
    total = counted(len({launch.kernel for launch in launches}), "kernel")
    refused = len({launch.kernel for launch in launches if launch.observed.oversized})
    wrapping = len({launch.kernel for launch in launches if launch.judgement and launch.judgement.risks})
    counts = [(wrapping, "wraps", "wrap"), (refused, "is refused", "are refused")]
    parts = [f"{count} of {total} {one if count == 1 else many}" for count, one, many in counts if count]
    return " and ".join(parts) or f"no fault in {total}"


def show_calls(console: Console, project: Project, results: Sequence[Result], findings: Sequence[Finding]) -> None:
    """Each finding stands under the first function of the user's that meets it."""
    left = list(findings)
    for result in results:
        by_caller: dict[Caller, list[Judged]] = {}
        for launch in result.launches:
            by_caller.setdefault(launch.traced.caller, []).append(launch)
        for caller, launches in by_caller.items():
            if names := {launch.kernel[1] for launch in launches if launch.faults}:
                say(
                    console,
                    (f"{shown(result.script.path)}:{caller.line}: {caller.function}: {tally(launches)}", "bold"),
                )
                text.show_findings(console, project, [finding for finding in left if finding.kernel in names])
                left = [finding for finding in left if finding.kernel not in names]
                console.line()
    text.show_findings(console, project, left)


def verdict(result: Result, right: str | None = None) -> str:
    right = right or f"this call is right, with {tally(result.launches)}"
    start = f"{shown(result.script.path)}: "
    if result.is_right:
        said = f"{right}."
    elif result.failing:
        said = f"{tally(result.launches)}."
    else:
        said = "this call is not known to be right."
    if result.assumed:
        said += f" The values of {listed(result.assumed, 'and')} are not known, and are taken to index within bounds."
    return start + said


def show_verdicts(console: Console, results: Sequence[Result]) -> None:
    """A script that launched nothing is listed as skipped."""
    for result in (result for result in results if result.launches):
        say(console, verdict(result))


def show_aftermath(console: Console, after: Aftermath, dry_run: bool) -> None:
    result = after.result
    for fault in {(fault.rule, fault.kernel): fault for launch in result.failing for fault in launch.faults}.values():
        say(console, (f"{shown(fault.path)}:{fault.line}: still fails in {fault.kernel}: {fault.message}", "red"))
    text.show_skipped(console, result.skipped)
    right = "with this diff the call is right" if dry_run else "this call is right now"
    say(console, verdict(result, f"{right}; {_next_limit(after)}"))


def repair(before: Result, after: Aftermath, patched: Collection[str], root: Path) -> Repair:
    """`patched` names the kernels that change, which under `--kernel` are not all that fail."""

    def public(path: Path) -> str:
        """A pull request must not show the folders of this machine."""
        return path.name if (inside := shown(path, root)).startswith("../") else inside

    helped = [launch for launch in before.failing if launch.kernel[1] in patched] or before.failing
    functions = [*dict.fromkeys(launch.traced.caller.function for launch in helped)]
    outcome = f"With this change the call is right; {_next_limit(after, public)}"
    if not after.result.is_right:
        outcome = f"With this change it is still not known to be right: {tally(after.result.launches)}"
    return Repair(functions, shape(before), tally(before.launches), outcome, decode_source(before.script.data))


def _next_limit(after: Aftermath, spelled: Callable[[Path], str] = shown) -> str:
    if limit := after.next_limit:
        return f"the next limit is {limit.name} = {limit.largest:,}, past which {_obstacle(limit, spelled)}"
    if after.result.script.integers:
        return f"no next limit was found, with tensors of up to {MAX_BYTES >> 40} TiB"
    return "it has no top-level integer to find the next limit of"


def _obstacle(limit: Limit, spelled: Callable[[Path], str]) -> str:
    assert limit.obstacle is not None
    own, place = limit.obstacle, f"{spelled(limit.obstacle.path)}:{limit.obstacle.line}"
    return f"{own.kernel} fails at {place}" if own.rule else f"the library refuses it at {place}"


def limits_table(limits: Sequence[Limit]) -> Iterator[str]:
    """In Markdown."""
    yield "| Size | In the script | Largest that works | What breaks next |"
    yield "|---|---|---|---|"
    for limit in limits:
        largest = f"{limit.ceiling:,} or more" if limit.largest is None else f"{limit.largest:,}"
        largest = "none" if limit.largest == 0 else largest + f", in steps of {limit.step:,}" * (limit.step > 1)
        parts = [prose(limit.remark)] if limit.remark else []
        if own := limit.obstacle:
            kind = f"{own.rule} in {code(own.kernel or '')}" if own.rule else "refused by the library"
            parts.insert(0, f"{kind}, {code(f'{shown(own.path)}:{own.line}')}: {code(own.message)}")
        columns = (code(limit.name), f"{limit.value:,}", largest, "; ".join(parts) or "nothing, as far as was tried")
        yield f"| {' | '.join(map(cell, columns))} |"


def limits_document(limits: Sequence[Limit], skipped: Sequence[Entry]) -> str:
    return json.dumps({"schema": SCHEMA, "limits": [*map(_limit, limits)], "skipped": skipped}, indent=2) + "\n"


def _limit(limit: Limit) -> Entry:
    own = limit.obstacle
    return {
        "name": limit.name,
        "value": limit.value,
        "largest": limit.largest,
        "rule": own and own.rule,
        "kernel": own and own.kernel,
        "path": own and shown(own.path),
        "line": own and own.line,
        "message": own and own.message,
        "refused": own is not None and own.rule is None,
        "step": limit.step,
        "ceiling": limit.ceiling,
        "remark": limit.remark,
    }
