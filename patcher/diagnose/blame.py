"""From how a command ended, and the launches that it wrote down, to what is to blame."""

from collections.abc import Sequence
from dataclasses import replace

from patcher.diagnose.causes import Examiner, Verdict, oversized_axis
from patcher.diagnose.journal import Journal, Launch
from patcher.diagnose.messages import Fault, faults_in
from patcher.diagnose.process import Ended
from patcher.diagnose.results import Cause, Ending, Reason, Remedy, Run

_SUSPECTS = (Reason.WRAP, Reason.GRID, Reason.INDEX)
_EXCLUDED = {
    Reason.WRAP: "no offset in a watched Triton kernel can pass its type's limit",
    Reason.GRID: "each watched grid is within the limits, or the GPU accepted it",
    Reason.INDEX: "no watched launch has an index in its data that leaves a tensor's memory",
}
_ENDED_FROM_OUTSIDE = (-9, -15, 137, 143)
_MAX_NAMED = 3


def judge(ended: Ended, journal: Journal, reported: Sequence[Fault], remedies: dict[object, Remedy]) -> Run:
    """`reported` are the faults in the command's output, or in a sanitizer's."""
    examiner = Examiner(journal.launches, remedies)
    failed = _failed(ended, journal.launches, bool(reported))
    # A launch that raised an error of another kind, such as the compiler's, never ran.
    ran = [launch for launch in journal.launches if launch in failed or not launch.error]
    verdicts = {launch: examiner.verdict(launch, launch in failed) for launch in ran}
    # When one rank crashes, its launcher ends the others in the middle of launches of their own.
    launch = max(failed, key=lambda launch: (bool(verdicts[launch].causes), bool(launch.error)), default=None)
    ending = {None: Ending.INTERRUPTED, 0: Ending.PASSED}.get(ended.status, Ending.OTHER_FAILURE)
    run = Run(ended.status, Ending.FAULT if launch or reported else ending, examined=len(ran))
    run.notes = list(dict.fromkeys([*journal.remarks, *_other_errors(journal.launches, failed)]))
    if launch:
        run.launch, run.kernel = launch, launch.kernel
        run.error = _headline(launch) or (reported[0].message if reported else "its process ended during the launch")
        crashing = (c for c in verdicts[launch].causes if c.reason is not Reason.GRID or not launch.interpreted)
        run.causes = [replace(cause, crashed=True) for cause in crashing][:1]
    elif reported:
        run.kernel, run.error = reported[0].kernel, reported[0].message
        run.last_launch = journal.last[-1] if journal.last else None
    elif ending is Ending.OTHER_FAILURE:
        run.error = _last_line(ended)
    elif ending is Ending.INTERRUPTED:
        run.launch = next((launch for launch in journal.last if launch.unfinished), None)
    silent = (cause for verdict in verdicts.values() for cause in verdict.causes if cause.reason is not Reason.BOUNDS)
    run.causes = _distinct([*run.causes, *silent])
    if run.ending is Ending.FAULT and not launch:
        run.not_ruled_out = dict.fromkeys(_SUSPECTS, "the launch that failed was not one that kpatch watches")
    elif verdicts and not any(cause.crashed and cause.reason in _SUSPECTS for cause in run.causes):
        _exclude(run, [verdicts[launch]] if launch else list(verdicts.values()))
    return run


def _failed(ended: Ended, launches: Sequence[Launch], reported: bool) -> list[Launch]:
    """Tests provoke errors on purpose, so one that leaves the GPU usable counts only if the command then shows it."""
    failed: list[Launch] = []
    unseen: list[Launch] = []
    from_outside = ended.status is None or ended.status in _ENDED_FROM_OUTSIDE
    for launch in launches:
        refused = oversized_axis(launch) is not None
        if launch.unfinished:
            if reported or not (from_outside or launch.process in ended.stopped):
                failed.append(launch)
        elif _is_fault(launch) and not refused:
            failed.append(launch)
        elif launch.error and (launch.bad_index or refused):
            unseen.append(launch)
    for line in ended.lines() if unseen and ended.status != 0 else ():
        failed += [launch for launch in unseen if launch not in failed and _headline(launch) in line]
    return failed


def _is_fault(launch: Launch) -> bool:
    return bool(launch.error) and any(faults_in(f"RuntimeError: {launch.error}".splitlines()))


def _headline(launch: Launch) -> str:
    return (launch.error or "").partition("\n")[0]


def _other_errors(launches: Sequence[Launch], failed: Sequence[Launch]) -> list[str]:
    handled = (launch for launch in launches if launch.error and launch not in failed)
    suspect = (launch for launch in handled if launch.bad_index or oversized_axis(launch) is not None)
    return [f"{launch.kernel} raised an error that the command caught: {_headline(launch)}" for launch in suspect]


def _last_line(ended: Ended) -> str | None:
    last = None
    for line in ended.lines():
        last = line.strip()[:200] or last
    return last


def _distinct(causes: Sequence[Cause]) -> list[Cause]:
    first: dict[object, Cause] = {}
    for cause in causes:
        first.setdefault(cause.identity, cause)
    return list(first.values())


def _exclude(run: Run, verdicts: Sequence[Verdict]) -> None:
    shown = {cause.reason for verdict in verdicts for cause in verdict.causes}
    for reason in (reason for reason in _SUSPECTS if reason not in shown):
        if places := list(dict.fromkeys(v.doubts[reason] for v in verdicts if reason in v.doubts)):
            more = f"; and {len(places) - _MAX_NAMED} more" * (len(places) > _MAX_NAMED)
            run.not_ruled_out[reason] = (
                f"none was seen, but it cannot be excluded in {'; '.join(places[:_MAX_NAMED])}{more}"
            )
        else:
            run.ruled_out[reason] = _EXCLUDED[reason]
