"""Findings and verdicts for a person at a terminal."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from codemods.findings import Confidence, Finding, Skipped
from codemods.ignores import Ignore
from codemods.patches import Patch
from codemods.project import Project
from codemods.rules import RULES
from patcher.outcomes import DECLINED, NOT_REVIEWED, Outcome
from patcher.report.paths import shown
from patcher.verify.verdicts import Evidence, Verdict

_COLOURS = {Verdict.REJECTED: "red", Verdict.UNCHECKED: "yellow", Verdict.COMPILED: "cyan"}
_FEW_SKIPPED = 10
_SHORT_REASON = 80
Part = str | tuple[str, str]


def say(console: Console, *parts: Part) -> None:
    """Print one line. A part may carry a style; its text is never read as markup or as control codes."""
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    if console.is_terminal:
        console.print(Text.assemble(*((printable(text), style) for text, style in pairs)), soft_wrap=True)
    else:
        print(printable("".join(text for text, _ in pairs)), file=console.file, flush=True)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text.replace("\t", " "))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def listed(items: Sequence[str], last: str) -> str:
    return f" {last} ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def some(items: Sequence[str], most: int) -> str:
    return listed([*items[:most], f"{len(items) - most} more"] if len(items) > most else items, "and")


def show_findings(console: Console, project: Project, findings: Iterable[Finding]) -> None:
    for finding in findings:
        rule = finding.rule + (" (possible)" if finding.confidence is Confidence.POSSIBLE else "")
        place = f"{shown(finding.path)}:{finding.line}:{finding.column}: "
        say(console, (place, "bold"), (rule, "red"), f" in {finding.kernel}: {finding.message}")
        say(console, (f"{finding.line:>6} | ", "dim"), project.source(finding.path).lines[finding.line - 1].strip())
        if finding.no_fix:
            say(console, (f"       no automatic fix: {finding.no_fix}", "yellow"))


def gathered(skipped: Iterable[Skipped]) -> Iterator[Skipped]:
    """Where many files are skipped for one reason, the first stands for all."""
    by_reason: dict[tuple[str, bool], list[Skipped]] = {}
    for item in skipped:
        by_reason.setdefault((item.reason, item.unread), []).append(item)
    for (reason, _), items in by_reason.items():
        more = f"{reason} (and {len(items) - 1} more, which the JSON output lists)"
        yield from items if len(items) <= _FEW_SKIPPED else [replace(items[0], reason=more)]


def show_skipped(console: Console, skipped: Iterable[Skipped]) -> None:
    for item in gathered(skipped):
        say(console, (f"{shown(item.path)}:{item.line}: skipped: {item.reason}", "red" if item.unread else "yellow"))


def show_tracebacks(skipped: Iterable[Skipped]) -> None:
    if os.environ.get("KPATCH_DEBUG"):
        sys.stderr.writelines(dict.fromkeys(item.traceback for item in skipped))


def show_unused(console: Console, unused: Iterable[Ignore]) -> None:
    for ignore in unused:
        say(console, (f"{shown(ignore.path)}:{ignore.line}: {unused_message(ignore)}", "yellow"))


def unused_message(ignore: Ignore) -> str:
    if ignore.rule in RULES:
        return f"unused ignore: {ignore.rule} finds nothing here"
    problem = f"there is no rule {ignore.rule}" if ignore.rule else "it names no rule"
    return f"unused ignore: {problem}; write ignore[RULE] with one of {', '.join(RULES)}"


def _verdict_line(evidence: Evidence, subject: str) -> list[Part]:
    times = [f", time ×{evidence.time_ratio:.3f}"] if evidence.time_ratio else []
    times += [f" (large inputs ×{evidence.wide_time_ratio:.3f})"] if evidence.wide_time_ratio else []
    verdict = (str(evidence.verdict), f"bold {_COLOURS.get(evidence.verdict, 'green')}")
    return [verdict, f" {subject}", *times]


def show_evidence(console: Console, subject: str, evidence: Evidence, held_back: str | None) -> None:
    say(console, *_verdict_line(evidence, subject))
    for model in evidence.models:
        # The reason that decides comes last, so a model gives its own only where that differs.
        own = model.reason and model.device != evidence.device and model.reason != evidence.reason
        say(console, "  ", *_verdict_line(model, f"on {model.device}"), (f": {model.reason}" if own else "", "dim"))
    for line in filter(None, (evidence.witness and f"witness: {evidence.witness}", *evidence.notes)):
        say(console, (f"  {line}", "dim"))
    if held_back or evidence.reason:
        say(console, (f"  {held_back or evidence.reason}", "yellow" if held_back else "dim"))


def each_cause_once(patches: Sequence[Patch], outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """In the order of `patches`. A long reason that holds many back, such as a missing header, is given once."""
    by_patch, first = {id(outcome.patch): outcome for outcome in outcomes}, dict[str, Outcome]()
    for outcome in (by_patch[id(patch)] for patch in patches if id(patch) in by_patch):
        reason = outcome.held_back or ""
        earlier = first.setdefault(reason, outcome) if len(reason) > _SHORT_REASON else outcome
        yield outcome if earlier is outcome else replace(outcome, held_back=f"as for {earlier.patch.kernels[0].name}")


def show_outcome(console: Console, outcome: Outcome) -> None:
    subject = f"{', '.join(kernel.name for kernel in outcome.patch.kernels)}: {outcome.candidate.summary}"
    show_evidence(console, subject, outcome.evidence, outcome.held_back and f"held back: {outcome.held_back}")


def summary(result: str | None, unread: Sequence[Skipped], hidden: int = 0) -> str:
    """A command's last line. `result` is None where nothing was found."""
    sentences = [result or ("Nothing found in what was read." if unread else "No findings.")]
    if unread:
        sentences.append(f"Code in {counted(len(unread), 'place')} could not be read.")
    if hidden:
        sentences.append(f"Add --possible to see {counted(hidden, 'possible finding')}.")
    return " ".join(sentences)


def findings_summary(patches: Sequence[Patch], unread: Sequence[Skipped] = (), hidden: int = 0) -> str:
    findings = [finding for patch in patches for finding in patch.findings]
    if not findings:
        return summary(None, unread, hidden)
    kernels = {patch.kernel_of(finding) for patch in patches for finding in patch.findings}
    fixable = sum(finding.fixable for finding in findings)
    where = f"{counted(len(findings), 'finding')} in {counted(len(kernels), 'kernel')}"
    return summary(f"{where}; `kpatch apply` has a fix for {fixable}.", unread)


def outcomes_summary(
    outcomes: Sequence[Outcome], findings: Sequence[Finding], verb: str, unread: Sequence[Skipped] = (), hidden: int = 0
) -> str:
    if not findings:
        return summary(None, unread, hidden)
    passed = Counter(outcome.evidence.verdict for outcome in outcomes if not outcome.held_back)
    verdicts = ", ".join(f"{count} {verdict!s}" for verdict, count in sorted(passed.items(), reverse=True))
    parts = [f"{verb} {counted(passed.total(), 'patch')}" + (f" ({verdicts})" if verdicts else "")]
    words: dict[str | None, str] = {DECLINED: "declined", NOT_REVIEWED: "not reviewed"}
    left = Counter(words.get(outcome.held_back, "held back") for outcome in outcomes if outcome.held_back)
    parts += [f"{count} {word}" for word, count in sorted(left.items())]
    if unfixed := sum(not finding.fixable for finding in findings):
        parts.append(f"{counted(unfixed, 'finding')} with no automatic fix")
    return summary("; ".join(parts) + ".", unread)
