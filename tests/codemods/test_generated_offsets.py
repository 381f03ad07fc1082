"""Generated index arithmetic gives the same offsets once patched where it did not wrap, and exact ones where it did.

The kernel runs as plain Python on a model of Triton's integers, which wraps as the GPU does.
"""

import itertools
import operator
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codemods.snippets import IMPORTS, findings, patched, row_kernel

SMALL, LARGE = [(2, 1), (37, 300)], (2**24 - 3, 2**17 - 5)
# On either side of where 31 bits run out.
BORDER = [(2**shift + 1, 2**16 - 1) for shift in (12, 14, 15, 16)]


def _lifted(function):
    def apply(a, b):
        if isinstance(b, Pointer):
            return NotImplemented
        return Integer(function(int(a), int(b)), max(getattr(side, "bits", 0) for side in (a, b)))

    return apply, lambda a, b: apply(b, a)


class Integer:
    def __init__(self, number, bits):
        self.bits, self.number = bits, (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def __index__(self):
        return self.number

    def to(self, bits):
        return Integer(self.number, bits)

    __add__, __radd__ = _lifted(operator.add)
    __mul__, __rmul__ = _lifted(operator.mul)
    __floordiv__, __rfloordiv__ = _lifted(operator.floordiv)
    __mod__, __rmod__ = _lifted(operator.mod)


class Pointer:
    def __init__(self, offset=0):
        self.offset = offset

    def __add__(self, other):
        return Pointer(self.offset + int(other))


def run(code, bits, flag, n_rows, n_cols):
    """The offsets that the last program stores to, and the widths that `start` has, with `bits`-bit inputs."""
    offsets, widths = [], set()

    def store(pointer, value):
        offsets.append(pointer.offset)
        widths.add(value.bits)

    tl = SimpleNamespace(
        constexpr=None,
        int32=32,
        int64=64,
        program_id=lambda axis: Integer(n_rows - 1, bits),
        arange=lambda start, end: Integer(end - 1, bits),
        load=lambda pointer: Integer(n_rows - 2, bits),
        cast=lambda value, bits: Integer(int(value), bits),
        store=store,
    )
    names = {"tl": tl, "triton": SimpleNamespace(jit=lambda function: function)}
    exec(code, names)
    sizes = (Integer(size, bits) for size in (n_cols, n_rows, n_cols))
    names["kernel"](Pointer(), Pointer(), *sizes, 64, flag)
    return offsets, widths


def filled(templates, *parts):
    return st.tuples(st.sampled_from(templates), *parts).map(lambda drawn: drawn[0].format(*drawn[1:]))


ROWS = filled(
    ["{}", "({} + 1)", "({} // 2)", "({} % n_rows)", "({} + lanes)"],
    st.sampled_from(["row", "slot", "n_rows", "tl.program_id(0)", "tl.load(ids_ptr)"]),
)
PRODUCTS = filled(["{0} * {1}", "{1} * {0}", "{0} * 2 * {1}"], ROWS, st.sampled_from(["stride", "n_cols", "4096"]))
OFFSETS = st.recursive(
    PRODUCTS,
    lambda inner: filled(["{0} + {1}", "lanes + {0}", "({0} + row) * 2", "({0} + {1}) // 8"], inner, inner),
    max_leaves=3,
)
BODIES = filled(
    [
        "start = {0}",
        "start = ({0}).to(tl.int64)",
        "first = {0}\nstart = first + {1}",
        "start = {0}\nstart += {1}",
        "if flag:\n    start = {0}\nelse:\n    start = {1}",
        "start = row + 1\nif flag:\n    start = {0}",
        "start = {0} if flag else slot",
        "start = slot\nfor _ in range(2):\n    tl.store(x_ptr + start, start)\n    start += {0}",
        "start = {0}\nfor _ in range(2):\n    tl.store(x_ptr + start, start)\n    start = {1}",
    ],
    OFFSETS,
    OFFSETS,
)


def sizes_mended(body, candidate):
    """The sizes at which the original wraps. The patch must be exact at those, and the same at the others."""
    inputs = "row, slot = tl.program_id(0), tl.load(ids_ptr)\nlanes = tl.arange(0, BLOCK)"
    before = row_kernel(f"{inputs}\n{body}\ntl.store(x_ptr + start, start)", extra="flag")
    after = patched(before, candidate)["kernel.py"].decode()
    original, widened = (compile(text.removeprefix(IMPORTS), "kernel.py", "exec") for text in (before, after))
    wrapped = set()
    for flag, size in itertools.product((True, False), (*SMALL, *BORDER, LARGE)):
        exact = run(original, 64, flag, *size)[0]
        assert run(widened, 32, flag, *size)[0] == exact
        wrapped |= {size} if run(original, 32, flag, *size)[0] != exact else set()
    # The compiler refuses a variable whose type differs between arms or trips.
    assert len(run(widened, 32, True, *LARGE)[1] | run(widened, 32, False, *LARGE)[1]) == 1
    assert findings(after) == []
    return wrapped


def test_patched_offsets_are_exact():
    mended = []

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(BODIES, st.sampled_from([0, -1]))
    def check(body, candidate):
        mended.append(sizes_mended(body, candidate))

    check()
    assert sum(LARGE in sizes for sizes in mended) > 0.8 * len(mended)
    assert all(sizes.isdisjoint(SMALL) for sizes in mended)
