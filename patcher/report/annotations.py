"""`check --format github`: workflow commands, which GitHub Actions shows beside the lines of a pull request."""

from pathlib import Path

from codemods.findings import Confidence, Finding, Skipped
from patcher.report.paths import shown
from patcher.report.text import findings_summary, gathered, printable, unused_message
from patcher.survey import Survey

_PROPERTY = {"%": "%25", "\r": "%0D", "\n": "%0A", ":": "%3A", ",": "%2C"}


def document(found: Survey, root: Path) -> str:
    lines = [
        *(_command(level(f), shown(f.path, root), f.line, f.column, title(f), sentence(f)) for f in found.findings),
        *(_command(weight(s), shown(s.path, root), s.line, 1, "skipped", s.reason) for s in gathered(found.skipped)),
        *(_command("warning", shown(i.path, root), i.line, 1, "ignore", unused_message(i)) for i in found.unused),
        findings_summary(found.findings, found.unread, found.hidden),
    ]
    return "".join(f"{line}\n" for line in lines)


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


def _command(level: str, file: str, line: int, column: int, title: str, message: str) -> str:
    name = printable("".join(_PROPERTY.get(character, character) for character in file))
    # The job's log shows the message alone, so it repeats the place.
    data = printable(f"{file}:{line}:{column}: {title}: {message}").replace("%", "%25")
    return f"::{level} file={name},line={line},col={column},title=kpatch {title}::{data}"
