"""What logs show, for a person at a terminal."""

from collections.abc import Iterator

from rich.console import Console

from codemods.findings import Confidence
from patcher.diagnose.log_advice import next_step, overall_step, remarks
from patcher.diagnose.log_groups import Group, Tally, comparison
from patcher.diagnose.messages import Fault
from patcher.report.paths import shown
from patcher.report.text import counted, say

_GROUPS = 10
_LEADS = 3


def show(console: Console, tally: Tally) -> None:
    logs = counted(len(tally.logs), "log")
    if tally.errors:
        logs += f", {len(tally.errors)} not read to the end"
    if not tally.faults:
        lines = counted(sum(log.lines for log in tally.logs), "line")
        say(console, f"No GPU fault is reported in {logs} ({lines}).")
        return
    groups = sorted(tally.groups.values(), key=lambda group: (not group.leads, -group.count))[:_GROUPS]
    # What holds for every group is said once.
    common = [text for text in _advice(groups[0]) if len(groups) > 1 and all(text in _advice(g) for g in groups)]
    for group in groups:
        _show_group(console, group)
        for text in _advice(group):
            if text not in common:
                say(console, f"  {text}")
        say(console)
    if rest := tally.faults - sum(group.count for group in groups):
        say(console, (f"Not shown: {counted(rest, 'more fault')}; --format json lists more groups.", "dim"))
    faulty = sum(bool(log.faults) for log in tally.logs)
    where = logs if faulty == len(tally.logs) else f"{faulty} of {logs}"
    say(console, (f"{counted(tally.faults, 'fault')} in {where}.", "bold"))
    for text in (*comparison(tally), *common):
        say(console, text)
    if step := overall_step(tally):
        say(console, f"Next: {step}")


def _advice(group: Group) -> list[str]:
    return [*remarks(group.first), f"Next: {next_step(group)}"]


def _show_group(console: Console, group: Group) -> None:
    fault = group.first
    kernel = f" in {fault.kernel}" if fault.kernel else ""
    times = f", {group.count} times in {counted(len(group.logs), 'log')}" if group.count > 1 else ""
    say(console, (f"{group.logs[0]}:{fault.line_number}: ", "bold"), (fault.kind.value, "red"), kernel, times)
    say(console, ("  | ", "dim"), fault.message)
    for detail in filter(None, _details(fault)):
        say(console, (f"  {detail}", "dim"))
    for lead in group.leads[:_LEADS]:
        rule = lead.rule + (" (possible)" if lead.confidence is Confidence.POSSIBLE else "")
        place = f"{shown(lead.path)}:{lead.line}:{lead.column}"
        say(console, ("  A lead, not a proven cause: ", "yellow"), f"{place}: {rule} in {lead.kernel}: {lead.message}")
    if len(group.leads) > _LEADS:
        say(console, f"  and {counted(len(group.leads) - _LEADS, 'more lead')}, which --format json lists")
    if fault.kernel and not group.leads:
        say(console, f"  No finding in this repository links {fault.kernel} to such a fault.")


def _details(fault: Fault) -> Iterator[str]:
    command = None if fault.command == fault.test else fault.command
    facts = {"GPU": fault.gpu, "rank": fault.rank, "test": fault.test, "command": command}
    yield ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
    place = {"at": fault.file and f"{fault.file}:{fault.line}", "block": fault.block, "thread": fault.thread}
    yield ", ".join(f"{name} {value}" for name, value in place.items() if value)
    if fault.direction and fault.address is not None:
        distance = f"{fault.distance:,} bytes " if fault.distance else ""
        yield f"{fault.address:#x} is {distance}{fault.direction} an allocation of {fault.allocation_size:,} bytes"
    if fault.reported_at:
        yield f"noticed in {fault.reported_at}"
    if fault.echoes:
        yield f"echoed by {counted(fault.echoes, 'more message')}"
