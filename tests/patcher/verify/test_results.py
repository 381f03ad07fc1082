import itertools

import pytest
import torch

from patcher.verify.jobs import Buffer, Call, Column, Trial
from patcher.verify.worker.memory import allocate, filled
from patcher.verify.worker.results import Inconclusive, Reference

CALL = Call((1, 1, 1), {})


def kernel(body):
    """Stands in for a kernel over `x` and `out`."""
    return {CALL.grid: lambda x, out: out.copy_(body(x, out))}


def differences(original, patched):
    memory = allocate(Trial({"x": Buffer("float32", 64), "out": Buffer("float32", 64)}, CALL, CALL), "cpu")
    reference = Reference(memory, kernel(original), CALL)
    return reference.differences(memory.run(kernel(patched), CALL, reference.initial))


def drifting(by):
    factors = (1 + by * (run % 2) for run in itertools.count())
    return lambda x, out: x * next(factors)


def test_one_bit_is_a_difference():
    assert differences(lambda x, out: x + out, lambda x, out: out + x) == []
    assert differences(lambda x, out: x, lambda x, out: x.nextafter(x + 1)) == ["out"]


@pytest.mark.parametrize("body", [lambda x, out: out, lambda x, out: x * float("nan")])
def test_a_launch_that_writes_nothing_shows_nothing(body):
    with pytest.raises(Inconclusive, match="writes nothing"):
        differences(body, body)


def test_an_original_that_differs_from_itself_earns_a_tolerance_of_that_size():
    assert differences(drifting(1e-4), lambda x, out: x * 1.0002) == []
    assert differences(drifting(1e-4), lambda x, out: x * 1.01) == ["out"]


@pytest.mark.parametrize(("patched", "is_slight"), [(lambda x, out: x * 1.01, True), (lambda x, out: x.roll(1), False)])
def test_rounding_is_told_from_a_wrong_index(patched, is_slight):
    memory = allocate(Trial({"x": Buffer("float32", 64), "out": Buffer("float32", 64)}, CALL, CALL), "cpu")
    reference = Reference(memory, kernel(lambda x, out: x), CALL)
    got = memory.run(kernel(patched), CALL, reference.initial)
    assert reference.may_be_rounding(got, reference.differences(got)) is is_slight


def test_a_racy_original_is_no_reference():
    with pytest.raises(Inconclusive, match="change from run to run"):
        differences(drifting(1), lambda x, out: x * 1.5)


def test_index_tensors_follow_their_columns():
    pairs = Buffer("int32", 8, before=2, columns=(Column(divisor=2, start=5), Column(modulus=2)))
    assert filled("pairs", pairs, "cpu").tolist() == [0, 0, 5, 0, 5, 1, 6, 0, 6, 1]
    assert torch.equal(*(filled("x", Buffer("bfloat16", 8), "cpu") for _ in range(2)))
