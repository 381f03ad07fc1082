"""Names that only seed a made-up launch. A wrong guess costs a check, and never a finding or an edit."""

import re

from codemods.priors.names import words

_OFFSET_TABLE = re.compile(r"(?:^|_)(?:cu|indptr|start_loc|lens_loc|offsets|starts?)(?:_|$)")
_LENGTHS = re.compile(r"(?:^|_)(?:seq_?|ctx)?len(?:s|gths?)?(?:_|$)|^num_")
_FRACTIONS = re.compile(r"scal(?:e|ing)$|eps")
_QUERY_HEADS = re.compile(r"^h_?q$|(?:^|_)(?:q|qo|query)_?heads?")
_POSITIONS = re.compile(r"(?:^|_)(?:offset|off|start|begin|first|low|past|rank|pad|padding)(?:_|$)")
_FACTORS = re.compile(r"ratio|dilation|kernel_size|^k[hw]$")


def holds_offsets(tensor: str) -> bool:
    return bool(_OFFSET_TABLE.search(words(tensor)))


def holds_lengths(tensor: str) -> bool:
    return bool(_LENGTHS.search(words(tensor)))


def is_fraction(name: str) -> bool:
    return bool(_FRACTIONS.search(words(name)))


def is_tiny(name: str) -> bool:
    return "eps" in words(name)


def counts_bytes(name: str) -> bool:
    return "bytes" in words(name)


def counts_query_heads(name: str) -> bool:
    return bool(_QUERY_HEADS.search(words(name)))


def may_be_zero(name: str) -> bool:
    return bool(_POSITIONS.search(words(name)))


def may_be_one(name: str) -> bool:
    return bool(_FACTORS.search(words(name)))
