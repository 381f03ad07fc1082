"""The JSON of `check --format json` and `--report`. Keys are only ever added."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from codemods.findings import Finding, Limit, Skipped
from codemods.ignores import Ignore
from patcher.outcomes import Outcome
from patcher.report.paths import shown
from patcher.verify.verdicts import Evidence

SCHEMA = 1
Entry = dict[str, object]


def document(
    findings: Iterable[Finding],
    skipped: Iterable[Skipped],
    patches: Sequence[Entry] | None = None,
    unused: Iterable[Ignore] = (),
) -> str:
    content: Entry = {
        "schema": SCHEMA,
        "findings": [_finding(finding) for finding in findings],
        "skipped": [skipped_entry(item) for item in skipped],
        "unused_ignores": [{"path": shown(item.path), "line": item.line, "rule": item.rule} for item in unused],
    }
    return json.dumps(content if patches is None else content | {"patches": patches}, indent=2) + "\n"


def _finding(finding: Finding) -> Entry:
    return {
        "rule": finding.rule,
        "path": shown(finding.path),
        "line": finding.line,
        "column": finding.column,
        "kernel": finding.kernel,
        "confidence": finding.confidence.value,
        "fixable": finding.fixable,
        "message": finding.message,
        "no_fix": finding.no_fix,
        "subject": finding.subject or None,
        "limits": [_limit(limit) for limit in finding.limits],
    }


def _limit(limit: Limit) -> Entry:
    threshold = limit.threshold
    return {
        "axis": limit.axis,
        "tensor": limit.tensor,
        "limit": threshold.limit,
        "scale": threshold.scale,
        "factors": [factor._asdict() for factor in threshold.factors],
        "bytes": None if limit.axis else threshold.bytes,
    }


def skipped_entry(item: Skipped) -> Entry:
    return {"path": shown(item.path), "line": item.line, "reason": item.reason, "unread": item.unread}


def patch_entry(outcome: Outcome, written: bool) -> Entry:
    kernels = [kernel.name for kernel in outcome.patch.kernels]
    return change_entry(kernels, outcome.candidate.paths, outcome.evidence, outcome.held_back) | {
        "rule": outcome.patch.rule,
        "change": outcome.candidate.summary,
        "applied": written and not outcome.held_back,
    }


def change_entry(kernels: Sequence[str], paths: Iterable[Path], evidence: Evidence, reason: str | None) -> Entry:
    """A change to kernels, by a rule or by a person, with what its check showed."""
    return {
        "rule": None,
        "kernels": kernels,
        "paths": [shown(path) for path in paths],
        "change": None,
        "applied": False,
        **_evidence(evidence),
        "reason": reason or evidence.reason,
        "models": [_evidence(model) for model in evidence.models],
    }


def _evidence(evidence: Evidence) -> Entry:
    return {
        "verdict": str(evidence.verdict),
        "reason": evidence.reason,
        "time_ratio": evidence.time_ratio,
        "wide_time_ratio": evidence.wide_time_ratio,
        "too_slow": evidence.too_slow,
        "witness": evidence.witness,
        "device": evidence.device,
        "notes": evidence.notes,
    }
