"""`apply` cures a kernel that it touches whole, in the form that is asked for."""

import pytest

from tests.codemods.snippets import module

TEXT = module("""
    @triton.jit
    def touched_kernel(x_ptr, y_ptr, stride, n_cols):
        row = tl.program_id(0)
        sample = tl.program_id(1)
        tl.store(x_ptr + row * stride, 0)
        tl.store(y_ptr + sample * n_cols, 0)


    @triton.jit
    def quiet_kernel(x_ptr):
        tl.store(x_ptr + tl.program_id(1), 0)


    def launch(x, y, batch):
        n_rows, n_cols = x.shape
        touched_kernel[(n_rows, batch)](x, y, x.stride(0), n_cols)
        quiet_kernel[(1, batch)](x)
""")


@pytest.fixture
def applied(kpatch, repo):
    def run(*options, text=TEXT, settings=""):
        (repo / "kpatch.toml").write_text(settings)
        (path := repo / "kernels.py").write_text(text)
        done = kpatch("apply", "kernels.py", "--require", "none", *options)
        assert done.returncode == 0, done.stdout + done.stderr
        return path.read_text()

    return run


def test_a_touched_kernel_is_cured_whole_and_only_once(applied, kpatch):
    after = applied()
    assert "touched_kernel[(n_rows, min(batch, 65535))]" in after
    assert "def quiet_kernel(x_ptr):" in after and "quiet_kernel[(1, batch)](x)" in after
    assert "touched_kernel" not in kpatch("check", "kernels.py", "--possible").stdout
    assert applied(text=after) == after


def test_an_offset_that_is_only_possible_is_patched_with_a_likely_one(applied, kpatch, repo):
    text = TEXT.replace("(n_rows, batch)", "(n_rows, 256)").replace("sample * n_cols", "row * 64")
    (repo / "kernels.py").write_text(text)
    assert "row * 64" not in kpatch("check", "kernels.py").stdout
    after = applied(text=text.replace("row * 64", "tl.program_id(0) * 64"))
    assert "tl.program_id(0).to(tl.int64) * 64" in after


def test_ignore_comments_hold(applied):
    text = TEXT.replace("n_cols, 0)", "n_cols, 0)  # kpatch: ignore[int64-offsets]")
    after = applied(text=text.replace("(0), n_cols)", "(0), n_cols)  # kpatch: ignore[grid-stride]"))
    assert after.count("int64)") == 1 and "65535" not in after


@pytest.mark.parametrize(
    ("options", "settings", "gates", "folds"),
    [
        (["--form", "gated"], "", True, True),
        ([], 'form = "gated"', True, True),
        (["--form", "plain"], 'form = "gated"', False, False),
        ([], 'grid-form = "fold"', False, True),
    ],
)
def test_forms(applied, options, settings, gates, folds):
    after = applied(*options, settings=settings)
    assert ("INT64_OFFSETS" in after, "if grid_y is not None:" in after) == (gates, folds)
    assert applied(*options, text=after, settings=settings) == after


@pytest.mark.parametrize("key", ["form", "grid-form"])
def test_an_unknown_form_is_named(kpatch, repo, key):
    (repo / "kpatch.toml").write_text(f'{key} = "swap"')
    done = kpatch("check")
    assert done.returncode == 2 and key in done.stderr and "auto" in done.stderr


PACKED = module("""
    @triton.jit
    def sum_kernel(x_ptr, ends_ptr, T, H: tl.constexpr, S: tl.constexpr, IS_PACKED: tl.constexpr):
        i_n, i_h = tl.program_id(1) // H, tl.program_id(1) % H
        if IS_PACKED:
            start, end = tl.load(ends_ptr + i_n).to(tl.int32), tl.load(ends_ptr + i_n + 1).to(tl.int32)
        else:
            start, end = i_n * T, i_n * T + T
        T = end - start
        tl.store(x_ptr + (start * H + i_h * T) * S + tl.program_id(0), 0)


    def launch(x, head_first, cu_seqlens=None):
        if head_first:
            B, H, T, S = x.shape
        else:
            B, T, H, S = x.shape
        N = B if cu_seqlens is None else len(cu_seqlens) - 1
        sum_kernel[(S, N * H)](x, cu_seqlens, T, H, S, cu_seqlens is not None)
""")


def test_both_sides_of_a_difference_are_widened_or_neither(applied):
    after = applied(text=PACKED)
    assert "i_n = i_n.to(tl.int64)" in after and "start, end = i_n * T, i_n * T + T" in after
