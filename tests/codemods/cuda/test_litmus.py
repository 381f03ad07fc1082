"""Message passing between two blocks, by order, scope and barrier, with the verdicts of the PTX memory model.

A read is sure to see a write if a barrier, a release pattern, an acquire pattern and a barrier lie between them, and
every fence and access of the two patterns has a scope that holds both blocks.
"""

import itertools

import pytest

from tests.codemods.cuda.snippets import ATOMICS, each, findings, flag_kernel, reasons, texts

BARRIER, FENCE, SYSTEM = "__syncthreads();", "__threadfence();", "__threadfence_system();"
SIGNAL, WAIT = "atomicExch(flag, 1);", "while (!atomicAdd(flag, 0)) {}"
REF = "cuda::atomic_ref<int, cuda::thread_scope_device>(*flag)"


def passing(signal=SIGNAL, wait=WAIT, *, before=BARRIER, release=FENCE, acquire=FENCE, after=BARRIER, above=""):
    text = f"""{above}
__global__ void kernel(int* out, int* data, int* flag, int n) {{
  if (blockIdx.x == 0) {{
    data[threadIdx.x] = 1;
    {before}
    if (threadIdx.x == 0) {{
      {release}
      {signal}
    }}
  }} else {{
    if (threadIdx.x == 0) {{
      {wait}
      {acquire}
    }}
    {after}
    out[threadIdx.x] = data[threadIdx.x];
  }}
}}
void run(int* out, int* data, int* flag, int n) {{ kernel<<<2, 256>>>(out, data, flag, n); }}
"""
    return "".join(line for line in text.splitlines(keepends=True) if line.strip())


def in_ptx(store, load, scope):
    poll = f'asm volatile("ld.{load}.{scope}.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");'
    signal = f'asm volatile("st.{store}.{scope}.u32 [%0], 1;" :: "l"(flag) : "memory");'
    return signal, f"int seen; do {{ {poll} }} while (!seen);"


def by_ref(store, load, scope):
    ref = f"cuda::atomic_ref<int, cuda::thread_scope_{scope}>(*flag)"
    return f"{ref}.store(1, cuda::memory_order_{store});", f"while (!{ref}.load(cuda::memory_order_{load})) {{}}"


def by_wait(store, load, scope):
    ref = f"cuda::atomic_ref<int, cuda::thread_scope_{scope}>(*flag)"
    return by_ref(store, load, scope)[0], f"{ref}.wait(0, cuda::memory_order_{load});"


def in_hip(store, load, scope):
    signal = f"__hip_atomic_store(flag, 1, __ATOMIC_{store.upper()}, __HIP_MEMORY_SCOPE_{scope});"
    return signal, f"while (!__hip_atomic_load(flag, __ATOMIC_{load.upper()}, __HIP_MEMORY_SCOPE_{scope})) {{}}"


def in_clang(store, load, scope):
    signal = f"__scoped_atomic_store_n(flag, 1, __ATOMIC_{store.upper()}, __MEMORY_SCOPE_{scope});"
    return signal, f"while (!__scoped_atomic_load_n(flag, __ATOMIC_{load.upper()}, __MEMORY_SCOPE_{scope})) {{}}"


SCOPES = {
    in_ptx: ("cta", "cluster", "gpu", "sys"),
    by_ref: ("block", "device", "system"),
    by_wait: ("block", "device", "system"),
    in_hip: ("WORKGROUP", "AGENT", "SYSTEM"),
    in_clang: ("WRKGRP", "DEVICE", "SYSTEM"),
}


@pytest.mark.parametrize(("spell", "scope"), [(spell, scope) for spell, scopes in SCOPES.items() for scope in scopes])
def test_only_the_whole_chain_is_right_and_the_patch_completes_it(spell, scope):
    device, system = SCOPES[spell][-2:]
    right = passing(*spell("release", "acquire", system if scope == system else device), release="", acquire="")
    table = itertools.product(("relaxed", "release"), ("relaxed", "acquire"), ("", BARRIER), ("", BARRIER))
    for store, load, before, after in table:
        text = passing(*spell(store, load, scope), before=before, release="", acquire="", after=after)
        if text == right:
            assert findings(text, ATOMICS, possible=True) == []
        else:
            assert texts(text, ATOMICS) == [right]


RELAXED = {
    "atomics": (SIGNAL, WAIT, FENCE),
    "volatile": ("*(volatile int*)flag = 1;", "while (!*(volatile int*)flag) {}", FENCE),
    "uncached": ("__stwt(flag, 1);", "while (!__ldcv(flag)) {}", FENCE),
    "system atomics": ("atomicExch_system(flag, 1);", WAIT, SYSTEM),
    "a reset for the system": (SIGNAL, f"atomicAdd_system(flag, 0);\n      {WAIT}", SYSTEM),
    "an element of a row": ("atomicExch(flag + n, 1);", "while (!atomicAdd(flag + 5, 0)) {}", FENCE),
    "an offset in two steps": ("atomicExch(flag + 2 + 3, 1);", "while (!atomicAdd(flag + 5, 0)) {}", FENCE),
}


@each(RELAXED)
@pytest.mark.parametrize("link", ["before", "release", "acquire", "after"])
def test_any_one_missing_link_is_restored(case, link):
    signal, wait, fence = case
    links = {"release": fence, "acquire": fence}
    right = passing(signal, wait, **links)
    assert findings(right, ATOMICS, possible=True) == []
    assert texts(passing(signal, wait, **links | {link: ""}), ATOMICS) == [right]


# How many of the two protocols, for one GPU and for the system, each fence is enough for.
FENCES = {
    "__threadfence_block();": 0,
    'asm volatile("fence.acq_rel.cta;");': 0,
    'asm volatile("fence.acq_rel.cluster;");': 0,
    '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "workgroup");': 0,
    "cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_block);": 0,
    "cuda::atomic_thread_fence(cuda::memory_order_relaxed);": 0,
    "cuda::atomic_thread_fence(cuda::memory_order_acq_rel, scope_system);": 0,
    f"if (n) {SYSTEM}": 0,
    f"if (false) {SYSTEM}": 0,
    FENCE: 1,
    'asm volatile("membar.gl;");': 1,
    '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent");': 1,
    "const auto s = cuda::thread_scope_device; cuda::atomic_thread_fence(cuda::memory_order_acq_rel, s);": 1,
    SYSTEM: 2,
    'asm volatile("fence.sc.sys;");': 2,
    '__builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");': 2,
    "cuda::atomic_thread_fence(cuda::memory_order_acq_rel);": 2,
}


@pytest.mark.parametrize(("fence", "reach"), FENCES.items())
@pytest.mark.parametrize("link", ["release", "acquire"])
def test_a_fence_counts_as_far_as_its_scope_reaches(fence, reach, link):
    for needed, signal in enumerate((SIGNAL, "atomicExch_system(flag, 1);"), 1):
        text = passing(signal, **{"release": SYSTEM, "acquire": SYSTEM, link: fence})
        assert bool(findings(text, ATOMICS)) == (reach < needed)


def test_a_cluster_s_scope_is_enough_in_a_kernel_of_clusters():
    text = passing(*in_ptx("release", "acquire", "cluster"), release="", acquire="")
    assert findings(text.replace("void kernel", "void __cluster_dims__(2) kernel"), ATOMICS) == []


def test_a_scope_that_is_declared_elsewhere_is_not_widened():
    declared = "cuda::atomic_ref<int, cuda::thread_scope_block> ready(*flag);"
    (reason,) = reasons(passing(f"{declared} ready.store(1);"), ATOMICS)
    assert "where it is declared" in reason


@pytest.mark.parametrize(("safe", "count"), [("true", 0), ("false", 1)])
def test_a_template_s_flag_picks_the_order(safe, count):
    bodies = (
        f"{REF}.store(1, SAFE ? cuda::memory_order_release : cuda::memory_order_relaxed);",
        f"if constexpr (SAFE) {FENCE} {SIGNAL}",
        f"if constexpr (SAFE) {REF}.store(1); else {SIGNAL}",
    )
    for body in bodies:
        helper = f"template <bool SAFE> __device__ void post(int* flag) {{ {body} }}"
        assert len(findings(passing(f"post<{safe}>(flag);", release="", above=helper), ATOMICS)) == count


def test_each_instance_of_a_kernel_is_judged():
    text = passing(release=f"if (SAFE) {FENCE}", above="template <bool SAFE>")
    launches = "kernel<true><<<2, 256>>>(out, data, flag, n); kernel<false><<<"
    assert len(findings(text.replace("kernel<<<", launches), ATOMICS)) == 1


SKIPPED = {
    "on some trips": f"for (int i = 0; i < n; ++i) {{ data[i * 256 + threadIdx.x] = 1; if (i % 2) {BARRIER} }}",
    "by a continue": f"for (int i = 0; i < n; ++i) {{ data[threadIdx.x] = 1; if (i % 2) continue; {BARRIER} }}",
    "by a helper's return": "maybe(n);",
    "with a later write": f"if (n) {{ data[threadIdx.x] = 2; {BARRIER} }}",
}


@each(SKIPPED)
def test_a_barrier_that_a_path_skips_is_not_enough(case):
    helper = f"__device__ void maybe(int n) {{ if (n) return; {BARRIER} }}"
    right = passing(before=f"{case}\n    {BARRIER}", above=helper)
    assert texts(passing(before=case, above=helper), ATOMICS) == [right]


def rounds(first="", last=""):
    return (
        "__device__ void meet(int* flag) {\n"
        f"  if (threadIdx.x == 0) {{ {FENCE} atomicAdd(flag, 1); {WAIT} {FENCE} }}\n  {BARRIER}\n}}\n"
        "__global__ void kernel(int* out, int* data, int* flag, int n) {\n  for (int i = 0; i < 8; ++i) {\n"
        f"    {first}\n    data[threadIdx.x] = 1;\n    meet(flag);\n    out[0] = data[i];\n    {last}\n  }}\n}}\n"
    )


@pytest.mark.parametrize("leave", ["break", "continue"])
@pytest.mark.parametrize("place", ["first", "last"])
def test_a_barrier_goes_only_into_a_loop_that_threads_leave_together(leave, place):
    assert reasons(rounds(**{place: f"if (i >= n) {leave};"}), ATOMICS) == [None]
    (reason,) = reasons(rounds(**{place: f"if (i >= threadIdx.x) {leave};"}), ATOMICS)
    assert "not every thread" in reason


def test_no_barrier_goes_into_a_helper_that_part_of_a_block_calls_too():
    text = rounds() + "__global__ void other(int* count) { if (threadIdx.x < 7) meet(count); }\n"
    assert all("not every thread" in reason for reason in reasons(text, ATOMICS))


def test_a_peer_s_flag_is_paired_under_its_other_name():
    text = flag_kernel("atomicExch_system(out, 1);", WAIT)
    assert texts(text, ATOMICS) == [flag_kernel(f"{SYSTEM}\natomicExch_system(out, 1);", f"{WAIT}\n{SYSTEM}")]


@pytest.mark.parametrize("update", ["atomicAdd_system(out, data[1]);", "atomicAdd_system(out + data[1], 1);"])
def test_a_sum_or_a_histogram_is_not_taken_for_a_peer_s_flag(update):
    assert findings(flag_kernel(update, WAIT), ATOMICS) == []


def test_barriers_that_open_and_close_a_kernel_need_no_order():
    meet = "*(volatile int*)peer_flag = 1; while (!*(volatile int*)flag) {}"
    body = f"{meet}\nout[0] = data[0];\n{meet}"
    assert findings(f"__global__ void sum(int* out, int* data, int* flag, int* peer_flag) {{ {body} }}", ATOMICS) == []


def test_kernels_that_wait_for_each_other_are_paired():
    def stage(name, awaited, raised):
        wait = f"while (!atomicAdd({awaited}, 0)) {{}} {FENCE}"
        return (
            f"__global__ void {name}(int* data, int* full, int* empty) {{ {wait} ++*data; atomicExch({raised}, 1); }}\n"
        )

    assert len(findings(stage("fill", "empty", "full") + stage("drain", "full", "empty"), ATOMICS)) == 2
