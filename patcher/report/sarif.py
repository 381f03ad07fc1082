"""`check --format sarif`: SARIF 2.1.0, for code scanning and editors."""

import base64
import codecs
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from urllib.parse import quote

from codemods.findings import Finding
from codemods.rules import RULES
from patcher import __version__
from patcher.report.annotations import level, sentence, weight
from patcher.report.fingerprints import fingerprints
from patcher.report.fixes import Fix, fixes
from patcher.report.pages import page, without_links
from patcher.report.paths import shown
from patcher.report.schema import Entry
from patcher.report.text import printable, unused_message
from patcher.survey import Survey

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "%SRCROOT%"


def document(found: Survey, root: Path) -> str:
    cures: dict[Finding, Entry] = {}
    for fix in fixes(found):
        entry = _fix(fix, found.project.files, root)
        cures |= {finding: entry for outcome in fix.outcomes for finding in outcome.patch.findings if finding.fixable}
    marks = fingerprints(found.project, found.findings, root)
    remarks = [
        *(_notification(weight(s), s.path, s.line, f"skipped: {s.reason}", root) for s in found.all_skipped),
        *(_notification("warning", item.path, item.line, unused_message(item), root) for item in found.unused),
    ]
    run = {
        "tool": {"driver": {"name": "kpatch", "version": __version__, "rules": [*map(_rule, RULES)]}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": remarks}],
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "defaultEncoding": "utf-8",
        "newlineSequences": ["\r\n", "\n", "\r"],
        "results": [_result(f, mark, cures.get(f), root) for f, mark in zip(found.findings, marks, strict=True)],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: str) -> Entry:
    markdown = without_links(page(rule))
    return {
        "id": rule,
        "shortDescription": {"text": rule},
        "fullDescription": {"text": " ".join(markdown.split("\n\n")[1].split())},
        "help": {"text": markdown, "markdown": markdown},
        "defaultConfiguration": {"level": "error"},
        "properties": {"tags": ["correctness"]},
    }


def _result(finding: Finding, fingerprint: str, fix: Entry | None, root: Path) -> Entry:
    location = _location(finding.path, {"startLine": finding.line, "startColumn": finding.column}, root)
    result: Entry = {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": level(finding),
        "message": _message(sentence(finding)),
        "locations": [location | {"logicalLocations": [{"name": printable(finding.kernel), "kind": "function"}]}],
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
        "properties": {"confidence": finding.confidence.value},
    }
    return result | {"fixes": [fix]} if fix else result


def _notification(level: str, path: Path, line: int, text: str, root: Path) -> Entry:
    return {"level": level, "message": _message(text), "locations": [_location(path, {"startLine": line}, root)]}


def _message(text: str) -> Entry:
    """Even in SARIF's plain text, brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"[][\\]", r"\\\g<0>", printable(text)).replace("{", "{{").replace("}", "}}")}


def _location(path: Path, region: Entry, root: Path) -> Entry:
    return {"physicalLocation": {"artifactLocation": _artifact(path, root), "region": region}}


def _artifact(path: Path, root: Path) -> Entry:
    return {"uri": quote(os.fsencode(shown(path, root))), "uriBaseId": _ROOT}


def _fix(fix: Fix, before: Mapping[Path, bytes], root: Path) -> Entry:
    changes = "; ".join(dict.fromkeys(f"{o.patch.rule}: {o.candidate.summary}" for o in fix.outcomes))
    return {
        "description": _message(f"{changes}. This fix is unchecked: neither compiled nor run. kpatch apply checks it."),
        "artifactChanges": [
            {"artifactLocation": _artifact(path, root), "replacements": list(replacements(before[path], after))}
            for path, after in sorted(fix.files.items())
        ],
    }


def replacements(before: bytes, after: bytes) -> Iterator[Entry]:
    """Whole lines, placed both by line and by byte. A BOM counts among the bytes, and is no part of the first line."""
    bom = codecs.BOM_UTF8 if before.startswith(codecs.BOM_UTF8) else b""
    old, new = (data.removeprefix(bom).splitlines(keepends=True) for data in (before, after))
    starts = list(accumulate(map(len, old), initial=len(bom)))
    # JSON cannot hold text that is not Unicode.
    is_text = all(data.decode(errors="replace").encode() == data for data in (before, after))
    for kind, first, last, new_first, new_last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind == "equal":
            continue
        inserted = b"".join(new[new_first:new_last])
        region = {"byteOffset": starts[first], "byteLength": starts[last] - starts[first]}
        if is_text:
            lines = _position("start", old, first) | _position("end", old, last)
            yield {"deletedRegion": lines | region, "insertedContent": {"text": inserted.decode()}}
        else:
            yield {"deletedRegion": region, "insertedContent": {"binary": base64.b64encode(inserted).decode()}}


def _position(side: str, lines: list[bytes], count: int) -> dict[str, int]:
    """The place just after the first `count` lines."""
    if count and not lines[count - 1].endswith((b"\n", b"\r")):
        return {f"{side}Line": count, f"{side}Column": len(lines[count - 1].decode()) + 1}
    return {f"{side}Line": count + 1, f"{side}Column": 1}
