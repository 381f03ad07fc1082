"""At a finding's example sizes the offset reaches the limit, and with one size less it does not."""

import random

import pytest

from tests.codemods import snippets
from tests.codemods.cuda import snippets as cuda_snippets

SIZES = ["num_tokens", "num_heads", "hidden_size"]


def generated(seed):
    """A dense offset, and a grid with a program for each row."""
    rng = random.Random(seed)
    scale, shift = rng.choice([1, 2, 3, 16]), rng.choice([0, 0, 1, 5])
    rows = rng.choice(["num_tokens", "num_tokens * num_heads"])
    row = rng.choice(["hidden_size", "hidden_size * num_heads"] if rows == "num_tokens" else ["hidden_size"])
    return f"(pid + {shift}) * ({row} * {scale})", rows


def in_triton(offset, rows):
    sizes = ", ".join(SIZES)
    kernel = (
        f"@triton.jit\ndef kernel(x_ptr, {sizes}):\n    pid = tl.program_id(0)\n    tl.store(x_ptr + {offset}, 0)\n"
    )
    return snippets.findings(snippets.module(f"{kernel}def launch(x, {sizes}):\n    kernel[({rows},)](x, {sizes})\n"))


def in_cuda(offset, rows):
    launch = f"kernel<<<{rows}, 1>>>(x, num_tokens, hidden_size, num_heads);"
    text = cuda_snippets.row_kernel(f"int pid = blockIdx.x;\nx[{offset}] = 0;", "", "int num_heads", launch)
    return cuda_snippets.findings(text, cuda_snippets.OFFSETS)


@pytest.mark.parametrize("findings", [in_triton, in_cuda])
@pytest.mark.parametrize("seed", range(16))
def test_a_threshold_is_the_first_size_that_fails(findings, seed):
    offset, rows = generated(seed)
    [finding] = findings(offset, rows)
    threshold = finding.limits[0].threshold
    example = {factor.name: factor.example for factor in threshold.factors}

    def reach(sizes):
        return eval(offset, sizes | {"pid": eval(rows, dict(sizes)) - 1})

    assert reach(example) >= threshold.limit == 2**31
    assert all(reach(example | {name: size - 1}) < threshold.limit for name, size in example.items())
