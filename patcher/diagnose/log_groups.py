"""Faults across logs: their groups, what they share, and how much that shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from codemods.findings import Finding
from patcher.diagnose.log_lines import numbered_lines
from patcher.diagnose.messages import Fault, Reader
from patcher.errors import KpatchError
from patcher.report.paths import shown
from patcher.report.text import counted

MAX_GROUPS = 200
MAX_VALUES = 20
ASPECTS = {"gpu": "GPU model", "command": "command", "test": "test", "kernel": "kernel"}


@dataclass(frozen=True)
class Log:
    name: str
    lines: int
    faults: int
    gpus: tuple[str, ...]
    commands: tuple[str, ...]
    error: str | None
    """Why it was not read to its end."""


@dataclass
class Group:
    """Faults of one kind with the same GPU model, command, test and kernel."""

    first: Fault
    logs: list[str] = field(default_factory=list)
    count: int = 0
    leads: list[Finding] = field(default_factory=list)


@dataclass
class Aspect:
    """How many faults have each value of one attribute."""

    counts: dict[str, int] = field(default_factory=dict)
    others: int = 0
    """Faults with a value beyond those kept."""
    unknown: int = 0

    def add(self, value: str | None) -> None:
        if value is None:
            self.unknown += 1
        elif value in self.counts or len(self.counts) < MAX_VALUES:
            self.counts[value] = self.counts.get(value, 0) + 1
        else:
            self.others += 1


class Tally:
    def __init__(self) -> None:
        self.logs: list[Log] = []
        self.groups: dict[tuple[str | None, ...], Group] = {}
        self.aspects = {name: Aspect() for name in ASPECTS}
        self.ungrouped = 0

    @property
    def faults(self) -> int:
        return sum(log.faults for log in self.logs)

    @property
    def errors(self) -> list[str]:
        return [log.error for log in self.logs if log.error]

    @property
    def shared(self) -> dict[str, str]:
        """What every fault is known to have. One fault shares nothing."""
        single = {name: aspect for name, aspect in self.aspects.items() if len(aspect.counts) == 1}
        return {name: next(iter(a.counts)) for name, a in single.items() if not a.unknown and self.faults > 1}

    @property
    def differing(self) -> dict[str, Aspect]:
        return {name: aspect for name, aspect in self.aspects.items() if len(aspect.counts) > 1}

    def read(self, path: Path) -> None:
        name, reader, count = "-" if str(path) == "-" else shown(path), Reader(), 0
        error = None

        def readable() -> Iterator[tuple[int, str]]:
            nonlocal error
            try:
                yield from numbered_lines(path)
            except KpatchError as cause:
                error = str(cause)

        for fault in reader.faults(readable()):
            count += 1
            self._add(fault, name)
        context = reader.context
        self.logs.append(Log(name, reader.lines, count, tuple(context.gpus), tuple(context.commands), error))

    def _add(self, fault: Fault, log: str) -> None:
        for name, aspect in self.aspects.items():
            aspect.add(getattr(fault, name))
        key = (fault.kind, fault.last_launched, *(getattr(fault, name) for name in ASPECTS))
        if key not in self.groups and len(self.groups) == MAX_GROUPS:
            self.ungrouped += 1
            return
        group = self.groups.setdefault(key, Group(fault))
        group.count += 1
        if log not in group.logs[-1:]:
            group.logs.append(log)


def comparison(tally: Tally) -> list[str]:
    """In sentences, none of which claims more than the logs show."""
    if tally.faults < 2:
        return []
    shared, sentences = tally.shared, []
    if shared:
        what = " and ".join(f"the {ASPECTS[name]} ({value})" for name, value in shared.items())
        sentences.append(f"All {tally.faults} faults share {what}.")
    else:
        sentences.append(f"The logs show no GPU model, command, test or kernel that all {tally.faults} faults share.")
    for name, aspect in tally.differing.items():
        # Under ctest the name of a test stands in for its command.
        if name != "command" or aspect.counts != tally.aspects["test"].counts:
            sentences.append(f"They differ in {ASPECTS[name]}: {_commonest(aspect)}.")
    for name, aspect in tally.aspects.items():
        if aspect.unknown and (aspect.counts or name in ("gpu", "kernel")):
            which = f"{aspect.unknown} of them" if aspect.counts else "any of them"
            rest = f"; the rest have {next(iter(aspect.counts))}" if len(aspect.counts) == 1 else ""
            sentences.append(f"The logs do not name the {ASPECTS[name]} for {which}{rest}.")
    if "gpu" in shared:
        sentences += _contrast(shared["gpu"], tally.logs, set(tally.aspects["command"].counts))
    return sentences


def _commonest(aspect: Aspect) -> str:
    ranked = sorted(aspect.counts.items(), key=lambda item: -item[1])
    listed = ", ".join(value + (f" ({count})" if count > 1 else "") for value, count in ranked[:5])
    return listed + (" and more" if len(ranked) > 5 else "")


def _contrast(gpu: str, logs: Sequence[Log], commands: set[str]) -> list[str]:
    clean = [log for log in logs if not log.faults and not log.error]
    elsewhere = [log for log in clean if log.gpus and gpu not in log.gpus]
    if elsewhere:
        models = ", ".join(sorted({model for log in elsewhere for model in log.gpus})[:5])
        verdict = (
            "which points at the model or its machines, and does not prove it"
            if any(commands.intersection(log.commands) for log in elsewhere)
            else "but nothing there shows that the same commands ran, so that is weak evidence"
        )
        sentences = [f"No fault is in {counted(len(elsewhere), 'log')} from {models}, {verdict}."]
    else:
        sentences = [f"No clean log of another model was given, so a shared {gpu} means little: it may be all you run."]
    if same := sum(gpu in log.gpus for log in clean):
        sentences.append(f"No fault is in {counted(same, 'log')} from {gpu}, so not every run on it fails.")
    return sentences
