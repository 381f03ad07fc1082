"""What a value from outside counts: by its names, by how it was obtained, and by its use in a launch."""

import re

from codemods.cuda.values import Op, Symbol, Value
from codemods.priors import names
from codemods.priors.model import Role

# An array of extents, `ne`, lists the innermost first. So do the variables that are named after its elements.
_EXTENT = re.compile(r"(?:^|_)(?:ne|kx)\d?(\d)(?:_|$)")
_BYTE_STRIDE = re.compile(r"(?:^|_)(?:nb|s)\d?(\d)(?:_|$)")
_EXTENTS = (Role.HIDDEN, Role.ROWS, Role.BATCH, Role.BATCH)
# H is a count of heads or an image's height.
_EXTENT_LETTERS = {"B": Role.BATCH, "H": Role.OTHER}
_PER_SOMETHING = re.compile(r"(?:numel|elem\w*|elts|vals|values|vecs|bytes)_per_(?:group|block|row|token|page|channel)")
_TOTAL = re.compile(r"numel|nelements|nbytes|total_(?:elem|count|size|threads)\w*")
_INDEX = re.compile(r"(?:^|_)(?:idx|index|indices|ids?|number|rows?|mapping|perm\w*|map|pos\w*|table)(?:_|$)")
_SIZES = ("size", "sizes", "shape")
DATA = (Role.ROWS, Role.ELEMENTS)


def name_role(name: str) -> Role | None:
    """The role that a descriptive name gives a size."""
    word = names.words(name)
    if extent := _EXTENT.search(word):
        return _EXTENTS[min(int(extent[1]), 3)]
    if re.search(r"(?:elem(?:ent)?|type|item)_?size|^rank$", word):
        return Role.SMALL
    if re.search(r"bl(?:o?c)?k_size", word):
        return Role.TILE
    if sized := re.fullmatch(r"(?:size|prob|gemm)_([mnk])", word):
        return Role.ROWS if sized[1] == "m" else Role.HIDDEN
    if _TOTAL.search(word) and not _PER_SOMETHING.search(word):
        return Role.ELEMENTS
    if _PER_SOMETHING.search(word) or re.search(r"(?:^|_)(?:token|inner|model)_?dim", word):
        return Role.HIDDEN
    if re.search(r"(?:^|_)n(?:channels|samples)|^channels?_ratio", word):
        return Role.BATCH
    if re.search(r"threads|warp_size|cluster|(?:^|_)(?:nodes|devices|nsm|gpus)(?:_|$)", word):
        return Role.TILE if "threads" in word else Role.SPLITS if word == "nsm" else Role.SMALL
    return names.size_role(name)


def is_stride(name: str) -> bool:
    return names.is_stride(name) or bool(re.fullmatch(r"nb\d\d?", name))


def stride_axis(symbol: Symbol) -> int | None:
    """For a stride, how far out its axis lies: 0 is the innermost. None for anything else."""
    kind, axis = symbol.query or ("", None)
    if kind == "nb":
        return 1 if axis is None else axis
    if kind in ("stride", "strides"):
        return 5 if axis is None else -axis - 1 if axis < 0 else 9 - axis
    for word in map(names.words, symbol.names):
        if numbered := _BYTE_STRIDE.search(word):
            return int(numbered[1]) if "nb" in word or len(word) > 2 else None
        if names.is_stride(word):
            inner = re.search(r"head|_d_|dim|col|_h$", word)
            return 1 if inner else 9 if re.search(r"batch|block|page|sample|layer", word) else 5
    return None


def described(value: Value) -> Role | None:
    """The role of a SYMBOL or CALL that a name states."""
    symbol: Symbol = value.data
    kind, axis = symbol.query or ("", None)
    if kind == "sizeof" or kind in ("element_size", "itemsize", "dim", "ndim"):
        return Role.SMALL
    # An extent that is also some stride is still as small as its own name says.
    is_extent = kind in _SIZES and any(name_role(name) for name in symbol.names if not is_stride(name))
    if not symbol.constant and not is_extent and (outward := stride_axis(symbol)) is not None:
        if outward and any(map(names.is_page_table, symbol.names)):
            return Role.PAGES
        inner = any(re.search(r"head|dstate|width", name) for name in symbol.names)
        return Role.SMALL if outward == 0 else Role.HEAD_SIZE if inner else Role.HIDDEN
    if kind == "numel" and any(map(names.is_index_tensor, re.findall(r"\W(\w+)\.numel", symbol.key))):
        return Role.ROWS
    own = symbol.names[1:] + symbol.names[:1] if symbol.query else symbol.names
    role = next(filter(None, map(name_role, own)), None)
    if role is Role.TILE and not symbol.constant and any("chunk" in name.lower() for name in symbol.names):
        return Role.OTHER
    if role is None and kind == "ne":
        lettered = (role for name, role in _EXTENT_LETTERS.items() if name in symbol.names)
        return next(lettered, _EXTENTS[min(axis or 0, 3)])
    if symbol.constant and any("col" in name.lower() for name in symbol.names):
        return Role.TILE
    return Role.TILE if symbol.constant and role in (*DATA, Role.BATCH, Role.OTHER, None) else role


def may_hold_tokens(symbol: Symbol) -> bool:
    """The third extent is a batch in most tensors, but the tokens in one of [head size, heads, tokens]."""
    is_third = symbol.query == ("ne", 2) or any(re.fullmatch(r"ne\d?2", name) for name in symbol.names)
    return is_third and not any(name_role(name) in (Role.HEADS, Role.EXPERTS) for name in symbol.names)


def guessed(value: Value) -> Role:
    """The role of a value that no name describes."""
    symbol: Symbol = value.data
    if value.op is Op.LOAD:
        indexes = any(_INDEX.search(names.words(name)) for name in symbol.names)
        # The variable that it is loaded into says most, and a helper's parameter least.
        by_name = next(filter(None, map(names.loaded_role, symbol.names[1::-1] + symbol.names[2:])), None)
        sized = next((role for role in map(name_role, symbol.names[::-1]) if role not in (None, Role.TILE)), None)
        return by_name or sized or (Role.ROWS if indexes else Role.OTHER)
    kind, axis = symbol.query or ("", None)
    if kind in _SIZES and axis in (0, -1):
        return Role.ROWS if axis == 0 else Role.HIDDEN
    return next(filter(None, (names.letter_role(name, False) for name in symbol.names)), Role.OTHER)


def block_role(variable: str, axis: int) -> Role:
    """What `blockIdx` runs over when no launch is known, by the name of the variable that takes it."""
    word = names.words(variable)
    if re.search(r"token|row|^m_|_m$|seq", word):
        return Role.ROWS
    lettered = {"bidb": Role.BATCH, "bidh": Role.HEADS}.get(word)
    named = lettered or names.index_role(variable)
    return named if named and (named is not Role.SPLITS or "split" in word) else Role.OTHER if axis else Role.ROWS
