"""Macro expansion that remembers where each token was spelled, so that an edit can be made there."""

import bisect
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from codemods.cuda.files import LITERAL, File, Macro

_TOKEN = re.compile(rf"{LITERAL}|\d[\w.']*|\w+|##|[^\s\\]")
_NAME = re.compile(rf"{LITERAL}|(?P<name>\b[A-Za-z_]\w*)")
# These read better as the calls that they look like.
_CALL_LIKE = re.compile(r"ASSERT|CHECK|UNUSED|ABORT|ERROR|_LOG|^LOG|^assert$|^hipLaunchKernelGGL$")
_KEYWORDS = re.compile(
    r"__(?:global|device|host|shared|forceinline|restrict|launch_bounds|align|attribute)__|__(?:sync|shfl|threadfence|ballot|ldg)\w*|(?:cuda|cublas|hip)[A-Z]\w*|min|max|int|inline"
)
_DEVICE_CODE = re.compile(r"<<<|__global__|\bblockIdx\b")
_MAX_TOKENS = 60_000
_MAX_NESTED_FAILURES = 4
_CASE = "kpatch_case_"


class _TooLong(Exception):
    pass


@dataclass(frozen=True)
class Span:
    path: Path
    start: int
    end: int

    def holds(self, other: "Span") -> bool:
        return self.path == other.path and self.start <= other.start and other.end <= self.end


@dataclass(frozen=True, slots=True)
class _Mark:
    """An offset in one stretch of spelled text: a file, one use of a macro's body, or one argument."""

    stretch: Hashable
    file: File
    offset: int
    depth: int
    """How many macro bodies deep the stretch is."""


@dataclass(frozen=True, slots=True)
class _Token:
    text: str
    starts: tuple[_Mark, ...]
    ends: tuple[_Mark, ...]
    glued: bool = False
    """Whether it follows the token before it with no space."""
    bounds: tuple[str, ...] = ()
    """The repeated blocks that it starts or ends."""


class Expansion:
    """`lookup` gives the macro that a name means at an offset of the file."""

    def __init__(self, file: File, lookup: Callable[[str, int], Macro | None]) -> None:
        self.file, self._lookup = file, lookup
        self._uses = itertools.count()
        self._offsets: list[int] = []
        self._pieces: list[tuple[_Token | None, int]] = []
        """Each a token with the offset of the macro that it came from, or plain text with its own offset."""
        self.abandoned: list[int] = []
        self.blocks: dict[str, range] = {}
        """A dispatch macro repeats its block for each case. The text has it once, and a name in the other cases."""
        self.text = "".join(self._run())
        self.span = cache(self._span)

    def _run(self) -> Iterator[str]:
        code, done, length, resume = self.file.code, 0, 0, 0
        failed: list[int] = []
        for match in _NAME.finditer(code):
            if match.start() < max(done, resume) or not self._macro(match[0], match.start()):
                continue
            self._site, self._budget = match.start(), _MAX_TOKENS
            call = self._invocation(match)
            try:
                tokens = self._expand(call, frozenset())
            except (_TooLong, RecursionError):
                # It stays a call, and the macros in its arguments get their turn. `failed` holds where each ends.
                failed = [*(end for end in failed if end > match.start()), call[-1].ends[0].offset]
                if len(failed) > _MAX_NESTED_FAILURES:
                    self.abandoned.append(match.start())
                    resume = failed[0]
                elif self._holds_device_code(match):
                    self.abandoned.append(match.start())
                continue
            if tokens == call:
                continue
            tokens = list(_with_cases_ended(tokens))
            plain = (code[done : match.start()] + " ", None, done)
            for text, token, offset in (plain, *((t.text, t, match.start()) for t in tokens), (" ", None, -1)):
                gap = " " * (token is not None and not token.glued)
                self._offsets.append(length + len(gap))
                self._pieces.append((token, offset if offset >= 0 else match.start()))
                for block in token.bounds if token else ():
                    start = self.blocks[block].start if block in self.blocks else self._offsets[-1]
                    self.blocks[block] = range(start, self._offsets[-1] + len(text))
                length += len(gap + text)
                yield gap + text
            done = call[-1].ends[0].offset
        self._offsets.append(length)
        self._pieces.append((None, done))
        yield code[done:]

    def _macro(self, name: str, offset: int) -> Macro | None:
        macro = self._lookup(name, offset)
        return None if macro is None or _KEYWORDS.fullmatch(name) else macro

    def _holds_device_code(self, name: re.Match[str]) -> bool:
        macro = self._macro(name[0], name.start())
        return bool(macro and _DEVICE_CODE.search(macro.file.bare, macro.start, macro.end))

    def _invocation(self, name: re.Match[str]) -> list[_Token]:
        """The name, with its arguments if it has any."""
        tokens, depth = list[_Token](), 0
        for token in _tokens(self.file, self.file.code, name.start(), len(self.file.code), None, 0):
            depth += (token.text == "(") - (token.text == ")")
            if len(tokens) == 1 and token.text != "(":
                break
            tokens.append(token)
            if len(tokens) > 1 and not depth:
                break
        return tokens

    def _expand(self, tokens: Sequence[_Token], active: frozenset[str]) -> list[_Token]:
        done, index = list[_Token](), 0
        while index < len(tokens):
            name = tokens[index]
            macro = self._macro(name.text, self._site) if name.text.isidentifier() and name.text not in active else None
            arguments, last = _arguments(tokens, index, macro.parameters) if macro else (None, index)
            if macro is None or arguments is None or _is_call_like(macro, tokens[index : last + 2]):
                done.append(name)
                index += 1
                continue
            body = self._expand(self._substitute(macro, arguments, name, active), active | {macro.name})
            done += _bounded(body, name, tokens[last])
            index = last + 1
        return done

    def _substitute(
        self, macro: Macro, arguments: list[list[_Token]], name: _Token, active: frozenset[str]
    ) -> list[_Token]:
        use, depth = next(self._uses), max((mark.depth for mark in name.starts), default=0) + 1
        body = list(_tokens(macro.file, macro.file.bare, macro.start, macro.end, use, depth))
        names = [parameter.removesuffix("...") or "__VA_ARGS__" for parameter in macro.parameters or ()]
        given = {n: _restretched(arguments[i] if i < len(arguments) else [], (use, n)) for i, n in enumerate(names)}
        repeated = [n for n in given if sum(t.text == n for t in body) > 1 and any(t.text == ";" for t in given[n])]
        done, blocks = list[_Token](), dict[str, str]()
        for before, token, after in zip([None, *body], body, [*body[1:], None], strict=False):
            previous, pasted = before and before.text, any(t and t.text == "##" for t in (before, after))
            if token.text in ("#", "##"):
                continue
            if token.text not in given:
                new = [token]
            elif previous == "#":
                new = [_Token('""', (), ())]
            elif token.text in blocks:
                new = [_Token(blocks[token.text], (), ())]
            else:
                argument = given[token.text]
                new = _bounded(argument if pasted else self._expand(argument, active), token, token)
                if token.text in repeated:
                    block = blocks[token.text] = f"{_CASE}{next(self._uses)}"
                    for end in {0, len(new) - 1} if new else ():
                        new[end] = replace(new[end], bounds=(*new[end].bounds, block))
            if previous == "##" and done and done[-1].text == ",":
                done = done if new else done[:-1]
            elif previous == "##" and done and new:
                new = [_Token(done.pop().text + new[0].text, (), ()), *new[1:]]
            done += new
        self._budget -= len(done)
        if self._budget < 0:
            raise _TooLong
        return done

    def _at(self, offset: int) -> tuple[_Token | None, int]:
        index = bisect.bisect_right(self._offsets, offset) - 1
        token, origin = self._pieces[index]
        return token, origin if token else origin + offset - self._offsets[index]

    def site(self, offset: int) -> int:
        """Where text stands in the file itself. For a macro's body, that is where the macro is used."""
        token, origin = self._at(offset)
        return next((mark.offset for mark in token.starts if not mark.depth), origin) if token else origin

    def _span(self, start: int, end: int) -> Span | None:
        """Where expanded text was spelled, nearest to the file. None if it was put together from several places."""
        (first, begins), (last, ends) = self._at(start), self._at(end - 1)
        starts = first.starts if first else (_Mark(None, self.file, begins, 0),)
        stops = last.ends if last else (_Mark(None, self.file, ends + 1, 0),)
        pairs = [(a, b) for a in starts for b in stops if a.stretch == b.stretch and a.offset < b.offset]
        if not pairs:
            return None
        a, b = min(pairs, key=lambda pair: pair[0].depth)
        return Span(a.file.path, a.offset, b.offset)

    def is_expanded(self, offset: int) -> bool:
        return self._at(offset)[0] is not None

    def is_from_macro(self, offset: int) -> bool:
        token, _ = self._at(offset)
        return token is not None and all(mark.depth for mark in token.starts)


def _with_cases_ended(tokens: Sequence[_Token]) -> Iterator[_Token]:
    """A block needs no semicolon after it, and the name that stands for it does."""
    for token, after in zip(tokens, [*tokens[1:], None], strict=False):
        yield token
        if token.text.startswith(_CASE) and not (after and after.text in "(;),"):
            yield _Token(";", (), ())


def _tokens(file: File, text: str, start: int, end: int, stretch: Hashable, depth: int) -> Iterator[_Token]:
    last = -1
    for match in _TOKEN.finditer(text, start, end):
        starts, ends = ((_Mark(stretch, file, offset, depth),) for offset in match.span())
        yield _Token(match[0], starts, ends, match.start() == last)
        last = match.end()


def _bounded(tokens: list[_Token], first: _Token, last: _Token) -> list[_Token]:
    """`tokens` stand for the text from `first` to `last`, so they start and end there too."""
    tokens = list(tokens)
    if tokens:
        tokens[0] = replace(tokens[0], starts=tokens[0].starts + first.starts, glued=False)
        tokens[-1] = replace(tokens[-1], ends=tokens[-1].ends + last.ends)
    return tokens


def _restretched(tokens: Sequence[_Token], argument: Hashable) -> list[_Token]:
    def moved(marks: tuple[_Mark, ...]) -> tuple[_Mark, ...]:
        return tuple(_Mark((mark.stretch, argument), mark.file, mark.offset, mark.depth) for mark in marks)

    return [_Token(token.text, moved(token.starts), moved(token.ends), token.glued, token.bounds) for token in tokens]


def _arguments(
    tokens: Sequence[_Token], index: int, parameters: tuple[str, ...] | None
) -> tuple[list[list[_Token]] | None, int]:
    """The arguments of the macro at `index`, and the index of its last token. None if it is not called."""
    if parameters is None:
        return [], index
    arguments, depth = [list[_Token]()], 0
    for position in range(index + 1, len(tokens)):
        text = tokens[position].text
        depth += (text == "(") - (text == ")")
        if not depth:
            return (arguments, position) if position > index + 1 else (None, index)
        if text == "," and depth == 1 and len(arguments) < len(parameters):
            arguments.append([])
        elif position > index + 1:
            arguments[-1].append(tokens[position])
    return None, index


def _is_call_like(macro: Macro, call: Sequence[_Token]) -> bool:
    body = macro.file.bare[macro.start : macro.end]
    hides_code = "<<<" in body or any(token.text == "{" for token in call) or body.rstrip().endswith(";")
    # torch's dispatch macros list their cases with no commas between them.
    return macro.parameters is not None and (
        "DISPATCH_SWITCH" in body or (bool(_CALL_LIKE.search(macro.name)) and not hides_code)
    )
