"""Message passing between two Triton blocks, in each order, scope and place of the barrier.

The verdicts follow from the PTX memory model. A write comes before a read in another block if a barrier orders it
before a release, an acquire observes that release, a barrier orders the acquire before the read, and the scopes of
both atomics hold both blocks.
"""

import importlib.util
import itertools

import pytest

from patcher.verify.jobs import Lifted, Ordering
from patcher.verify.worker.orderings import check_ptx
from patcher.verify.worker.stages import Rejected
from tests.codemods.snippets import changed_lines, findings, module, patched

RULES = {"rules": ["release-atomics"]}
SEMS = ("relaxed", "acquire", "release", "acq_rel")
BARRIER = "tl.debug_barrier()"
SIGNAL = 'tl.atomic_xchg(flag, 1, sem="release", scope="gpu")'
WAIT = 'tl.atomic_add(flag, 0, sem="acquire", scope="gpu")'
FENCE = 'tl.inline_asm_elementwise("fence.acq_rel.{}; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)'


def passing(signal=SIGNAL, wait=f"while {WAIT} == 0:\n    pass", barrier=BARRIER, rest=""):
    send, receive = (text.replace("\n", "\n        ") for text in (f"{barrier}\n{signal}", wait))
    return module(
        f"""
@triton.jit
def kernel(data, flag, out, peer, n, FAST: tl.constexpr):
    cols = tl.arange(0, 256)
    if tl.program_id(0) == 0:
        tl.store(data + cols, cols)
        {send}
    else:
        {receive}
        tl.store(out + cols, tl.load(data + cols))
{rest}"""
    )


def spin(poll):
    return f"while {poll} == 0:\n    pass"


def assert_judged(text, is_right):
    assert (findings(text, **RULES) == []) is is_right
    if not is_right:
        assert findings(patched(text, **RULES)["kernel.py"].decode(), **RULES) == []


@pytest.mark.parametrize("barrier", [BARRIER, "pass"])
@pytest.mark.parametrize("scopes", [("gpu", "gpu"), ("sys", "gpu"), ("cta", "gpu"), ("sys", "cta"), ("cta", "cta")])
def test_the_table(scopes, barrier):
    for sent, received in itertools.product(SEMS, repeat=2):
        signal = f'tl.atomic_xchg(flag, 1, sem="{sent}", scope="{scopes[0]}")'
        wait = spin(f'tl.atomic_add(flag, 0, sem="{received}", scope="{scopes[1]}")')
        is_ordered = sent in ("release", "acq_rel") and received in ("acquire", "acq_rel")
        assert_judged(passing(signal, wait, barrier), is_ordered and "cta" not in scopes and barrier == BARRIER)


RELAXED_SIGNAL, RELAXED_WAIT = SIGNAL.replace("release", "relaxed"), spin(WAIT.replace("acquire", "relaxed"))
LAUNCH = "\ndef run(data, flag, out, peer, n):\n    kernel[(2,)](data, flag, out, {}, n, FAST={})\n"
PICKED = 'tl.atomic_xchg(flag, 1, sem="relaxed" if FAST else "release")'
TRIPS = "for i in range(n):\n    tl.store(data + cols, i)\n"
RIGHT = {
    "a barrier in each arm": passing(barrier=f"if n > 1:\n    {BARRIER}\nelse:\n    {BARRIER}"),
    "a barrier on every trip": passing(barrier=f"{BARRIER}\n{TRIPS}    {BARRIER}"),
    "one condition, twice": passing(f"if n > 1:\n    {SIGNAL}", barrier=f"if n > 1:\n    {BARRIER}"),
    "an order that no launch picks": passing(PICKED, rest=LAUNCH.format("peer", False)),
    "fences beside relaxed atomics": passing(
        f"{FENCE.format('gpu')}\n{RELAXED_SIGNAL}", f"{RELAXED_WAIT}\n{FENCE.format('gpu')}"
    ),
    "one acquire after the polls": passing(wait=f"{RELAXED_WAIT}\n{WAIT}\n{BARRIER}"),
    "one acquire beside the flag": passing(wait=f"{RELAXED_WAIT}\n{WAIT.replace('flag', 'flag + 1')}\n{BARRIER}"),
    "caches managed by hand": passing(
        SIGNAL.replace("gpu", "cta"), barrier=f"{FENCE.replace('fence.acq_rel.{}', 's_waitcnt vmcnt(0)')}\n{BARRIER}"
    ).replace("tl.load(data + cols", 'tl.load(data + cols, cache_modifier=".cv"'),
    "another slot": passing(RELAXED_SIGNAL.replace("flag", "flag + 2 * n + 1"), spin("tl.atomic_add(flag + 2, 0)")),
    "the defaults of 3.9": passing("tl.atomic_store(flag, 1)", "tl.atomic_poll(flag, 1)", "pass"),
    "a load of 3.9": passing("tl.atomic_store(flag, 1)", spin("tl.atomic_load(flag)"), "pass"),
}
WRONG = {
    "a barrier in one arm": passing(barrier=f"if FAST:\n    {BARRIER}"),
    "a barrier on some trips": passing(barrier=f"{BARRIER}\n{TRIPS}    if i % 2 == 0:\n        {BARRIER}"),
    "the last trip's write": passing(f"for i in range(n):\n    {SIGNAL}\n    tl.store(data + cols, i)"),
    "an order that a flag picks": passing(PICKED),
    "an order that a launch picks": passing(PICKED, rest=LAUNCH.format("peer", True)),
    "an unknown order": passing("tl.atomic_xchg(flag, 1, sem=FAST)"),
    "an unknown scope": passing("tl.atomic_xchg(flag, 1, scope=FAST)"),
    "a helper": passing(
        'send(flag, "relaxed")',
        rest="\n@triton.jit\ndef send(to, SEM: tl.constexpr):\n    tl.atomic_xchg(to, 1, sem=SEM)\n",
    ),
    "a fence within the block": passing(f"{FENCE.format('cta')}\n{RELAXED_SIGNAL}"),
    "an acquire by one thread": passing(wait=f"{RELAXED_WAIT}\n{WAIT}"),
    "an acquire on one path": passing(wait=f"{RELAXED_WAIT}\nif FAST:\n    {WAIT}\n{BARRIER}"),
    "offsets": passing(RELAXED_SIGNAL.replace("flag", "flag + n + 8"), spin("tl.atomic_add(flag + 8 + n, 0)")),
    "two names": passing('tl.atomic_add(peer, 1, sem="relaxed")', rest=LAUNCH.format("flag", True)),
    "a peer's scope": passing('tl.atomic_xchg(peer, 1, scope="sys")', spin("tl.atomic_add(flag, 0)")),
    "a relaxed store of 3.9": passing('tl.atomic_store(flag, 1, None, "relaxed")', "tl.atomic_poll(flag, 1)"),
    "a relaxed poll of 3.9": passing("tl.atomic_store(flag, 1)", 'tl.atomic_poll(flag, 1, "relaxed")'),
    "a plain store to a poll of 3.9": passing("tl.store(flag, 1)", "tl.atomic_poll(flag, 1)"),
    "a volatile load of a store of 3.9": passing("tl.atomic_store(flag, 1)", spin("tl.load(flag, volatile=True)")),
    "a tile of polls": passing("tl.atomic_store(flag, 1)", 'tl.atomic_poll(flag + cols, 1, sem="relaxed")'),
    "a relaxed load of 3.9": passing("tl.atomic_store(flag, 1)", spin('tl.atomic_load(flag, sem="relaxed")')),
}


@pytest.mark.parametrize("name", [*RIGHT, *WRONG])
def test_every_path_counts(name):
    assert_judged((RIGHT | WRONG)[name], name in RIGHT)


def test_a_patch_takes_system_scope_from_any_access_to_the_flag():
    text = passing('tl.atomic_xchg(flag, 1, sem="relaxed")', spin('tl.atomic_add(flag, 0, scope="sys")'))
    assert changed_lines(text, **RULES) == ['tl.atomic_xchg(flag, 1, sem="release", scope="sys")']


def test_a_helpers_scope_is_not_narrowed_for_its_other_callers():
    helper = "\n@triton.jit\ndef send(to, SCOPE: tl.constexpr):\n    tl.atomic_xchg(to, 1, scope=SCOPE)\n"
    assert changed_lines(passing('send(flag, "cta")', rest=helper), **RULES) == ['tl.atomic_xchg(to, 1, scope="sys")']


def test_two_kernels_are_paired_by_the_tensor_that_they_are_given():
    text = module(
        """
        @triton.jit
        def send(data, done):
            tl.store(data + tl.arange(0, 64), 1.0)
            tl.atomic_store(done, 1, sem="relaxed")

        @triton.jit
        def receive(data, arrived, out):
            tl.atomic_poll(arrived, 1)
            tl.store(out + tl.arange(0, 64), tl.load(data + tl.arange(0, 64)))

        def run(data, out):
            word = torch.zeros(1, dtype=torch.int32)
            send[(1,)](data, word)
            receive[(1,)](data, word, out)
        """
    )
    assert changed_lines(text, **RULES) == ['tl.atomic_store(done, 1, sem="release")']


@pytest.fixture
def read_ptx(tmp_path, monkeypatch):
    """Compiles a kernel, and checks the one signal and the one wait that are named."""
    triton = pytest.importorskip("triton")
    from patcher.verify.jobs import Buffer, Call
    from patcher.verify.worker.ahead_of_time import TARGETS, compile_for

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "0")

    def read(text, signal, wait):
        (path := tmp_path / "litmus.py").write_text(text)
        spec = importlib.util.spec_from_file_location("litmus", path)
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
        buffers = dict.fromkeys(("data", "flag", "out", "peer"), Buffer("int32"))
        call = Call(grid=(2,), scalars={"n": 3, "FAST": False}, options={})
        ptx = compile_for(TARGETS["sm_90"], loaded.kernel, call, buffers).asm["ptx"]
        lifted = Lifted({"litmus": text}, "litmus", "kernel", str(tmp_path))
        for ordering in (Ordering(signal, False, True, True), Ordering(wait, True, False, False)):
            assert check_ptx(ptx, ordering, lifted)

    read.is_39 = hasattr(triton.language, "atomic_poll")
    return read


def test_a_right_kernel_passes_the_ptx_check(read_ptx):
    read_ptx(passing(), SIGNAL, WAIT)


def test_fences_beside_relaxed_atomics_pass_the_ptx_check(read_ptx):
    read_ptx(RIGHT["fences beside relaxed atomics"], RELAXED_SIGNAL, WAIT.replace("acquire", "relaxed"))


@pytest.mark.parametrize(
    ("old", "new", "lack"),
    [
        ('"release"', '"relaxed"', "release"),
        ('"acquire"', '"relaxed"', "acquire"),
        ('"release", scope="gpu"', '"release", scope="cta"', "a scope"),
        ('"acquire", scope="gpu"', '"acquire", scope="cta"', "a scope"),
        (f"        {BARRIER}\n", "", "a barrier before"),
    ],
)
def test_each_missing_link_is_restored_and_fails_the_ptx_check(read_ptx, old, new, lack):
    broken = passing().replace(old, new)
    assert patched(broken, **RULES)["kernel.py"].decode() == passing()
    if "barrier" in lack and read_ptx.is_39:
        pytest.skip("3.9 adds this barrier itself")
    with pytest.raises(Rejected, match=f"lacks {lack}"):
        read_ptx(broken, SIGNAL.replace(old, new), WAIT.replace(old, new))


@pytest.mark.parametrize("poll", ["tl.atomic_poll(flag, 1, sem='acquire')", "tl.atomic_load(flag, sem='acquire')"])
def test_the_fences_of_39_are_a_release_and_an_acquire(read_ptx, poll):
    if not read_ptx.is_39:
        pytest.skip("needs Triton 3.9")
    store = "tl.atomic_store(flag, 1, sem='release')"
    text = passing(store, poll if "poll" in poll else spin(poll), "pass")
    read_ptx(text, store, poll)
    for order in ("release", "acquire"):
        with pytest.raises(Rejected, match=f"lacks {order}"):
            read_ptx(*(part.replace(order, "relaxed") for part in (text, store, poll)))
