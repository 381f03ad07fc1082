"""Keeping the bytes of a file whose encoding can spell a character in several ways, as cp932 can."""

import codecs
import difflib
from collections import defaultdict, deque
from itertools import accumulate, pairwise


def spelled_as_saved(text: str, saved: bytes, encoding: str) -> bytes:
    """`text`, an edited version of `saved`, with the bytes that `saved` has for every character that is still there."""
    original = saved.decode(encoding)
    if original.encode(encoding, "surrogateescape") == saved:
        return text.encode(encoding, "surrogateescape")
    spellings, origins = _spellings(saved, encoding), _origins(original, text)
    data = b"".join(spellings[origins[i]] if i in origins else c.encode(encoding) for i, c in enumerate(text))
    if data.decode(encoding, "replace") != text:
        raise ValueError(f"an edit splits a shift sequence of {encoding}; save the file as UTF-8")
    return data


def _origins(old: str, new: str) -> dict[int, int]:
    """For each character of `new` that was in `old`, its offset there."""
    origins = _in_kept_lines(old, new)
    # Patches and formatters move the characters of the lines that they change, but keep their order.
    loose: defaultdict[str, deque[int]] = defaultdict(deque)
    for offset in sorted(set(range(len(old))) - set(origins.values())):
        loose[old[offset]].append(offset)
    for offset, character in enumerate(new):
        if offset not in origins and loose[character]:
            origins[offset] = loose[character].popleft()
    # A diff can mix up lines that read alike, which the order of the characters beyond ASCII settles.
    before, after = ([i for i, character in enumerate(text) if not character.isascii()] for text in (old, new))
    if [old[i] for i in before] == [new[i] for i in after]:
        origins.update(zip(after, before, strict=True))
    return origins


def _in_kept_lines(old: str, new: str) -> dict[int, int]:
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    old_starts, new_starts = (list(accumulate(map(len, lines), initial=0)) for lines in (before, after))
    return {
        new_starts[b] + step: old_starts[a] + step
        for a, b, size in difflib.SequenceMatcher(None, before, after).get_matching_blocks()
        for step in range(old_starts[a + size] - old_starts[a])
    }


def _spellings(saved: bytes, encoding: str) -> list[bytes]:
    """The bytes of each character. A shift back to ASCII belongs to the character before it."""
    decoder = codecs.getincrementaldecoder(encoding)()
    starts: list[int] = []
    done = 0
    for index, byte in enumerate(saved):
        if characters := decoder.decode(bytes([byte]), final=index == len(saved) - 1):
            starts += (index if c.isascii() and ord(c) == byte else done for c in characters)
            done = index + 1
    return [saved[start:end] for start, end in pairwise([0, *starts[1:], len(saved)])]
