"""Taking the patched statements, and no others, from clang-format's output.

Even when it is given lines, clang-format goes on to align and indent their neighbours.
"""

import difflib
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from codemods.cuda.files import LITERAL, File
from codemods.source import Source
from patcher.formatting.lines import Rewrap, plain, rewrapped

_SPLICE = re.compile(r"\\\n")
_TOKEN = re.compile(
    rf"(?:u8|[uUL])?(?:{LITERAL})\w*|(?P<comment>//.*|/\*(?s:.*?)\*/)"
    # An opening parenthesis right after a macro's name starts its parameters.
    r"|#[ \t]*define[ \t]+\w+\(?|\.?\d(?:[eEpP][+-]|[\w.'])*|\w+"
    r"|<<<|>>>|<=>|\.\.\.|->\*?|\.\*|::|##|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^!=<>])=?|\S|\n"
)


def merged(source: Source, touched: Set[int], output: str, frozen: Set[int] = frozenset()) -> Source | None:
    """The file with its patched statements as in `output`, or None if that would be another program."""
    ours = plain(source)
    if output == ours.text:
        return source
    result = rewrapped(source, _rewraps(ours, plain(replace(ours, text=output)), touched), frozen)
    return result if result == source or tokens(plain(result).text) == tokens(ours.text) else None


def tokens(text: str) -> list[str]:
    """With the line end that closes a directive, and without comments."""
    found: list[str] = []
    directive, first = False, True
    for match in _TOKEN.finditer(_SPLICE.sub("", text)):
        if (token := match[0]) == "\n":
            found += [token] * directive
            directive, first = False, True
        elif not match["comment"]:
            found += ["\n"] * (first and token[0] == "#")
            found.append("".join(token.split()) if token[0] == "#" else token)
            directive, first = directive or (first and token[0] == "#"), False
    return found


def _rewraps(ours: Source, theirs: Source, touched: Set[int]) -> Iterator[Rewrap]:
    old, new = list(_statements(ours)), list(_statements(theirs))
    before, after = [_letters(ours, span) for span in old], [_letters(theirs, span) for span in new]
    for tag, i, j, k, m in difflib.SequenceMatcher(None, before, after).get_opcodes():
        runs: list[tuple[Sequence[range], Sequence[range]]] = []
        if tag == "equal":
            runs = [([a], [b]) for a, b in zip(old[i:j], new[k:m], strict=True)]
        elif i < j and "".join(before[i:j]) == "".join(after[k:m]):
            runs = [(old[i:j], new[k:m])]
        for spans, laid_out in runs:
            if not any(map(touched.isdisjoint, spans)):
                yield Rewrap(range(spans[0].start, spans[-1].stop), [theirs.lines[n] for s in laid_out for n in s])


def _letters(source: Source, span: range) -> str:
    return "".join(_SPLICE.sub("", "".join(source.lines[span.start : span.stop])).split())


def _statements(source: Source) -> Iterator[range]:
    """Runs of whole lines. A line with no code, between statements, is a run of its own."""
    start = 0
    lines = File(source).bare.split("\n")[:-1]
    for number, line in enumerate(lines):
        code = line.strip(" \t\\")
        if code.endswith((";", "{", "}")) or code.startswith("#") or (not code and number == start):
            yield range(start, number + 1)
            start = number + 1
    if start < len(lines):
        yield range(start, len(lines))
