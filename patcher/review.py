"""Asking a person about each patch."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

from codemods.project import Project
from patcher.errors import KpatchError
from patcher.formatting import final_files
from patcher.outcomes import Answer, Outcome
from patcher.report import text
from patcher.report.diff import show_diff, unified_diff

_ANSWERS = {spelling: answer for answer in Answer for spelling in (answer.value, answer.value[0])}
_HELP = "yes: take it. no: leave it. all: take it and every later one that passes. quit: keep what you took, and stop."


def need_terminal() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise KpatchError("--interactive needs a terminal on standard input and error; --dry-run prints the patches")


@dataclass(frozen=True)
class Review:
    project: Project
    console: Console

    def ask(self, outcome: Outcome, accepted: Sequence[Outcome], number: int, total: int) -> Answer:
        """The diff is what this patch adds to those accepted so far. The end of input is `quit`."""
        paths = outcome.candidate.paths
        earlier = [_within(other, paths) for other in accepted]
        before = {path: self.project.files[path] for path in paths} | final_files(self.project, earlier)
        after = final_files(self.project, [*earlier, outcome])
        self.console.line()
        text.say(self.console, (f"Patch {number} of {total}", "bold"))
        text.show_findings(self.console, self.project, outcome.patch.findings)
        show_diff(self.console, unified_diff(before, after))
        text.show_outcome(self.console, outcome)
        while True:
            self.console.print(Text("Take this patch? [y]es, [n]o, [a]ll, [q]uit: ", "bold"), end="", soft_wrap=True)
            if not (line := sys.stdin.buffer.readline()):
                self.console.line()
                return Answer.QUIT
            if answer := _ANSWERS.get(line.decode(errors="replace").strip().lower()):
                return answer
            text.say(self.console, _HELP)


def _within(outcome: Outcome, paths: Collection[Path]) -> Outcome:
    edits = tuple(edit for edit in outcome.candidate.edits if edit.path in paths)
    return replace(outcome, candidate=replace(outcome.candidate, edits=edits))
