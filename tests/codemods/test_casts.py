"""Which casts a patch adds, and why there is sometimes none."""

import pytest

from tests.codemods.snippets import IMPORTS, changed_lines, findings, module, patched, patches, row_kernel

EXTRA = "base, scale, FLAG: tl.constexpr"
FITS = "tl.assume(stride < 2**20 and n_rows < 2**30 and n_cols < 2**20)\n"
CASTS = {
    "once at the definition": (
        "row = tl.program_id(0)\ntl.store(x_ptr + row * stride, tl.load(ids_ptr + row * n_cols))",
        ["row = tl.program_id(0).to(tl.int64)"],
    ),
    "once, though it also bounds a loop": (
        """
        first = tl.program_id(0)
        x_ptr += first * stride
        ids_ptr += first * n_cols
        for _ in range(first, min(first + 4, n_rows)):
            tl.store(x_ptr, tl.load(ids_ptr))
        """,
        ["first = tl.program_id(0).to(tl.int64)"],
    ),
    "after the division": (
        "row = tl.program_id(0)\ntl.store(x_ptr + row // 3 * stride + row % 3, 0)",
        ["tl.store(x_ptr + (row // 3).to(tl.int64) * stride + row % 3, 0)"],
    ),
    "a late cast moves inwards": (
        "for row in range(n_rows):\n    start = (row * stride).to(tl.int64)\n    tl.store(x_ptr + start, 0)",
        ["start = tl.cast(row, tl.int64) * stride"],
    ),
    "inside the products of both arms": (
        """
        if tl.load(ids_ptr) > 0:
            start = n_rows * stride
        else:
            start = tl.program_id(0) * n_cols
        tl.store(x_ptr + start, 0)
        """,
        ["start = tl.cast(n_rows, tl.int64) * stride", "start = tl.program_id(0).to(tl.int64) * n_cols"],
    ),
    "a running sum and its step": (
        "offset = 0\nfor i in range(4):\n    offset += n_rows * stride\n    tl.store(x_ptr + offset, 0)",
        ["offset = tl.cast(0, tl.int64)", "offset += tl.cast(n_rows, tl.int64) * stride"],
    ),
    "inside a first value that is a product": (
        "start = tl.program_id(0) * 2\nfor _ in range(n_rows):\n    tl.store(x_ptr + start, 0)\n    start += stride",
        ["start = tl.program_id(0).to(tl.int64) * 2"],
    ),
    "a name that an earlier loop used is not carried": (
        """
        for i in range(4):
            start = i + 1
            tl.store(ids_ptr + start, 0)
        for row in range(n_rows):
            start = row * stride
            tl.store(x_ptr + start, 0)
        """,
        ["start = tl.cast(row, tl.int64) * stride"],
    ),
    "never what may be a float": (
        "rows = tl.program_id(0) + tl.arange(0, BLOCK)\ntl.store(x_ptr + (scale * rows * stride).to(tl.int64), 0)",
        ["rows = tl.program_id(0).to(tl.int64) + tl.arange(0, BLOCK)"],
    ),
    "a float that is computed from the offset is not cut back": (
        "start = tl.program_id(0) * stride\ntl.store(x_ptr + start, noise(start + 0.5))",
        ["start = tl.program_id(0).to(tl.int64) * stride"],
    ),
    "a random counter's own base keeps its width": (
        FITS + "start = tl.program_id(0) * stride\ntl.store(x_ptr + start, tl.rand(0, base + start))",
        [
            "start = tl.program_id(0).to(tl.int64) * stride",
            "tl.store(x_ptr + start, tl.rand(0, base + start.to(tl.int32)))",
        ],
    ),
    "a hash of the offset keeps its bits": (
        FITS + "start = tl.program_id(0) * stride\ntl.store(x_ptr + start, start * 1640531527 >> 8)",
        [
            "start = tl.program_id(0).to(tl.int64) * stride",
            "tl.store(x_ptr + start, start.to(tl.int32) * 1640531527 >> 8)",
        ],
    ),
    "an argument that may be None is cast only where it is read": (
        """
        for row in range(n_rows):
            if FLAG:
                tl.store(x_ptr + row * stride, 0)
                tl.store(x_ptr + stride * n_rows, 0)
        """,
        [
            "tl.store(x_ptr + tl.cast(row, tl.int64) * stride, 0)",
            "tl.store(x_ptr + tl.cast(stride, tl.int64) * n_rows, 0)",
        ],
    ),
}


@pytest.mark.parametrize(("body", "expected"), CASTS.values(), ids=CASTS)
def test_casts(body, expected):
    text = row_kernel(body, extra=EXTRA)
    assert changed_lines(text) == expected
    assert findings(patched(text)) == []


def test_a_file_that_prefers_tl_cast_gets_tl_cast():
    text = row_kernel("row = tl.program_id(0)\ntl.store(x_ptr + row * stride, tl.cast(n_cols, tl.float16))")
    assert changed_lines(text) == ["row = tl.cast(tl.program_id(0), tl.int64)"]


CUT_DOWN = """
    row = tl.program_id(0)
    whole = row * stride
    start = whole.to(tl.uint32)
    tl.store(x_ptr + start, start ^ 5)
    tl.store(ids_ptr + {other}, 0)
"""


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("tl.program_id(0) * n_cols", ["tl.store(ids_ptr + tl.program_id(0).to(tl.int64) * n_cols, 0)"]),
        ("whole", ["row = tl.program_id(0).to(tl.int64)"]),
    ],
)
def test_a_value_that_has_to_be_cut_down_again_is_widened_only_for_another_address(other, expected):
    text = row_kernel(CUT_DOWN.format(other=other))
    assert changed_lines(text) == expected
    assert any(finding.no_fix for finding in findings(patched(text)))


HELPER = module("""
    @triton.jit
    def times(a, b):
        return a // 1 * (b // 1)
""")
CALL = "tl.store(x_ptr + times(tl.program_id(0), stride), 0)"
NO_FIX = {
    "it is a block pointer's or descriptor's offset, which Triton keeps to 32 bits": row_kernel(
        "tl.store(tl.make_block_ptr(x_ptr, (numel,), (1,), (tl.program_id(0) * n_cols - 1,), (BLOCK,), (0,)), 0)",
        extra="numel",
    ),
    "the value also feeds rand(), whose result may depend on its width": row_kernel(
        "start = tl.load(ids_ptr) * stride\ntl.store(x_ptr + start, tl.rand(0, start))"
    ),
    "the value also feeds bit arithmetic, whose result may depend on its width": row_kernel(
        "start = tl.load(ids_ptr) * stride\ntl.store(x_ptr + start, start ^ 5)"
    ),
    "the value also feeds atomic_cas(), whose result may depend on its width": row_kernel(
        "start = tl.load(ids_ptr) * stride\ntl.atomic_cas(x_ptr + start, 0, start)"
    ),
    "the value also feeds arithmetic that is no address, whose result may depend on its width": row_kernel(
        "start = tl.load(ids_ptr) * stride\ntl.store(x_ptr + start, start * 31)"
    ),
    "a variable that holds it would change type in a loop or a branch": row_kernel("""
        start, _ = unknown(x_ptr)
        for row in range(n_rows):
            tl.store(x_ptr + start, 0)
            start = row * stride
    """),
    "another call passes a float or a pointer in its place": row_kernel(
        f"{CALL}\ntl.store(ids_ptr, times(0.5, 1.5))", HELPER
    ),
    "another call needs it to stay a constexpr": row_kernel(
        f"{CALL}\ntl.store(ids_ptr + tl.arange(0, times(BLOCK, BLOCK)), 0)", HELPER
    ),
    "the same code must stay 32 bits for another use": row_kernel(
        f"{FITS}{CALL}\ntl.store(ids_ptr, times(n_rows, n_cols))", HELPER
    ),
    "its file does not import triton.language under a name": {
        "kernel.py": row_kernel(CALL, "from maths import times"),
        "maths.py": HELPER.replace("import triton.language as tl\n", ""),
    },
}


@pytest.mark.parametrize(("reason", "files"), NO_FIX.items(), ids=NO_FIX)
def test_no_automatic_fix(reason, files):
    assert [finding.no_fix for finding in findings(files)] == [reason]
    assert patched(files) == {}


def test_no_fix_outside_the_given_paths():
    files = {
        "kernel.py": row_kernel(
            FITS + "start = first(x_ptr)\nfor row in range(n_rows):\n    start += stride\n    clear(x_ptr, start)",
            "from memory import clear, first",
        ),
        "memory.py": module("""
            @triton.jit
            def first(x_ptr):
                return 0

            @triton.jit
            def clear(x_ptr, start):
                tl.store(x_ptr + start, tl.rand(0, start))
        """),
    }
    reason = "the cast belongs in memory.py, which is outside the given paths"
    assert [finding.no_fix for finding in findings(files, only=["kernel.py"])] == [reason]
    assert sorted(patched(files)) == ["kernel.py", "memory.py"]


def test_what_can_be_fixed_is_fixed_beside_what_cannot():
    body = "start = tl.load(ids_ptr) * stride\ntl.store(x_ptr + start + tl.program_id(0) * n_cols, start ^ 5)"
    assert [finding.fixable for finding in findings(row_kernel(body))] == [False, True]
    assert [finding.fixable for finding in findings(patched(row_kernel(body)))] == [False]


def test_a_changed_helper_brings_in_all_its_callers():
    small = f"from kernel import times\n{IMPORTS}@triton.jit\ndef small(p):\n    tl.store(p + times(2, 3), 0)\n"
    [patch] = patches({"kernel.py": row_kernel(CALL, HELPER), "small.py": small})
    assert sorted(kernel.name for kernel in patch.kernels) == ["kernel", "small"]


FLAT = """
    @triton.jit
    def kernel(x_ptr, count: {annotation}, BLOCK: tl.constexpr):
        offsets = tl.program_id(0){cast} * BLOCK + tl.arange(0, BLOCK)
        tl.store(x_ptr + offsets, 0, mask=offsets < count)

    def launch(x):
        kernel[(triton.cdiv(x.numel(), 256),)](x, x.numel(), BLOCK=256)
"""


@pytest.mark.parametrize("annotation", ["int", "tl.int32", "'i32'"])
@pytest.mark.parametrize("cast", ["", ".to(tl.int64)"])
def test_a_count_that_its_annotation_cuts_is_widened(annotation, cast):
    after = patched(module(FLAT.format(annotation=annotation, cast=cast)))["kernel.py"]
    assert after.decode() == module(FLAT.format(annotation="tl.int64", cast=".to(tl.int64)"))


@pytest.mark.parametrize("name", ["N", "n_cols", "stride"])
@pytest.mark.parametrize(("check", "is_cut_back"), [("pass", False), ("assert {name} <= 2**20", True)])
def test_a_random_counter_is_cut_back_only_where_the_code_shows_that_it_had_32_bits(name, check, is_cut_back):
    text = module(f"""
        @triton.jit
        def kernel(x_ptr, seed, {name}):
            offsets = tl.program_id(0) * {name} + tl.arange(0, 64)
            tl.store(x_ptr + offsets, tl.rand(seed, offsets))

        def launch(x, seed):
            n_rows, {name} = x.shape
            {check.format(name=name)}
            kernel[(n_rows,)](x, seed, {name})
    """)
    [finding] = findings(text)
    assert finding.fixable == is_cut_back
    assert (b"offsets.to(tl.int32)" in patched(text).get("kernel.py", b"")) == is_cut_back


def test_casts_at_each_multiply_are_not_planned_past_the_limit_of_one_kernel(monkeypatch):
    def summaries():
        [patch] = patches(row_kernel(CASTS["once at the definition"][0], extra=EXTRA))
        return " ".join(candidate.summary for candidate in patch.candidates)

    assert "at the multiply" in summaries()
    monkeypatch.setattr("codemods.triton.int64_offsets.OVERFLOWS", 1)
    assert "at the multiply" not in summaries()
