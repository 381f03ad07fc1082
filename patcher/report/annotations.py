"""`check --format github`: workflow commands, which GitHub Actions shows beside the lines of a pull request."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from codemods.findings import Confidence, Finding, Skipped
from patcher.report import markdown
from patcher.report.paths import shown
from patcher.report.text import findings_summary, gathered, printable, unused_message
from patcher.survey import Survey

_PROPERTY = {"%": "%25", "\r": "%0D", "\n": "%0A", ":": "%3A", ",": "%2C"}
_SHOWN_PER_LEVEL = 10
_SUMMARY_BYTES = 1 << 20
"""GitHub drops a step's whole summary if it is larger."""
_HEADING = "\n### kpatch\n\nGitHub shows only a step's first errors and warnings. These are the rest.\n\n"
_CUT = "\n{} more did not fit here, and are in the step's log.\n"


@dataclass(frozen=True)
class _Annotation:
    level: str
    file: str
    line: int
    column: int
    title: str
    message: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    @property
    def command(self) -> str:
        name = printable("".join(_PROPERTY.get(character, character) for character in self.file))
        # The job's log shows the message alone, so it repeats the place.
        data = printable(f"{self.place}: {self.title}: {self.message}").replace("%", "%25")
        return f"::{self.level} file={name},line={self.line},col={self.column},title=kpatch {self.title}::{data}"

    @property
    def list_item(self) -> str:
        return f"- {self.level} at {markdown.code(self.place)}, {self.title}: {markdown.prose(self.message)}\n"


def document(found: Survey, root: Path) -> str:
    commands = [annotation.command for annotation in _annotations(found, root)]
    return "".join(f"{line}\n" for line in (*commands, findings_summary(found.patches, found.unread, found.hidden)))


def add_to_summary(summary: Path, found: Survey, root: Path) -> None:
    """Append the annotations that GitHub will not show. The log has them too, so a failure here is no error."""
    items = [annotation.list_item.encode() for annotation in _unshown(found, root)]
    if not items:
        return
    try:
        with summary.open("ab") as file:
            file.write(_fitted(items, _SUMMARY_BYTES - file.tell()))
    except OSError as error:
        print(f"kpatch: cannot write the step's summary: {error.strerror}", file=sys.stderr)


def _annotations(found: Survey, root: Path) -> Iterator[_Annotation]:
    for finding in found.findings:
        file = shown(finding.path, root)
        yield _Annotation(level(finding), file, finding.line, finding.column, title(finding), sentence(finding))
    for item in gathered(found.skipped):
        yield _Annotation(weight(item), shown(item.path, root), item.line, 1, "skipped", item.reason)
    for ignore in found.unused:
        yield _Annotation("warning", shown(ignore.path, root), ignore.line, 1, "ignore", unused_message(ignore))


def _unshown(found: Survey, root: Path) -> Iterator[_Annotation]:
    seen = Counter[str]()
    for annotation in _annotations(found, root):
        seen[annotation.level] += 1
        if seen[annotation.level] > _SHOWN_PER_LEVEL:
            yield annotation


def _fitted(items: list[bytes], room: int) -> bytes:
    room -= len(_HEADING) + len(_CUT.format(len(items)))
    if room < 0:
        return b""
    kept = sum(end <= room for end in accumulate(map(len, items)))
    cut = _CUT.format(len(items) - kept) if kept < len(items) else ""
    return b"".join([_HEADING.encode(), *items[:kept], cut.encode()])


def level(finding: Finding) -> str:
    """SARIF has the same two words."""
    return "error" if finding.confidence is Confidence.LIKELY else "warning"


def weight(item: Skipped) -> str:
    return "error" if item.unread else "warning"


def title(finding: Finding) -> str:
    return finding.rule + (" (possible)" if finding.confidence is Confidence.POSSIBLE else "")


def sentence(finding: Finding) -> str:
    return f"In {finding.kernel}: {finding.message}." + (
        f" No automatic fix: {finding.no_fix}." * (not finding.fixable)
    )
