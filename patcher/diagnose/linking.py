"""The findings that may explain a fault. A link is a lead: it shows that the kernel can fail, not that it did so."""

import re
from pathlib import Path

from codemods.findings import Finding
from codemods.rules import RULES
from codemods.rules.rule import Symptom
from patcher.diagnose.log_names import base_name
from patcher.diagnose.messages import Fault, Kind
from patcher.survey import Survey

_SYMPTOMS = {
    Kind.ILLEGAL_ADDRESS: Symptom.BAD_ADDRESS,
    Kind.MISALIGNED: Symptom.BAD_ADDRESS,
    Kind.EXCEPTION: Symptom.BAD_ADDRESS,
    Kind.ASSERTION: Symptom.BAD_ADDRESS,
    Kind.INDEX: Symptom.BAD_INDEX,
    Kind.LAUNCH: Symptom.REFUSED_LAUNCH,
    Kind.PERHAPS_LAUNCH: Symptom.REFUSED_LAUNCH,
}
# Triton 2 appends each argument's position and specialisation to the name.
_SPECIALISED = re.compile(r"_0[cde]{0,2}1[\dcde]*$|_0[cde]{1,2}$")


def findings_for(fault: Fault, found: Survey) -> list[Finding]:
    """Those of the fault's kernel whose rule can cause its kind of fault, the nearest to its line first."""
    findings = [finding for finding in found.findings if _SYMPTOMS.get(fault.kind) in RULES[finding.rule].symptoms]
    name = base_name(fault.kernel or "") or ""
    named = [finding for finding in findings if finding.kernel == name]
    named = named or [finding for finding in findings if finding.kernel == _SPECIALISED.sub("", name)]
    if not fault.file:
        return named
    likeness = {path: _shared_tail(path, fault.file) for path in found.project.files}
    best = max(likeness.values(), default=0)
    files = {path for path, shared in likeness.items() if shared == best > 0}
    in_file = [finding for finding in named if finding.path in files]
    if not named:
        # A debugger's first frame may be a helper, whose findings go under the name of the kernel that calls it.
        return [finding for finding in findings if finding.path in files and finding.line == fault.line]
    if not in_file:
        # The access is in a helper's file, unless that file has a kernel of this name itself.
        defined = re.compile(rb"(?:def|void)\s+%s\s*\(" % re.escape(name.encode()))
        return [] if any(defined.search(found.project.files[path]) for path in files) else named
    line = fault.line or 0
    # An offset is computed before the access, often some lines before.
    return [finding for finding in in_file if finding.line == line] or sorted(
        in_file, key=lambda finding: (finding.line > line, abs(finding.line - line))
    )


def _shared_tail(path: Path, logged: str) -> int:
    """A log's paths are another machine's, so only their ends can match."""
    pairs = list(zip(reversed(path.parts), reversed(re.split(r"[/\\]", logged)), strict=False))
    return next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
