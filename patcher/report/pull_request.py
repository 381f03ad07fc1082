"""The title, commit message and body of a pull request."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from codemods.findings import Finding
from codemods.patches import KernelId
from codemods.project import is_cpp
from codemods.rules import RULES
from patcher import __version__
from patcher.outcomes import Outcome
from patcher.report.markdown import block, cell, code, prose
from patcher.report.overview import first_to_break
from patcher.report.paths import shown
from patcher.report.text import counted, listed, some
from patcher.verify.verdicts import Evidence, Verdict

_MEANINGS = {
    Verdict.PROVED: "on a GPU it gave the original's results and was timed, and on a witness, a launch made up to "
    "reach the fault, the original went wrong while the patch was right",
    Verdict.VERIFIED: "on a GPU it gave the right results and was timed; the fault was not reproduced",
    Verdict.COMPILED: "it compiles where the original does; its results and speed are not confirmed",
    Verdict.UNCHECKED: "it was neither compiled nor run",
}
_WITNESS = re.compile(r"(on .+) (the original is wrong in) (\w+) (and .+)")
# Titles and commit messages have no way to quote, and forges read mentions and issue numbers in them.
_PLAIN = re.compile(r"[\w./+-]{1,60}")
_LEADS, _FUNCTIONS = 8, 4


@dataclass(frozen=True)
class Repair:
    """A call that the patches are for."""

    functions: Sequence[str]
    shape: str
    before: str
    after: str
    script: str


@dataclass(frozen=True)
class Facts:
    patches: Sequence[Outcome]
    held_back: Sequence[Outcome]
    unfixed: Sequence[Finding]
    """Both of these in the same files."""
    root: Path
    base: str
    repairs: Sequence[Repair] = ()
    callers: Mapping[KernelId, Sequence[str]] = field(default_factory=dict)
    """The public functions that reach each kernel."""
    faulty_elsewhere: frozenset[KernelId] = frozenset()
    """Kernels with a finding that these patches leave."""

    @property
    def faults(self) -> list[tuple[str, str]]:
        rules = dict.fromkeys(outcome.patch.rule for outcome in self.patches)
        return [(RULES[rule].faults, RULES[rule].explanation) for rule in rules]

    @property
    def kernels(self) -> list[str]:
        return [kernel.name for kernel in dict.fromkeys(k for outcome in self.patches for k in outcome.patch.kernels)]


def title(facts: Facts) -> str:
    paths = {path for outcome in facts.patches for path in outcome.candidate.paths}
    place, kernels = shown(Path(os.path.commonpath(paths)), facts.root), facts.kernels
    functions = [name for repair in facts.repairs for name in repair.functions]
    if functions and _PLAIN.fullmatch(functions[0]):
        where = functions[0]
    elif len(kernels) == 1 and _PLAIN.fullmatch(kernels[0]):
        where = kernels[0]
    else:
        where = counted(len(kernels), "kernel") + f" in {place}" * bool(place != "." and _PLAIN.fullmatch(place))
    return f"Fix {listed([name for name, _ in facts.faults], 'and')} in {where}"


def commit_body(facts: Facts) -> str:
    paragraphs = [*(explanation for _, explanation in facts.faults), "Written by kpatch."]
    return "\n\n".join(textwrap.fill(paragraph, 72) for paragraph in paragraphs)


def body(facts: Facts, limit: int) -> str:
    """At most `limit` bytes. Details are cut first, and the line on who wrote it never is."""
    ending = (
        f"\n\n---\nA tool wrote this pull request: kpatch {__version__}, on commit {facts.base[:12]}. Close it, "
        "and these patches are not proposed again. Push to its branch, and kpatch leaves it to you."
    )
    explanations = [explanation + "\n" for _, explanation in facts.faults]
    sections = [
        _calls(facts) if facts.repairs else _functions(facts),
        explanations,
        _table(facts),
        _left(facts),
        _reasons(facts),
    ]
    lines = [line for section in sections for line in section]
    whole = "\n".join(lines).rstrip() + ending
    if len(whole.encode()) <= limit:
        return whole
    ending = "\n\nThe rest is over this forge's limit on length. `kpatch pr --dry-run` prints all of it." + ending
    room, kept = limit - len(ending.encode()), []
    for line in lines:
        if (room := room - len(line.encode()) - 1) < 0:
            break
        kept.append(line)
    return "\n".join(kept).rstrip() + ending


def _calls(facts: Facts) -> Iterator[str]:
    for repair in facts.repairs:
        shape = f" at {code(repair.shape)}" if repair.shape else ""
        functions = listed([code(name) for name in repair.functions] or ["The script"], "and")
        yield f"{functions}{shape}: {repair.before}. {prose(repair.after)}.\n"
        yield block(repair.script, "python") + "\n"


def _functions(facts: Facts) -> Iterator[str]:
    """Each public function, with the fault that it meets first. Those that meet the same one share a line."""
    met: dict[str, list[Finding]] = {}
    for patch in (outcome.patch for outcome in facts.patches):
        for finding in (finding for finding in patch.findings if finding.fixable):
            for name in facts.callers.get(patch.kernel_of(finding), ()):
                met.setdefault(name, []).append(finding)
    if not met:
        return
    sharing: dict[Finding, list[str]] = {}
    for name, findings in met.items():
        sharing.setdefault(first_to_break(findings), []).append(code(name))
    yield "This repairs kernels that these launch:\n"
    for finding, names in list(sharing.items())[:_LEADS]:
        yield f"- {some(names, _FUNCTIONS)}: in {code(finding.kernel)}, {_fault([finding])}."
    if rest := [name for names in list(sharing.values())[_LEADS:] for name in names]:
        yield f"- {some(rest, _FUNCTIONS)}, as listed below."
    reaching = {name for kernel in facts.faulty_elsewhere for name in facts.callers.get(kernel, ())}
    if partly := [code(name) for name in met if name in reaching]:
        yield f"\nFaults that are not part of this pull request remain under {some(partly, _FUNCTIONS)}."
    yield ""


def _table(facts: Facts) -> Iterator[str]:
    evidence = [outcome.evidence for outcome in facts.patches]
    yield "| Kernel | Change | Verdict | Time |"
    yield "|---|---|---|---|"
    for outcome in facts.patches:
        columns = (
            _names(outcome),
            prose(outcome.candidate.summary),
            str(outcome.evidence.verdict),
            _time(outcome.evidence),
        )
        yield f"| {' | '.join(map(cell, columns))} |"
    yield ""
    for verdict in sorted({item.verdict for item in evidence}, reverse=True):
        yield f"- **{verdict!s}**: {_MEANINGS[verdict]}."
    runs = [run for item in evidence for run in item.models or [item]]
    if devices := sorted({run.device for run in runs if run.device and run.verdict >= Verdict.VERIFIED}):
        yield f"- GPU: {listed([prose(device) for device in devices], 'and')}. Time is patched over original."
    if any(len(item.models) > 1 for item in evidence):
        yield "- The table gives the worst verdict and time of these GPUs. Each one's own is listed below."
    shared = _shared_reason(facts)
    yield from [f"- Why no verdict is higher: {prose(shared)}."] if shared else []
    yield ""


def _shared_reason(facts: Facts) -> str | None:
    reasons = {outcome.evidence.reason for outcome in facts.patches}
    return reasons.pop() if len(reasons) == 1 else None


def _names(outcome: Outcome) -> str:
    return ", ".join(code(kernel.name) for kernel in outcome.patch.kernels)


def _time(evidence: Evidence) -> str:
    wide = f" (large inputs ×{evidence.wide_time_ratio:.3f})" if evidence.wide_time_ratio else ""
    return (f"×{evidence.time_ratio:.3f}" if evidence.time_ratio else "not timed") + wide


def _left(facts: Facts) -> Iterator[str]:
    yield "### Held back\n"
    for outcome in facts.held_back:
        yield f"- {_names(outcome)}, {outcome.patch.rule}: {prose(outcome.held_back or '')}."
    for finding in facts.unfixed:
        place = code(f"{shown(finding.path, facts.root)}:{finding.line}")
        yield f"- {place}: {_fault([finding])}. There is no automatic fix: {prose(finding.no_fix or '')}."
    yield "" if facts.held_back or facts.unfixed else "No patch for these files was held back.\n"


def _reasons(facts: Facts) -> Iterator[str]:
    yield "### Why each change is needed"
    shared, heading = _shared_reason(facts), None
    for outcome in facts.patches:
        findings = [finding for finding in outcome.patch.findings if finding.fixable]
        if heading != findings[0].path:
            heading = findings[0].path
            yield f"\n{code(shown(heading, facts.root))}\n"
        yield f"- {_names(outcome)}"
        alike: dict[object, list[Finding]] = {}
        for finding in findings:
            alike.setdefault((finding.path, finding.message), []).append(finding)
        for same in alike.values():
            lines = [str(line) for line in dict.fromkeys(finding.line for finding in same)]
            file = f" of {code(shown(same[0].path, facts.root))}" * (same[0].path != heading)
            yield f"  - Line{'s' * (len(lines) > 1)} {listed(lines, 'and')}{file}: {_fault(same)}."
        evidence = outcome.evidence
        yield from (f"  - On {prose(m.device or '')}: {m.verdict!s}, {_time(m)}." for m in evidence.models)
        witness = evidence.witness and _WITNESS.sub(r"\1, \2 `\3` \4", evidence.witness)
        remarks = [("Witness", witness), *(("Note", note) for note in evidence.notes)]
        remarks += [] if shared else [("No higher verdict", evidence.reason)]
        yield from (f"  - {label}: {prose(text)}." for label, text in remarks if text)
    rule = facts.patches[0].patch.rule
    comment = code(f"{'//' if heading and is_cpp(heading) else '#'} kpatch: ignore[{rule}]")
    yield f"\nLine numbers are those before the change. If a fault cannot happen, say so there with {comment}."


def _fault(same: Sequence[Finding]) -> str:
    """Findings that differ at most in their tensor, with what they quote from the source set as code."""
    first = same[0]
    tensors = dict.fromkeys(code(limit.tensor) for finding in same for limit in finding.limits if limit.tensor)
    where = f", in {listed([*tensors], 'and')}" if tensors else ""
    return f"{code(first.subject)} {prose(first.predicate)}{where}" if first.subject else prose(first.predicate)
