"""Text from a repository, set in Markdown so that it stays text.

Only a code span does that. Forges find mentions, issue numbers and links after backslashes have been removed.
"""

import re

from patcher.report.text import printable

_WORD = r"[A-Za-z]+(?:['-][a-z]+)*|[A-Z]+[0-9]+|×?[0-9]+(?:[.,^][0-9]+)*(?:%|-bit)?|×|µs"
_PROSE = re.compile(rf"\(?(?:{_WORD})\)?[.,;:]?")
_QUOTIENT = re.compile(r"(?<=[0-9] )/(?= [0-9])")
_QUOTED = re.compile(r"(?<!\S)`([^`]+)`[.,;:]?(?!\S)|(?:\S+ [×/] ){0,16}\w\S* = \S+|\S+")


def code(text: str) -> str:
    text = printable(text).strip() or "?"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def block(text: str, language: str) -> str:
    """The indent is not shown. It keeps a line from being read as a forge's command, or as the bot's marker."""
    fence = "`" * max(max(map(len, re.findall("`+", text)), default=0) + 1, 3)
    lines = [f"{fence}{language}", *(printable(line.expandtabs(4)) for line in text.splitlines()), fence]
    return "\n".join(f" {line}" for line in lines)


def cell(markdown: str) -> str:
    """In a table, a bar ends the cell even inside a code span."""
    return markdown.replace("|", "\\|")


def prose(text: str) -> str:
    """Plain words stay as they are, and each run of other words, or of `a × b = value`, becomes a code span."""
    pieces: list[str] = []
    run: list[str] = []

    def end_run() -> None:
        if run:
            words = " ".join(run)
            stop = len(words.rstrip(".,;:")) or len(words)
            pieces.append(code(words[:stop]) + words[stop:])
            run.clear()

    for match in _QUOTED.finditer(printable(text)):
        if match[1] and match[1].strip():
            end_run()
            pieces.append(code(match[1]) + match[0].rpartition("`")[2])
        elif _PROSE.fullmatch(match[0]) or (not run and _QUOTIENT.match(match.string, match.start())):
            end_run()
            pieces.append(match[0])
        else:
            run.append(match[0])
    end_run()
    return " ".join(pieces)
