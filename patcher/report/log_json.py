"""The JSON of `diagnose --log`. Keys are only ever added."""

import json
from dataclasses import asdict

from patcher.diagnose.log_advice import next_step, overall_step, remarks
from patcher.diagnose.log_groups import Group, Log, Tally, comparison
from patcher.report import schema


def document(tally: Tally) -> str:
    content = {
        "schema": schema.SCHEMA,
        "faults": tally.faults,
        "logs": [_log(log) for log in tally.logs],
        "groups": [_group(group) for group in tally.groups.values()],
        "ungrouped": tally.ungrouped,
        "shared": tally.shared,
        "differs": {name: aspect.counts for name, aspect in tally.differing.items()},
        "unknown": {name: aspect.unknown for name, aspect in tally.aspects.items() if aspect.unknown},
        "comparison": comparison(tally),
        "next_step": overall_step(tally),
    }
    return json.dumps(content, indent=2) + "\n"


def _log(log: Log) -> schema.Entry:
    return {"path": log.name, "lines": log.lines, "faults": log.faults, "gpus": log.gpus, "error": log.error}


def _group(group: Group) -> schema.Entry:
    fault = asdict(group.first)
    # Many readers of JSON keep only 53 bits of a number.
    fault |= {key: hex(fault[key]) for key in ("address", "allocation") if fault[key] is not None}
    return fault | {
        "count": group.count,
        "logs": group.logs,
        "remarks": remarks(group.first),
        "leads": json.loads(schema.document(group.leads, ()))["findings"],
        "next_step": next_step(group),
    }
