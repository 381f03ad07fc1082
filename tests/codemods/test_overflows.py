"""What is reported, and where."""

import textwrap

import pytest

from codemods.findings import Confidence
from codemods.triton.analysis import kernels_in
from tests.codemods.snippets import findings, module, project_of, row_kernel

SPLIT = """
    @triton.jit
    def split(X: tl.constexpr, Y: tl.constexpr = None):
        pid = tl.program_id(0).to(tl.int64)
        if Y is None:
            return pid % X, pid // X
        else:
            return pid % X, pid // X % Y, pid // (X * Y)
"""
SILENT = {
    "pointer additions are each 64 bits": "tl.store(x_ptr + tl.program_id(0) + n_rows + n_cols, 0)",
    "product only in a mask": "tl.store(x_ptr, 0, mask=tl.program_id(0) * stride < n_rows)",
    "product only stored": "tl.store(x_ptr, tl.program_id(0) * stride)",
    "tile times a stride": "tl.store(x_ptr + tl.arange(0, BLOCK) * stride, 0)",
    "clamped": "tl.store(x_ptr + tl.minimum(tl.program_id(0), 100) * stride, 0)",
    "early return": "row = tl.program_id(0)\nif row >= 100:\n    return\ntl.store(x_ptr + row * stride, 0)",
    "asserted": "tl.device_assert(n_rows <= 100)\ntl.store(x_ptr + n_rows * stride, 0)",
    "16-bit index": "tl.store(x_ptr + tl.load(ids_ptr).to(tl.int8) * stride, 0)",
    "wide loop bound": "for row in range(tl.cast(n_rows, tl.int64)):\n    tl.store(x_ptr + row * stride, 0)",
    "wide through a helper's tuple": "_, row = split(4)\ntl.store(x_ptr + row * stride, 0)",
    "wide through a helper's longer tuple": "_, _, row = split(4, n_cols)\ntl.store(x_ptr + row * stride, 0)",
    "wide through a swizzle": "row, _ = tl.swizzle2d(tl.program_id(0).to(tl.int64), 0, n_rows, n_cols, 8)\n"
    "tl.store(x_ptr + row * stride, 0)",
    "dtype chosen by a flag": "row = tl.program_id(0).to(tl.int64 if FLAG else tl.int32)\n"
    "tl.store(x_ptr + row * stride, 0)",
    "cast chosen by a flag": "row = tl.program_id(0)\nif FLAG:\n    row = row.to(tl.int64)\n"
    "tl.store(x_ptr + row * stride, 0)",
    "index unpacked from a sort key": "key = tl.load(ids_ptr).to(tl.int64)\n"
    "tl.store(x_ptr + (0xFFFFFFFF - (key & 0xFFFFFFFF)).to(tl.int32), 0)",
    "sentinel": "row = tl.where(FLAG, tl.program_id(0), 2**31 - 1)\ntl.store(x_ptr + row * 2, 0)",
    "float arithmetic": "tl.store(x_ptr + (tl.program_id(0) * 0.5 * n_cols).to(tl.int64), 0)",
}


@pytest.mark.parametrize("body", SILENT.values(), ids=SILENT)
def test_is_silent(body):
    assert findings(row_kernel(body, SPLIT, "FLAG: tl.constexpr")) == []


def starts(text):
    return [finding.message.partition(" wraps")[0] for finding in findings(text)]


def test_finding_points_at_the_arithmetic_and_says_when():
    text = row_kernel("é = tl.program_id(0)\ntl.store(x_ptr + é * 2 + é * stride, 0)")
    [finding] = findings(text)
    assert text.splitlines()[finding.line - 1][finding.column - 1 :] == "é * stride, 0)"
    assert finding.message == "é * stride wraps from n_rows × n_cols = 2^31, such as 524,289 × 4,096 (4 GiB)"


def attention(body, lse="torch.empty(n_tokens, n_heads)"):
    """A module whose kernel has one program for each token and head, and writes that head of `out` in 64 bits."""
    return module(f"""
        @triton.jit
        def kernel(out_ptr, lse_ptr, lse_stride, n_heads, HEAD_DIM: tl.constexpr, GROUP_SIZE: tl.constexpr):
            token, head = tl.program_id(0), tl.program_id(1)
            tl.store(out_ptr + (token.to(tl.int64) * n_heads + head) * HEAD_DIM + tl.arange(0, HEAD_DIM), 0)
            {body}

        def launch(out, projection, GROUP_SIZE):
            n_tokens, n_heads, head_dim = out.shape
            lse = {lse}
            kernel[(n_tokens, n_heads)](out, lse, lse.stride(0), n_heads, head_dim, GROUP_SIZE)
    """)


@pytest.mark.parametrize(
    "address",
    [
        "lse_ptr + token * n_heads + head",
        "lse_ptr + token * lse_stride + head",
        "lse_ptr + (token * n_heads + head) * (HEAD_DIM // GROUP_SIZE)",
        "out_ptr + (token * n_heads + head).to(tl.int64) * HEAD_DIM",
    ],
)
def test_what_a_far_larger_tensor_keeps_small_is_only_possible(address):
    text = attention(f"tl.store({address}, 0)")
    assert findings(text) == []
    assert {finding.confidence for finding in findings(text, possible=True)} == {Confidence.POSSIBLE}


@pytest.mark.parametrize(
    "text",
    [
        attention("tl.store(lse_ptr + token * lse_stride + head, 0)", lse="projection[:, :n_heads]"),
        attention("tl.store(lse_ptr + (token * n_heads + head) * (HEAD_DIM // 2), 0)"),
        attention("tl.store(lse_ptr + (token * n_heads + head) * 64, 0)"),
        row_kernel("tl.store(x_ptr + tl.program_id(0) * n_heads, 0)", extra="n_heads"),
    ],
    ids=["a slice", "packed values", "a literal head size", "nothing larger"],
)
def test_what_may_be_no_side_table_is_likely(text):
    assert [finding.confidence for finding in findings(text)] == [Confidence.LIKELY]


def test_what_inherits_a_wrap_is_no_second_finding():
    body = "start = tl.program_id(0) * stride\noffsets = start + tl.arange(0, BLOCK)\ntl.store(x_ptr + offsets, 0)"
    assert starts(row_kernel(body)) == ["tl.program_id(0) * stride"]


def test_each_product_needs_its_own_wide_operand():
    body = "tl.store(x_ptr + tl.program_id(0).to(tl.int64) * stride + n_rows * n_cols, 0)"
    assert starts(row_kernel(body)) == ["n_rows * n_cols"]


def test_a_running_offset_updated_under_an_if_in_a_nested_loop():
    body = """
        offset = 0
        for i in range(n_rows):
            for j in range(2):
                if tl.load(ids_ptr + i) > j:
                    offset += stride
            tl.store(x_ptr + offset, 0)
    """
    assert starts(row_kernel(body)) == ["offset += stride"]


def test_a_running_offset_that_counts_down():
    body = "offset = 0\nfor i in range(n_rows):\n    tl.store(x_ptr + offset, 0)\n    offset -= stride"
    assert starts(row_kernel(body)) == ["offset -= stride"]


def test_grouped_matmul_is_reported_at_its_strides_and_not_its_tile_numbers():
    text = module("""
        @triton.jit
        def kernel(c_ptr, M, N, stride_m, stride_n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
            pid = tl.program_id(0)
            in_group = 8 * tl.cdiv(N, BLOCK_N)
            pid_m = pid // in_group * 8 + pid % 8
            rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
            cols = pid % in_group // 8 * BLOCK_N + tl.arange(0, BLOCK_N)
            tl.store(c_ptr + rows[:, None] * stride_m + cols[None, :] * stride_n, 0, mask=rows[:, None] < M)

        def launch(c, n_tokens, n_cols, n_features):
            grid = (triton.cdiv(n_tokens, 256) * triton.cdiv(n_cols, 16),)
            kernel[grid](c, n_tokens, n_features, c.stride(0), c.stride(1), 256, 16)
    """)
    assert starts(text) == ["rows[:, None] * stride_m"]


def test_a_persistent_kernel_counts_its_tiles_in_32_bits():
    body = """
        row_tiles, col_tiles = tl.cdiv(n_rows, BLOCK), tl.cdiv(n_cols, 2)
        for tile in range(tl.program_id(0), row_tiles * col_tiles, 128):
            rows = tile // col_tiles * BLOCK + tl.arange(0, BLOCK)
            tl.store(x_ptr + rows * stride + tile % col_tiles * 2, 0)
    """
    assert starts(row_kernel(body)) == ["rows * stride"]


def test_a_kernel_that_inlines_without_end_is_listed_as_skipped():
    calls = {level: " + ".join([f"level{level + 1}(x)"] * 8) for level in range(7)} | {7: "x"}
    helpers = "".join(f"@triton.jit\ndef level{level}(x):\n    return {body}\n" for level, body in calls.items())
    project = project_of(row_kernel("tl.store(x_ptr + level0(stride), 0)", helpers))
    kernels_in(project, list(project.files))
    assert [skipped.reason for skipped in project.skipped.values()] == ["kernel is too large to follow"]


@pytest.mark.parametrize(
    "count", ["x.numel()", "torch.numel(x)", "math.prod(x.shape)", "x.shape.numel()", "reduce(mul, x.shape, 1)"]
)
@pytest.mark.parametrize("address", ["offsets", "offsets % 8"])
def test_flat_count(count, address):
    text = module(f"""
        @triton.jit
        def kernel(x_ptr, N):
            offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
            tl.store(x_ptr + {address}, 0, mask=offsets < N)

        def launch(x):
            N = {count}
            kernel[(triton.cdiv(N, 256),)](x, N)
    """)
    assert starts(text) == ["tl.program_id(0) * 256"]


COMPILED_IN = {
    "unrolled": ("for i in tl.static_range(n_slots):\n        tl.store(x_ptr + i * n_cols, 0)", True, []),
    "looped": ("for i in range(n_slots):\n        tl.store(x_ptr + i * n_cols, 0)", True, ["i * n_cols"]),
    "one side of a tile": ("i = tl.arange(0, SIDE)\n    tl.store(x_ptr + i[:, None] * n_slots, 0)", True, []),
    "not a constexpr": (
        "i = tl.arange(0, SIDE)\n    tl.store(x_ptr + i[:, None] * n_slots, 0)",
        False,
        ["i[:, None] * n_slots"],
    ),
    "a whole row": ("i = tl.arange(0, SIDE)\n    tl.store(x_ptr + i * n_slots, 0)", True, ["i * n_slots"]),
}


@pytest.mark.parametrize(("body", "constexpr", "expected"), COMPILED_IN.values(), ids=COMPILED_IN)
def test_a_size_that_is_compiled_in_counts_no_data(body, constexpr, expected):
    text = module(
        f"@triton.jit\ndef kernel(x_ptr, n_cols, n_slots{': tl.constexpr' * constexpr}, SIDE: tl.constexpr):\n"
        f"    {body}\n\ndef launch(x):\n    n_slots, n_cols = x.shape\n"
        "    kernel[(1,)](x, n_cols, n_slots, triton.next_power_of_2(n_slots))\n"
    )
    assert starts(text) == expected


@pytest.mark.parametrize(("passed", "expected"), [("split", []), ("other", ["head * head_dim"])])
def test_a_flag_that_chooses_the_grid_bounds_each_arm_s_program_ids(passed, expected):
    text = module(f"""
        @triton.jit
        def kernel(x_ptr, n_heads, head_dim, SPLIT: tl.constexpr):
            if SPLIT:
                head = tl.program_id(0)
            else:
                head = tl.program_id(0) % n_heads
            tl.store(x_ptr + head * head_dim, 0)

        def launch(x, split, other):
            batch, n_heads, head_dim = x.shape
            grid = (n_heads, batch) if split else (batch * n_heads,)
            kernel[grid](x, n_heads, head_dim, SPLIT={passed})
    """)
    assert starts(text) == expected


CHECKS = {
    "assert n_rows in (1, 2, 4)": True,
    "assert n_rows == 1 or n_rows <= 16": True,
    "assert not (n_rows > 16 or n_cols < 1)": True,
    "torch._check(n_rows <= 16)": True,
    "assert n_rows not in (1, 2, 4)": False,
    "assert n_rows <= 16 or n_cols == 1000000": False,
    "assert n_rows in range(2**24)": False,
    "torch._check(n_rows >= 16)": False,
}


@pytest.mark.parametrize(("check", "bounds"), CHECKS.items(), ids=CHECKS)
def test_a_check_bounds_a_size_only_if_each_of_its_cases_does(check, bounds):
    text = module(f"""
        @triton.jit
        def kernel(x_ptr, n_cols):
            tl.store(x_ptr + tl.program_id(0) * n_cols, 0)

        def launch(x):
            n_rows, n_cols = x.shape
            {check}
            kernel[(n_rows,)](x, n_cols)
    """)
    assert starts(text) == ([] if bounds else ["tl.program_id(0) * n_cols"])


def test_grid_y_is_at_most_65535():
    text = module("""
        @triton.jit
        def kernel(x_ptr, head_dim):
            tl.store(x_ptr + tl.program_id(1) * head_dim, 0)

        def launch(x):
            batch, heads, head_dim = x.shape
            kernel[(1, batch * heads)](x, head_dim)
    """)
    assert findings(text) == []
    on_x = text.replace("(1, batch * heads)", "(batch * heads,)").replace("program_id(1)", "program_id(0)")
    assert len(findings(on_x)) == 1


def test_a_launcher_that_refuses_large_inputs_is_trusted():
    text = row_kernel("tl.store(x_ptr + tl.program_id(0) * stride, 0)")
    assert findings(text.replace("x.shape\n", "x.shape\n    assert x.numel() < 2**31\n")) == []


def test_an_innermost_stride_is_only_possible():
    text = row_kernel("tl.store(x_ptr + tl.arange(0, BLOCK) * stride, 0)").replace("stride(0)", "stride(-1)")
    assert findings(text) == []
    assert [finding.confidence for finding in findings(text, possible=True)] == [Confidence.POSSIBLE]


def test_a_product_of_sizes_that_masks_a_wrapping_offset_is_widened_too():
    text = row_kernel(
        """
        index = tl.program_id(0) * n_cols + tl.arange(0, BLOCK)
        tl.store(x_ptr + index, 0, mask=index < n_rows * n_cols)
        """
    )
    assert [finding.message.split(" wraps")[0] for finding in findings(text)] == [
        "tl.program_id(0) * n_cols",
        "n_rows * n_cols",
    ]
    assert all(finding.fixable for finding in findings(text))


def counting(choice):
    """A module whose launcher starts `programs` programs, one unless `choice` says otherwise."""
    launch = f"    programs = 1\n{textwrap.indent(choice, '    ')}\n    kernel[(programs,)]"
    text = row_kernel("tl.store(x_ptr + tl.program_id(0) * stride + tl.arange(0, BLOCK), 0)")
    return text.replace("    kernel[(n_rows,)]", launch)


@pytest.mark.parametrize(
    "choice",
    [
        "for key in rest:\n    if key == 'all':\n        programs = n_rows\n        break",
        "for key in rest:\n    if key == 'all':\n        programs = n_rows\n        continue\n    print(key)",
        "match rest['mode']:\n    case 'all':\n        programs = n_rows\n    case _:\n        programs = 2",
        "programs = n_rows\nmatch rest['mode']:\n    case 'one':\n        programs = 1",
    ],
)
def test_a_launcher_s_size_is_followed_past_a_jump(choice):
    assert findings(counting("pass")) == []
    assert [finding.subject for finding in findings(counting(choice))] == ["tl.program_id(0) * stride"]


def test_a_size_is_not_called_by_a_throwaway_name():
    text = row_kernel("tl.store(x_ptr + tl.program_id(0) * stride + tl.arange(0, BLOCK), 0)")
    [finding] = findings(text.replace("    n_rows, n_cols = x.shape", "    _, n_cols = x.shape\n    n_rows = len(x)"))
    assert "from n_rows × n_cols" in finding.message


def test_a_field_of_an_aggregate_is_called_by_its_name():
    [finding] = findings(row_kernel("tl.store(x_ptr + tl.program_id(0) * layout.hidden_size, 0)", extra="layout"))
    assert "from n_rows × hidden_size" in finding.message
