import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from codemods.request import Form, GridForm
from tests.codemods.snippets import changed_lines, findings, module, patched, patches

FIXTURES = Path(__file__).parents[2] / "fixtures/triton/grid-stride"
CASES = sorted(FIXTURES.iterdir())
PATCHED = [case for case in CASES if (case / "after").exists()]
RULES = {"rules": ["grid-stride"]}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def read(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def run_all(root, device, sizes, cap=b"65535", stages=range(3)):
    """Each case as it was, under its first candidate, and under its last, which is a fold."""
    for case in PATCHED:
        before = read(case / "before")
        for stage in stages:
            files = patched(before, candidate=1 - stage, **RULES) if stage else {}
            (folder := root / f"{case.name}-{stage}").mkdir()
            for name, data in (before | files).items():
                text = data.replace(b"65535", cap)
                (folder / name).write_bytes(
                    text if device == "cuda" else text.replace(b"torch.library.wrap_triton", b"")
                )
    command = [sys.executable, Path(__file__).with_name("run_grids.py"), root, device, *map(str, sizes)]
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "1" if device == "cpu" else "0",
        "TRITON_CACHE_DIR": str(root.with_suffix(".cache")),
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return lambda case: [json.loads(done.stdout)[f"{case.name}-{stage}"] for stage in stages]


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("cpu"), "cpu", [1, 3, 4, 14], cap=b"3")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """With the count of rows on either side of the cap, so that both arms of a launch are taken."""
    return run_all(tmp_path_factory.mktemp("compile"), "compile", [3, 14], cap=b"3", stages=[1, 2])


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("gpu"), "cuda", [3, 65_535, 65_536, 200_001])


@each([case for case in CASES if case not in PATCHED])
def test_is_left_alone(case):
    assert findings(read(case / "before"), **RULES) == []


@each(PATCHED)
def test_is_patched_to_the_expected_text_and_then_left_alone(case):
    before, rules = read(case / "before"), ["grid-stride", "int64-offsets"]
    assert before | patched(before, **RULES) == read(case / "after")
    assert findings(read(case / "after"), rules=rules) == []
    assert findings(before | patched(before, candidate=-1, **RULES), rules=rules) == []


@each(PATCHED)
def test_is_right_over_many_trips_in_the_interpreter(case, interpreted):
    assert interpreted(case) == [["right"] * 4] * 3


@each(PATCHED)
def test_compiles_for_sm_90(case, compiled):
    assert compiled(case) == [["compiled"] * 2] * 2


@pytest.mark.gpu
@each(PATCHED)
def test_is_refused_before_and_right_after_on_the_gpu(case, on_gpu):
    before, *after = on_gpu(case)
    assert (before[:2], before[-1]) == (["right", "right"], "refused")
    assert after == [["right"] * 4] * 2


ROW = "@triton.jit\ndef row():\n    return tl.program_id(1)\n"
EARLY_RETURN = "if tl.load(x_ptr) == 0:\n        return\n    tl.store(x_ptr, {})"
BLOCK_OFFSET = "tl.load(tl.make_block_ptr(x_ptr, (1 << 40,), (1,), (tl.program_id(1) * 4096,), (64,), (0,)))"


def launching(body="tl.store(x_ptr + tl.program_id(1), 0)", launch="kernel[(1, n_rows)](x)", before=""):
    text = f"@triton.jit\ndef kernel(x_ptr):\n    {body}\n\n{before}\ndef launch(x, batch, heads):\n"
    return module(text + f"    n_rows, n_cols = x.shape\n    {launch}\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (launching("while tl.atomic_cas(x_ptr, 0, 1) == 1:\n        pass"), "wait for one another"),
        (launching("tl.atomic_poll(x_ptr + tl.program_id(1), 1)"), "wait for one another"),
        (launching("while tl.atomic_load(x_ptr) == 0:\n        pass"), "wait for one another"),
        (launching("while tl.atomic_load(x_ptr, sem='acquire') == 0:\n        pass"), "wait for one another"),
        (launching("tl.inline_asm_elementwise('L: ld.acquire.u32 r, [$1]; @p bra L;')"), "wait for one another"),
        (launching("tl.store(x_ptr + row_of(), 0)", before="from elsewhere import row_of\n"), "uses row_of"),
        (launching("x_ptr()"), "uses x_ptr"),
        (launching("read = tl.program_id\n    tl.store(x_ptr, read(1))"), "uses tl.program_id"),
        (launching("tl.store(x_ptr, pid(1))", before="from triton.language import program_id as pid\n"), "uses pid"),
        (launching("tl.warp_specialize(row, ())", before=ROW), "uses row"),
        (launching("tl.store(x_ptr, x_ptr.row())", before=f"class Tile:\n{textwrap.indent(ROW, '    ')}"), "x_ptr.row"),
        (launching(BLOCK_OFFSET), "a longer grid would make an offset wrap"),
        (launching(launch="picked = kernel if batch else x.other\n    picked[(1, n_rows)](x)"), "not all that it may"),
        (launching(launch="return kernel[(1, n_rows)](x)"), "compiled kernel is kept"),
        (launching(launch="y = x; kernel[(1, x.shape[0] * len(x.split(2)))](x)"), "computed twice"),
        (launching(before="min = max\n"), "`min`"),
        (launching().replace("def launch(", "def launch(max, "), "`max`"),
    ],
)
def test_no_automatic_fix(text, cause):
    (finding,) = findings(text, **RULES)
    assert cause in finding.no_fix


def forms(text, **wanted):
    [patch] = patches(text, **RULES, **wanted)
    return ["fold" if "folded" in candidate.summary else "loop" for candidate in patch.candidates]


LONG_BODY = "\n    ".join(["tl.store(x_ptr + tl.program_id(1), 0)"] * 20)


@pytest.mark.parametrize(
    ("text", "wanted", "expected"),
    [
        (launching(), {}, ["loop", "fold"]),
        (launching(), {"form": Form.GATED}, ["fold"]),
        (launching(), {"grid_form": GridForm.FOLD}, ["fold"]),
        (launching(LONG_BODY), {}, ["fold"]),
        (launching(LONG_BODY), {"grid_form": GridForm.LOOP}, ["loop"]),
        (launching(EARLY_RETURN.format(0)), {"grid_form": GridForm.LOOP}, ["fold"]),
        (launching("tl.extra.cuda.gdc_launch_dependents()"), {}, ["fold"]),
    ],
)
def test_the_forms_on_offer(text, wanted, expected):
    assert forms(text, **wanted) == expected


def test_a_shape_is_a_grid():
    text = launching(launch="y = x.view(1, n_rows)\n    kernel[y.shape](x)")
    launch = changed_lines(text, possible=True, grid_form=GridForm.FOLD, **RULES)[-1]
    assert launch.startswith("kernel[(y.shape[0] * y.shape[1], 1, *y.shape[2:]) if y.shape[1] > 65535 else y.shape]")


def test_kernels_that_share_a_helper_do_not_each_add_the_same_parameter():
    text = module("""
        @triton.jit
        def place():
            return tl.program_id(0) + tl.program_id(1) + tl.program_id(2)

        @triton.jit
        def on_y(x_ptr):
            tl.store(x_ptr + place(), 0)

        @triton.jit
        def on_z(x_ptr):
            tl.store(x_ptr + place(), 0)

        def launch(x):
            n_rows, n_cols = x.shape
            on_y[(1, n_rows)](x)
            on_z[(1, 1, n_rows)](x)
    """)
    [patch] = patches(text, **RULES)
    assert patch.candidates or all(finding.no_fix for finding in patch.findings)
    for candidate in range(len(patch.candidates)):
        compile(patched(text, candidate, **RULES)["kernel.py"], "kernel.py", "exec")


@pytest.mark.parametrize(("count", "confidence"), [("batch", "possible"), ("batch * heads", "likely")])
def test_a_batch_needs_heads_to_be_likely(count, confidence):
    (finding,) = findings(launching(launch=f"kernel[(1, 1, {count})](x)"), possible=True, **RULES)
    assert (finding.confidence.value, finding.line) == (confidence, 12)


def test_a_grid_function_that_another_kernel_uses_keeps_its_true_size():
    text = launching(launch="grid = lambda meta: (1, n_rows)\n    kernel[grid](x)\n    x.other[grid](x)")
    assert changed_lines(text, **RULES)[-1] == "kernel[lambda meta: (1, min(n_rows, 65535))](x, grid_y=n_rows)"


def test_a_count_that_may_not_be_a_plain_int_is_made_one():
    text = launching(launch="kernel[(1, batch * heads)](x)")
    assert changed_lines(text, **RULES)[-1] == "kernel[(1, min(batch * heads, 65535))](x, grid_y=int(batch * heads))"


@pytest.mark.parametrize("case", ["inline-grid", "early-return", "named-indices"])
@pytest.mark.parametrize(("old", "new"), [(b"\n", b"\r\n"), (b"    ", b"\t")])
def test_line_ends_and_tabs_are_kept(case, old, new):
    before, after = (read(FIXTURES / case / stage)["kernel.py"].replace(old, new) for stage in ("before", "after"))
    assert patched({"kernel.py": before}, **RULES) == {"kernel.py": after}


def test_a_form_feed_is_no_indentation():
    before = launching("row = tl.program_id(1)\n\f    tl.store(x_ptr + row, 0)").replace("\n    row =", "\n\f    row =")
    after = patched(before, **RULES)["kernel.py"]
    assert after.count(b"\f") == 2
    assert after.replace(b"\f", b"") == patched(before.replace("\f", ""), **RULES)["kernel.py"]


def test_the_loop_s_own_counter_is_no_finding_for_a_second_run():
    before = module("""
        @triton.jit
        def kernel(x_ptr, num_heads):
            tl.store(x_ptr + tl.program_id(1) // num_heads, 0)

        def launch(x, num_tokens, num_heads):
            kernel[(1, num_tokens * num_heads * 2)](x, num_heads)
    """)
    after = patched(before, **RULES)["kernel.py"]
    assert b"int64" not in after
    assert findings(after, rules=["int64-offsets", "grid-stride"]) == []


def test_an_offset_that_only_the_smaller_part_of_a_count_exposes_is_widened_too():
    before = module("""
        @triton.jit
        def kernel(x_ptr, stride_chunk):
            tl.store(x_ptr + tl.program_id(1) * stride_chunk, 0)

        def launch(seq_len, num_sequences, chunk_size):
            chunks = seq_len // chunk_size + num_sequences
            x = torch.empty(chunks, chunk_size, chunk_size)
            kernel[(1, chunks)](x, x.stride(0))
    """)
    assert [finding.rule for finding in findings(before, rules=["int64-offsets", "grid-stride"])] == ["grid-stride"]
    after = patched(before, **RULES)["kernel.py"]
    assert b"int64" in after
    assert findings(after, rules=["int64-offsets", "grid-stride"]) == []
