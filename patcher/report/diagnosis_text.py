"""The diagnosis of a command, for a person at a terminal."""

import signal

from rich.console import Console

from patcher.diagnose.journal import Launch
from patcher.diagnose.results import Cause, Diagnosis, Ending, Reason, Run
from patcher.report.paths import shown
from patcher.report.text import counted, listed, say

_NAMES = {
    Reason.WRAP: "a wrapped offset",
    Reason.GRID: "a grid too large",
    Reason.INDEX: "an index out of range",
    Reason.BOUNDS: "an access out of bounds",
}


def show(console: Console, diagnosis: Diagnosis) -> None:
    alike: dict[object, list[int]] = {}
    for number, run in enumerate(diagnosis.runs, 1):
        key = run.ending, run.culprit, run.sanitized, *(cause.identity for cause in run.causes)
        alike.setdefault(key, []).append(number)
    for numbers in alike.values():
        run = diagnosis.runs[numbers[0] - 1]
        if len(diagnosis.runs) == 1:
            _show_run(console, run)
        elif run.has_fault or run.ending is not Ending.PASSED or not diagnosis.faulty:
            say(console, (f"Run{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}:", "bold"))
            _show_run(console, run)
            console.line()
    if len(diagnosis.runs) > 1:
        say(console, (_rate(diagnosis), "bold"))
    elif not diagnosis.runs:
        say(console, "Interrupted before the launches were worked out.")


def _rate(diagnosis: Diagnosis) -> str:
    faults, runs = len(diagnosis.faulty), len(diagnosis.counted)
    text = f"A fault in {faults} of {counted(runs, 'run')} ({faults / max(runs, 1):.0%})."
    if others := sum(run.ending is Ending.OTHER_FAILURE for run in diagnosis.runs):
        text += f" {others} failed for another reason."
    if faults > 1:
        answers = {True: "The same launch is to blame each time.", False: "Different launches are to blame."}
        text += f" {answers.get(diagnosis.same_launch, 'Not every fault could be tied to a launch.')}"  # type: ignore[arg-type]
    return text


def _show_run(console: Console, run: Run) -> None:
    say(console, (_headline(run), "bold red" if run.has_fault else "bold"))
    if run.error:
        say(console, f"  {run.error}")
    if run.launch:
        _show_launch(console, run.launch)
    if last := run.last_launch:
        say(console, f"  The last watched launch, which ended well, was {last.kernel}{_site(last)}.")
    if run.ending is Ending.FAULT and not run.is_explained:
        say(console, ("Cause: ", "bold"), "not found.")
    for cause in run.causes:
        _show_cause(console, cause, run)
    for label, reasons in (("Ruled out", run.ruled_out), ("Not ruled out", run.not_ruled_out)):
        for why in dict.fromkeys(reasons.values()):
            say(console, f"{label}: {listed([_NAMES[r] for r in reasons if reasons[r] == why], 'or')}: {why}.")
    for finding in run.leads:
        say(console, f"Lead: {shown(finding.path)}:{finding.line}: {finding.rule}: {finding.message}")
    for note in run.notes:
        say(console, (f"Note: {note}.", "dim"))


def _headline(run: Run) -> str:
    if run.ending is Ending.FAULT:
        return f"Fault{f' in {run.kernel}' if run.kernel else ''} ({_status(run.status)})."
    start = {
        Ending.PASSED: "The command passed",
        Ending.OTHER_FAILURE: f"The command failed ({_status(run.status)}), though not with a GPU fault",
        Ending.INTERRUPTED: "Interrupted" + (f" during {run.launch.kernel}" if run.launch else ""),
    }[run.ending]
    if run.causes:
        return f"{start}, but a launch went wrong."
    checked = [f"{counted(run.examined, 'distinct launch')}"] * bool(run.examined)
    checked += ["compute-sanitizer's report"] * run.sanitized
    return f"{start}." + f" Nothing is to blame in {' or '.join(checked)}." * bool(checked)


def _status(status: int | None) -> str:
    if status is not None and -status in signal.Signals.__members__.values():
        return f"ended by {signal.Signals(-status).name}"
    return "interrupted" if status is None else f"status {status}"


def _site(launch: Launch) -> str:
    return f" at {shown(launch.site[0])}:{launch.site[1]}" if launch.site else ""


def _show_launch(console: Console, launch: Launch) -> None:
    say(
        console,
        f"  Launch {launch.number:,} of its process{_site(launch)}",
        f", grid {launch.grid}" * bool(launch.grid),
    )
    for name, tensor in launch.tensors.items():
        values = (
            f", values {tensor.least.value:,} to {tensor.greatest.value:,}" if tensor.least and tensor.greatest else ""
        )
        say(console, (f"    {name}: {tensor.dtype}, shape {tensor.shape}, strides {tensor.strides}{values}", "dim"))
    if launch.scalars:
        scalars = (f"{name}={v['dtype'] if isinstance(v, dict) else v}" for name, v in launch.scalars.items())
        say(console, (f"    {', '.join(scalars)}", "dim"))


def _show_cause(console: Console, cause: Cause, run: Run) -> None:
    place = f" at {shown(cause.place[0])}:{cause.place[1]}" if cause.place else ""
    if cause.crashed:
        say(console, ("Cause: ", "bold"), (_NAMES[cause.reason], "red"), f"{place}.")
    else:
        label = "Also: " if cause.launch and cause.launch is run.launch else "Without a crash: "
        say(console, (label, "bold"), (_NAMES[cause.reason], "red"), f" in {cause.kernel}{place}.")
    say(console, f"  {cause.message}.")
    if cause.launch and cause.launch is not run.launch:
        _show_launch(console, cause.launch)
    if cause.remedy.command:
        say(console, ("Fix: ", "bold"), (cause.remedy.command, "green"))
    else:
        say(console, ("No automatic fix: ", "bold"), f"{cause.remedy.no_fix}.")
