"""`kpatch diagnose --log`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from patcher.diagnose.linking import findings_for
from patcher.diagnose.log_groups import Tally
from patcher.errors import KpatchError
from patcher.report import log_json, log_text
from patcher.survey import survey


def diagnose_logs(files: Sequence[Path], repository: Path, as_json: bool) -> int:
    """Print what the logs show. The exit status is 0 for no fault, and 1 for a fault.

    A log that cannot be read to its end is an error, which is raised once the rest is printed.
    """
    tally = Tally()
    for path in {path.resolve(): path for path in files}.values():
        tally.read(path)
    if any(log.lines or not log.error for log in tally.logs):
        _report(tally, repository, as_json)
    if tally.errors:
        raise KpatchError("; ".join(tally.errors))
    return 1 if tally.faults else 0


def _report(tally: Tally, repository: Path, as_json: bool) -> None:
    if named := [group for group in tally.groups.values() if group.first.kernel or group.first.last_launched]:
        # The kernel did fault, so a finding that needs an unusual layout is worth a look too.
        found = survey([repository], None, possible=True, fixes=False)
        for group in named:
            fault = group.first
            group.leads = findings_for(replace(fault, kernel=fault.kernel or fault.last_launched), found)
    if as_json:
        sys.stdout.write(log_json.document(tally))
    else:
        log_text.show(Console(), tally)
