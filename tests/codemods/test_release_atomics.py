from pathlib import Path

import pytest

from tests.codemods.snippets import changed_lines, findings, module, patched

CASES = sorted((Path(__file__).parents[2] / "fixtures/triton/release-atomics").iterdir())
RULES = {"rules": ["release-atomics"]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_is_patched_to_the_expected_text_or_left_alone(case):
    before = (case / "before/kernel.py").read_text()
    after = (case / "after/kernel.py").read_text() if (case / "after").exists() else before
    assert patched(before, **RULES).get("kernel.py", before.encode()).decode() == after
    assert findings(after, **RULES) == []


def test_a_flag_between_two_kernels_is_ordered_for_the_whole_system():
    text = module(
        """
        @triton.jit
        def send(data, ready):
            tl.store(data + tl.arange(0, 64), 1.0)
            tl.store(ready, 1)

        @triton.jit
        def receive(data, ready, out):
            while tl.load(ready, volatile=True) != 1:
                pass
            tl.store(out + tl.arange(0, 64), tl.load(data + tl.arange(0, 64)))
            tl.store(ready, 0)

        def run(data, out):
            ready = torch.zeros(1, dtype=torch.int32)
            send[(1,)](data, ready)
            receive[(1,)](data, ready, out)
        """
    )
    assert changed_lines(text, **RULES) == [
        "tl.debug_barrier()",
        'tl.atomic_xchg(ready, 1, sem="release", scope="sys")',
        'while tl.atomic_add(ready, 0, sem="acquire", scope="sys") != 1:',
    ]


@pytest.mark.parametrize("dtype", ["torch.bool", "torch.int8", "torch.int16", "like.dtype"])
def test_a_flag_that_may_be_too_small_for_atomics_has_no_fix(dtype):
    before = (CASES[0].parent / "volatile-flag/before/kernel.py").read_text().replace("torch.int32", dtype)
    reasons = {finding.no_fix for finding in findings(before, **RULES)}
    assert reasons == {"its flag is not known to have 32 or 64 bits, and smaller types have no atomics"}
