"""`kpatch limits`, and what a script's launches come to at other sizes."""

import json
import random
from pathlib import Path

import pytest

from patcher.calls.limits import limit_of
from patcher.calls.script import Script
from patcher.calls.survey import called


def test_json_tells_a_refusal_from_a_fault(run, script):
    call = script(
        "rows, heads, wide, unused = 16, 4, 70_000, 3",
        "clear_groups(torch.empty(rows, heads, device='cuda'))",
        "clear_heads(torch.empty(2, wide, device='cuda'))",
    )
    document = json.loads(run("limits", call, "--vary", "wide", "--format", "json", status=1).out)
    [wide] = document["limits"]
    expected = {"name": "wide", "value": 70_000, "largest": 65_535, "rule": "grid-stride", "kernel": "heads_kernel"}
    assert document["schema"] == 1 and wide.items() >= (expected | {"path": "others.py", "line": 12}).items()

    Path(call).write_text(Path(call).read_text().replace("70_000", "60_000"))
    rows, heads, _, unused = json.loads(run("limits", call, "--format", "json", status=0).out)["limits"]
    assert (rows["largest"], rows["step"], rows["rule"], rows["refused"]) == (2**29, 8, "int64-offsets", False)
    assert (heads["largest"], heads["rule"], heads["refused"], heads["line"]) == (100, None, True, 17)
    assert unused["largest"] is None and unused["remark"] == "it changes no launch"


def test_text_is_a_table(run):
    header, _, row, _, verdict = run("limits", "train.py", status=1).out.splitlines()
    assert header.startswith("| Size |") and row.startswith(
        "| `rows` | 3,000,000 | 2,097,152 | int64-offsets in `double"
    )
    assert verdict == "train.py: 2 of 3 kernels wrap."


def test_largest_is_exact(script):
    path = script(
        "rows = 1000",
        "width = int(open('width').read())",
        "x = torch.empty(rows, width, device='cuda')",
        "clear_starts(x, torch.tensor([0, rows - 1, rows], dtype=torch.int32, device='cuda'))",
    )
    Path("width").write_text("2")
    with called([Script.read(Path(path))], None, None, fixes=False) as traced:
        [call] = traced.calls
        for width in random.Random(0).sample(range(2, 2**20), 8):
            Path("width").write_text(str(width))
            assert limit_of(call, "rows").largest == (2**31 - 1) // width + 1, width


def test_no_more_is_claimed_than_was_seen(script):
    path = script(
        "case = 1",
        "x = torch.empty(2**20, 4096, device='cuda')",
        "starts = lambda *values: torch.tensor(values, dtype=torch.int32, device='cuda')",
        "if case > 1: clear_starts(x, starts(0, 100, 200))",
        "if case == 3: clear_starts(x, starts(0, 2**19, 2**20))",
        "if case == 4: raise ValueError('no such model')",
        "if case == 5: x.nonzero()",
        "if case == 6: clear_routed(x)",
        "if case == 7: import os; os._exit(3)",
    )
    with called([Script.read(Path(path))], None, None, fixes=False) as traced:
        [call] = traced.calls
        assert call.result(case=2).is_right and not call.result(case=2).assumed
        assert "524,288 × 4,096" in call.result(case=3).failing[0].faults[0].message
        assert call.result(case=6).failing
        stops = {1: "launches no Triton kernel", 4: "ValueError: no such model", 5: "needs real data", 7: "status 3"}
        for case, cause in stops.items():
            result = call.result(case=case)
            assert not result.is_right and cause in result.stopped.reason
        assert [call.result(case=case).stopped.line for case in (4, 5)] == [7, 8]


@pytest.mark.parametrize(
    ("text", "integers"),
    [
        ("a, b = 2, 1 << 10\nc: int = 2**20 - 1", {"a": 2, "b": 1024, "c": 2**20 - 1}),
        ("if __name__ == '__main__':\n    a = 4 * 8", {"a": 32}),
        ("a = 1\na = 2\nb = True\nc = 1.5\nd = 0\ne = a * 2\nf = 1 // 0\ng = 9**9**9", {}),
    ],
)
def test_top_level_integers(text, integers):
    assert Script(Path("call.py"), text.encode()).integers == integers
