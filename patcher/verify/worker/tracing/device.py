"""Answering what a library asks about its GPU, as an H100 would."""

import contextlib
import functools
import mmap
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.testing
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from patcher.verify.worker.tracing.stops import CallsExtension
from patcher.verify.worker.tracing.tensors import GPU

_MEMORY = 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=_MEMORY,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)
_TRITONS_PROPERTIES = {"max_shared_mem": 232448, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}
_RUNS_ON_GPU = re.compile(rb"libtorch|libcuda|libamdhip")


def _answer(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


class _Idle(contextlib.AbstractContextManager["_Idle"]):
    """A stream or an event, with never anything to wait for."""

    cuda_stream, device = 0, GPU
    synchronize = record = wait = wait_stream = wait_event = __exit__ = __init__ = _answer(None)
    query, is_capturing, elapsed_time = _answer(True), _answer(False), _answer(1.0)

    def record_event(self, *_: object) -> "_Idle":
        return self


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """On the host, where the values of small tensors are drawn."""

    def __new__(cls, device: object = None) -> Any:
        return super().__new__(cls)


def _once(function: Callable[[], object], *_: object, quantiles: Any = None, **__: object) -> object:
    """In place of a benchmark."""
    function()
    return [1.0] * len(quantiles) if quantiles else 1.0


def _uncompiled(function: object = None, **_: object) -> object:
    return _uncompiled if function is None else function


def install() -> None:
    _pretend_in_torch()
    _pretend_in_triton()
    _watch_extensions()


def _pretend_in_torch() -> None:
    answers = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize", "set_stream", "set_rng_state"), None),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated"), None),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
        **dict.fromkeys(("current_device_index", "initial_seed"), 0),
        "set_device_index": None,
        "device_index": _Idle(),
        "current_accelerator": torch.device("cuda"),
        "memory_summary": "",
        "device_count": 1,
        "is_current_stream_capturing": False,
        "get_device_name": _PROPERTIES.name,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_properties": _PROPERTIES,
        "get_rng_state": torch.get_rng_state(),
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_stats": defaultdict(int),
    }
    functions = {name: _answer(value) for name, value in answers.items()}
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
        vars(module).update({name: function for name, function in functions.items() if hasattr(module, name)})
    vars(torch.cuda).update(Stream=_Idle, Event=_Idle, default_generators=(torch.Generator(),))
    vars(torch.cuda.nvtx).update(dict.fromkeys(("range_push", "range_pop", "mark"), _answer(0)))
    vars(torch._C).update(_cuda_getCurrentRawStream=_answer(0))
    vars(torch.library).update(wrap_triton=_uncompiled)
    vars(torch.version).update(cuda=torch.version.cuda or "12.8", hip=None)
    vars(torch).update(Generator=_Generator, compile=_uncompiled)


def _pretend_in_triton() -> None:
    driver = SimpleNamespace(
        get_current_target=_answer(GPUTarget("cuda", 90, 32)),
        get_current_device=_answer(0),
        get_current_stream=_answer(0),
        get_device_capability=torch.cuda.get_device_capability,
        get_active_torch_device=_answer(GPU),
        get_device_interface=_answer(torch.cuda),
        get_benchmarker=_answer(_once),
        utils=SimpleNamespace(get_device_properties=_answer(_TRITONS_PROPERTIES)),
    )
    triton.runtime.driver.set_active(driver)
    for name, backend in triton.backends.backends.items():
        backend.driver.is_active = staticmethod(_answer(name == "nvidia"))
    vars(triton.testing).update(do_bench=_once, do_bench_cudagraph=_once)


def _watch_extensions() -> None:
    """One that is handed a tensor with no memory would crash, or worse, seem to work."""
    exec_module = ExtensionFileLoader.exec_module

    def guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves((args, keywords))):
                raise CallsExtension(name)
            return function(*args, **keywords)

        return call

    def execute(loader: ExtensionFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        if module.__name__.partition(".")[0] in ("torch", "triton", *sys.stdlib_module_names):
            return
        with open(loader.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            runs_on_gpu = _RUNS_ON_GPU.search(data) is not None
        for name, value in list(vars(module).items()) if runs_on_gpu else ():
            if isinstance(value, BuiltinFunctionType):
                setattr(module, name, guarded(f"{module.__name__}.{name}", value))

    ExtensionFileLoader.exec_module = execute  # type: ignore[method-assign, assignment]
