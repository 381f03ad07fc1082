"""The faults in a stream of lines: one for each crash, however often it is echoed."""

import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from patcher.diagnose import log_context, log_wording
from patcher.diagnose.log_context import Context, Scope, remember
from patcher.diagnose.log_faults import Fault, Kind, Reporter
from patcher.diagnose.log_lines import Line, plain, redrawn
from patcher.diagnose.log_wording import Sighting, continued, sighting_in

__all__ = ["Fault", "Kind", "Reader", "Reporter", "faults_in"]

_CUE = re.compile("|".join(map(re.escape, (*log_wording.CUES, *log_context.CUES))))
_REPORT_LINES = 60
"""How far a report may spread among the lines of other processes."""
_OPEN = 32
"""How many crashes, and how many unfinished reports, are held back for what later lines add."""
_DETAIL = {reporter: rank for rank, reporter in enumerate(Reporter)}
_FAMILY = {Kind.MISALIGNED: Kind.ILLEGAL_ADDRESS, Kind.INDEX: Kind.ASSERTION, Kind.PERHAPS_LAUNCH: Kind.LAUNCH}


def faults_in(lines: Iterable[str]) -> Iterator[Fault]:
    return Reader().faults(enumerate(lines, 1))


@dataclass
class _Crash:
    fault: Fault
    scope: Scope
    echoes: int = 0
    deaths: OrderedDict[tuple[str, str], str] = field(default_factory=OrderedDict)

    def explains(self, sighting: Sighting, process: str, scope: Scope) -> bool:
        mine, theirs = self.fault, sighting.fault
        # The driver's log is printed afterwards, by another command.
        if scope != self.scope and theirs.reporter is not Reporter.DRIVER:
            return False
        if self._is_another_death(sighting, process):
            return False
        if mine.kernel and theirs.kernel and mine.kernel != theirs.kernel:
            # Once a context is lost, every launch in it fails.
            return theirs.reporter is Reporter.RUNTIME and Kind.LAUNCH not in (mine.kind, theirs.kind)
        kinds = {_FAMILY.get(kind, kind) for kind in (mine.kind, theirs.kind)}
        return len(kinds) == 1 or (Kind.EXCEPTION in kinds and Kind.LAUNCH not in kinds)

    def _is_another_death(self, sighting: Sighting, process: str) -> bool:
        if not sighting.which or not self.deaths:
            return False
        if known := self.deaths.get((process, sighting.where or "")):
            return known != sighting.which
        # The ranks of one job die together on their several GPUs, but not in different tests.
        mine, theirs = self.fault.test, sighting.fault.test
        in_another_test = bool(mine and theirs) and mine != theirs
        is_new = sighting.which not in self.deaths.values()
        return sighting.fault.reporter is Reporter.HSA and in_another_test and is_new

    def absorb(self, echo: Fault) -> None:
        self.echoes += 1
        first = self.fault
        says_more = _DETAIL[echo.reporter] > _DETAIL[first.reporter] or (echo.kernel and not first.kernel)
        if echo.kind is not Kind.EXCEPTION and first.kind is Kind.EXCEPTION and not first.kernel:
            says_more = True
        if says_more and not (echo.reporter is first.reporter is Reporter.RUNTIME and echo.kind is first.kind):
            kind = first.kind if echo.kind is Kind.EXCEPTION else echo.kind
            self.fault = replace(echo, kind=kind, command=first.command, test=first.test or echo.test)
        for name in ("address", "test", "gpu", "reported_at"):
            if getattr(self.fault, name) is None:
                known = getattr(first, name) if getattr(echo, name) is None else getattr(echo, name)
                if known is not None:
                    self.fault = replace(self.fault, **{name: known})


class Reader:
    """Reads one log. Its memory does not depend on the log's size."""

    def __init__(self) -> None:
        self.context = Context()
        self.lines = 0
        self._reports: dict[str, tuple[Sighting, Scope]] = {}
        self._crashes: deque[_Crash] = deque()

    def faults(self, lines: Iterable[tuple[int, str]]) -> Iterator[Fault]:
        cued, number = _CUE.search, 0
        for number, raw in lines:
            text = plain(raw)
            if not (self._reports or cued(text)):
                continue
            for line in redrawn(number, text):
                self._read(line)
                while len(self._crashes) > _OPEN:
                    yield self._closed()
        self.lines = number
        while self._reports:
            self._finish(next(iter(self._reports)))
        while self._crashes:
            yield self._closed()

    def _read(self, line: Line) -> None:
        while self._reports:
            process, (oldest, _) = next(iter(self._reports.items()))
            if len(self._reports) <= _OPEN and line.number - oldest.fault.line_number <= _REPORT_LINES:
                break
            self._finish(process)
        cued = _CUE.search(line.text)
        is_command = cued and self.context.read(line)
        if cued and not is_command and (sighting := sighting_in(line)):
            self._finish(line.process)
            sighting = replace(sighting, fault=self.context.placed(sighting.fault, line))
            self._reports[line.process] = sighting, self.context.scope(line)
        if report := self._reports.get(line.process):
            # What follows a sanitizer's report may be another kind of report, with the same lines.
            if report[1].run != self.context.run or line.text == "=========" or "Saved host backtrace" in line.text:
                self._finish(line.process)
            else:
                self._reports[line.process] = continued(report[0], line.text), report[1]

    def _finish(self, process: str) -> None:
        if process not in self._reports:
            return
        sighting, scope = self._reports.pop(process)
        if not sighting.on_device:
            return
        crash = next((crash for crash in reversed(self._crashes) if crash.explains(sighting, process, scope)), None)
        if crash:
            crash.absorb(sighting.fault)
        else:
            self._crashes.append(crash := _Crash(sighting.fault, scope))
        if sighting.which:
            remember(crash.deaths, (process, sighting.where or ""), sighting.which)

    def _closed(self) -> Fault:
        crash = self._crashes.popleft()
        only_gpu = self.context.gpu if len(self.context.gpus) == 1 else None
        return replace(crash.fault, echoes=crash.echoes, gpu=crash.fault.gpu or only_gpu)
