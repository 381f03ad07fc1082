"""What the bot remembers. It has no database: each pull request's body ends in a marker."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from codemods.patches import KernelId, Patch
from patcher.errors import KpatchError
from patcher.report.paths import shown

VERSION = 2
_START = "<!-- kpatch rewrites the text from here to its marker -->"
_MARKER = re.compile(r"^<!-- kpatch:(\d+) (\S+) -->(?=\s*?$)", re.MULTILINE)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True, order=True)
class Subject:
    """What a patch is for, in terms that outlast edits to its file."""

    rule: str
    path: str
    kernel: str


def subjects(patch: Patch, root: Path) -> dict[Subject, str]:
    """Each with a digest of its faults."""
    identities: dict[Subject, list[str]] = {}
    for finding in patch.findings:
        subject = Subject(finding.rule, shown(finding.path, root), finding.kernel)
        identities.setdefault(subject, []).append(finding.identity)
    # A fault in a helper bears the name of its first caller, and that can change.
    paths, everything = {finding.path for finding in patch.findings}, [finding.identity for finding in patch.findings]
    for function in sorted(code for code in patch.changes if isinstance(code, KernelId) and code.path in paths):
        identities.setdefault(Subject(patch.rule, shown(function.path, root), function.name), everything)
    return {subject: digest(sorted(own))[:6] for subject, own in identities.items()}


@dataclass(frozen=True)
class Marker:
    subjects: Mapping[Subject, str | None]
    """Each with a digest of its faults. None stands for whatever faults it has."""
    title: str
    """A digest of the title that the bot gave, which tells whether a person has changed it."""
    content: str
    """A digest of what the body says, less the timings, which differ from run to run."""
    possible: bool = False
    withdrawn: bool = False
    """The bot closed it, so nobody has turned it down."""
    is_for_call: bool = False
    """Its patches cure a script's launches, which other runs know nothing of."""

    def line(self) -> str:
        files: dict[str, dict[str, dict[str, str | None]]] = {}
        for subject, faults in sorted(self.subjects.items()):
            files.setdefault(subject.rule, {}).setdefault(subject.path, {})[subject.kernel] = faults
        text = json.dumps({**vars(self), "subjects": files}, separators=(",", ":"))
        # A name must not end the comment, mention a person or close an issue.
        text = re.sub(r"[ <>@#&`]|(?<=-)-", lambda match: f"\\u{ord(match[0]):04x}", text)
        return f"<!-- kpatch:{VERSION} {text} -->"


def read(body: str) -> Marker | None:
    """None if it has been deleted or damaged."""
    if (match := _MARKER.search(body)) is None:
        return None
    if int(match[1]) > VERSION:
        raise KpatchError(f"a newer kpatch has written to this repository (marker version {match[1]}); upgrade kpatch")
    try:
        fields = json.loads(match[2])
        # Version 1 digested the messages as they were then worded, which cannot be compared with anything now.
        found = {
            Subject(rule, path, kernel): faults if int(match[1]) > 1 else None
            for rule, files in fields["subjects"].items()
            for path, kernels in files.items()
            for kernel, faults in kernels.items()
        }
        is_for_call = fields.get("is_for_call", False)
        return Marker(found, fields["title"], fields["content"], fields["possible"], fields["withdrawn"], is_for_call)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def written(body: str, text: str, marker: Marker) -> str:
    """`body` with new text and a new marker. What people have put above or below the bot's part stays."""
    match = _MARKER.search(body)
    above, below = (body[: match.start()], body[match.end() :]) if match else (body, "")
    return f"{above.partition(_START)[0]}{_START}\n\n{text}\n\n{marker.line()}{below}"


def remarked(body: str, remark: str, marker: Marker) -> str:
    """`body` with a remark on top, and a new marker."""
    return f"{remark}\n\n" + _MARKER.sub(lambda _: marker.line(), body, count=1)
