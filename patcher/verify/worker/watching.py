"""Writes down the launches of the command that `kpatch diagnose` runs. `hooks.py` loads it, with no kpatch at hand.

A thread's launch is in its `.last` file before it starts, so an abort loses nothing. Those that have ended go to the
process's `.journal` if they raised an error, or show something that the earlier ones did not.
"""

import base64
import contextlib
import ctypes
import functools
import inspect
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

MAX_COPIED = 2**14
"""An integer tensor that spans no more elements than this is kept whole."""
MAX_SCANNED = 2**26
MAX_SHAPES = 32
MAX_ENTRIES = 128
MAX_ERRORS = 4
MAX_JOURNAL_BYTES = 2**26
RUNNING, ENDED = b"R", b"E"
_INDEX_TYPES = ("int16", "int32", "int64")
_INTEGERS = (*_INDEX_TYPES, "int8", "uint8", "bool")
_WRITING = ("scatter{}.src", "scatter{}.value", "scatter_add{}", "scatter_reduce{}.two", "index_add{}", "index_copy{}")
# Each operation with the argument that is indexed, and the one that holds the indices.
_OPERATIONS = {
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), ("weight", "indices")),
    **dict.fromkeys(("index.Tensor", "_index_put_impl_"), ("self", "indices")),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), ("self", "target")),
    **dict.fromkeys(("index_select", "gather", "take", "index_fill_.int_Scalar"), ("self", "index")),
    **{name.format(in_place): ("self", "index") for name in _WRITING for in_place in ("", "_")},
}
_COUNT_FROM_END = ("index", "_index_put_impl_", "take", "index_fill_")
Entry = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._thread = threading.local()
        self._launches = self._bytes = 0
        self._reached: dict[tuple[object, ...], dict[str, int]] = {}
        self._counts: Counter[object] = Counter()

    @property
    def busy(self) -> bool:
        return getattr(self._thread, "busy", False)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """What a launch does on the way, such as the `index_select` of an embedding, is no launch of its own."""
        self._thread.busy = True
        try:
            yield
        finally:
            self._thread.busy = False

    @contextlib.contextmanager
    def running(self, launch: Entry) -> Iterator[None]:
        self._launches += 1
        launch |= {"process": os.getpid(), "number": self._launches}
        if not hasattr(self._thread, "file"):
            self._thread.file = (self._folder / f"{os.getpid()}-{threading.get_ident()}.last").open("wb", 0)
        self._write_last(RUNNING + json.dumps(launch).encode() + b"\n")
        try:
            yield
        except Exception as error:
            kind = (launch["kernel"], type(error))
            self._counts[kind] += 1
            if self._counts[kind] <= MAX_ERRORS:
                self._append({**launch, "error": str(error).strip()[:1000] or type(error).__name__})
            self._write_last(ENDED)
            raise
        if self._is_news(launch):
            self._append(launch)
        self._write_last(ENDED)

    def remark(self, text: str) -> None:
        self._counts[text] += 1
        if self._counts[text] == 1:
            self._append({"remark": text})

    def _write_last(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._thread.file.fileno(), data, 0)

    def _append(self, entry: Entry) -> None:
        with contextlib.suppress(OSError), (self._folder / f"{os.getpid()}.journal").open("ab") as file:
            self._bytes += file.write(json.dumps(entry).encode() + b"\n")

    def _is_news(self, launch: Entry) -> bool:
        """A kernel's first few shapes are, and so is a launch that is larger, or has indices that reach further."""
        kernel, tensors = (launch["kernel"], launch.get("path")), launch["tensors"]
        if "grid" not in launch:
            self._counts[kernel, "bad_index" in launch] += 1
            return self._counts[kernel, "bad_index" in launch] == 1
        scalars = [value for value in launch["scalars"].values() if not isinstance(value, float)]
        layouts = [(t["dtype"], t["shape"], t["strides"], t["after"]) for t in tensors.values()]
        shape: tuple[object, ...] = (kernel, repr((launch["site"], launch["grid"], scalars, layouts)))
        if shape not in self._reached and self._counts[kernel, "shapes"] >= MAX_SHAPES:
            self.remark(f"{launch['kernel']} had over {MAX_SHAPES} launch shapes; of the later ones, the largest count")
            shape = kernel
        reach = {f"grid {axis}": size for axis, size in enumerate(launch["grid"])}
        for name, tensor in tensors.items():
            reach[name] = tensor["after"]
            if "least" in tensor:
                reach |= {f"{name} -": -tensor["least"]["value"], f"{name} +": tensor["greatest"]["value"]}
        self._counts[kernel, "shapes"] += shape not in self._reached
        reached = self._reached.setdefault(shape, {})
        further = [name for name, size in reach.items() if name not in reached or size > reached[name]]
        if further and (self._counts[kernel] >= MAX_ENTRIES or self._bytes > MAX_JOURNAL_BYTES):
            self.remark(f"{launch['kernel']} kept growing; of its later launches, those that doubled in size count")
            further = [name for name in further if reach[name] > 2 * max(reached.get(name, 0), 0)]
        reached |= {name: reach[name] for name in further}
        self._counts[kernel] += bool(further)
        return bool(further)


class Watcher:
    def __init__(self, folder: Path, plain: Callable[[Any], Any]) -> None:
        self._journal, self._plain = Journal(folder), plain
        self._library: Any = None
        self.watch = self._watch
        (folder / "python").touch()

    def on_jit(self, jit: ModuleType) -> None:
        run = jit.JITFunction.run

        @functools.wraps(run)
        def watched_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            launch = functools.partial(run, kernel, *args, grid=grid, warmup=warmup, **keywords)
            return launch() if warmup else self.watch(launch, self._kernel, kernel.fn, grid, args, keywords, False)

        jit.JITFunction.run = watched_run

    def on_interpreter(self, interpreter: ModuleType) -> None:
        call = interpreter.GridExecutor.__call__

        def watched_call(executor: Any, *args: Any, **keywords: Any) -> Any:
            launch = functools.partial(call, executor, *args, **keywords)
            return self.watch(launch, self._kernel, executor.fn, executor.grid, args, keywords, True)

        interpreter.GridExecutor.__call__ = watched_call

    def on_torch(self, torch: ModuleType) -> None:
        """Every call passes the dispatcher's BackendSelect key, from any thread and from C++, and these leave it free.

        Replacing `torch.embedding` would break TorchScript, and a dispatch mode would slow every other operation.
        """
        for name in _OPERATIONS:
            try:
                self._library = self._library or torch.library.Library("aten", "IMPL")
                self._library.impl(name, self._operation_kernel(torch, name), "BackendSelect", with_keyset=True)
            except (AttributeError, RuntimeError, TypeError):
                self._journal.remark(f"the index operations of torch {torch.__version__} could not all be watched")

    def on_dynamo(self, dynamo: ModuleType) -> None:
        """Between its graphs, `torch.compile` would try to compile this code."""
        self.watch = dynamo.disable(self._watch)
        for method in (self.on_jit, self.on_interpreter, self._operation_kernel):
            for code in filter(inspect.iscode, method.__code__.co_consts):
                dynamo.eval_frame.skip_code(code)

    def _operation_kernel(self, torch: ModuleType, name: str) -> Callable[..., Any]:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
        names, key = [argument.name for argument in operation._schema.arguments], torch._C.DispatchKey.BackendSelect

        def watched_operation(keys: Any, *args: Any, **keywords: Any) -> Any:
            launch = functools.partial(operation.redispatch, keys.remove(key), *args, **keywords)
            return self.watch(launch, self._operation, name, dict(zip(names, args, strict=False)) | keywords)

        return watched_operation

    def _watch(self, launch: Callable[[], Any], describe: Callable[..., Entry], *details: Any) -> Any:
        torch: Any = sys.modules.get("torch")
        if torch is None or self._journal.busy or torch.compiler.is_compiling():
            return launch()
        on_gpu = torch.cuda.is_initialized()
        captured = on_gpu and torch.cuda.is_current_stream_capturing()
        wait = torch.cuda.current_stream().synchronize if on_gpu and not captured else lambda: None
        # An error that is raised here comes from earlier work, and must not be put down to this launch.
        wait()
        with self._journal.claimed():
            try:
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    entry = describe(torch, not captured, *details) | {"site": self._site()}
            except Exception as error:
                self._journal.remark(f"a launch could not be read ({type(error).__name__})")
                entry = None
            if captured:
                self._journal.remark("replays of CUDA graphs were not watched")
            with self._journal.running(entry) if entry else contextlib.nullcontext():
                result = launch()
                wait()
        return result

    def _site(self) -> tuple[str, int] | None:
        frame: FrameType | None = sys._getframe()
        while frame:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in ("torch", "triton", __name__):
                return _real(frame.f_code.co_filename), frame.f_lineno
            frame = frame.f_back
        return None

    def _kernel(
        self, torch: Any, read: bool, function: Any, grid: Any, args: Any, keywords: Entry, interpreted: bool
    ) -> Entry:
        given = arguments(function, args, keywords)

        def known(tensor: Any) -> Entry:
            return contents(torch, tensor) if read else {}

        return launch_entry(function, extents(grid, given), given, self._plain, known) | {"interpreted": interpreted}

    def _operation(self, torch: Any, read: bool, name: str, given: Entry) -> Entry:
        (table, argument), name = _OPERATIONS[name], name.partition(".")[0]
        tensors = {key: _layout(value) for key, value in given.items() if isinstance(value, torch.Tensor)}
        scalars = {key: value for key, value in given.items() if isinstance(value, int)}
        launch = {"kernel": f"aten::{name}", "scalars": scalars, "tensors": tensors}
        for label, indices, size in _indexed(name, given[table], argument, given):
            tensors[label] = _layout(indices)
            if not read or not _has_data(indices):
                continue
            if argument == "target":
                indices = indices.masked_fill(indices == given["ignore_index"], 0)
            tensors[label] |= (ends := _extremes(torch, indices))
            least = -size if name in _COUNT_FROM_END else 0
            for end in ends.values():
                if not least <= end["value"] < size:
                    launch["bad_index"] = {"argument": label, "table": table, "valid": [least, size - 1], **end}
        return launch


def arguments(function: Any, args: Any, keywords: Entry) -> Entry:
    parameters = _parameters(function)
    given = {name: keywords.get(name, parameter.default) for name, parameter in parameters.items()}
    return given | dict(zip(parameters, args, strict=False))


def extents(grid: Any, given: Entry) -> list[int]:
    return [*map(int, grid(given) if callable(grid) else grid), 1, 1][:3]


def launch_entry(
    function: Any, grid: list[int], given: Entry, plain: Callable[[Any], Any], known: Callable[[Any], Entry]
) -> Entry:
    """`known` gives what there is to say of a tensor's contents."""
    tensors = {name: value for name, value in given.items() if isinstance(value, sys.modules["torch"].Tensor)}
    scalars = {}
    for name in (name for name in given if name not in tensors):
        with contextlib.suppress(TypeError):
            scalars[name] = plain(given[name])
    return {
        "kernel": function.__code__.co_name,
        "path": _real(function.__code__.co_filename),
        "line": function.__code__.co_firstlineno,
        "grid": grid,
        "scalars": scalars,
        "tensors": {name: _layout(tensor) | known(tensor) for name, tensor in tensors.items()},
    }


def _indexed(name: str, table: Any, argument: str, given: Entry) -> Iterator[tuple[str, Any, int]]:
    """Each tensor of indices, with the size of what it indexes."""
    indices, shape = given[argument], table.shape or (1,)
    if isinstance(indices, list | tuple):
        axis = 0
        for place, part in enumerate(indices):
            is_mask = part is not None and _dtype(part) not in _INDEX_TYPES
            if part is not None and not is_mask:
                yield f"{argument}[{place}]", part, shape[axis]
            axis += part.dim() if is_mask else 1
    else:
        axis = min(1, len(shape) - 1) if argument == "target" else given.get("dim", 0)
        yield argument, indices, table.numel() if name == "take" else shape[axis]


_real = functools.cache(os.path.realpath)


@functools.lru_cache(maxsize=4096)
def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _layout(tensor: Any) -> Entry:
    storage, start = tensor.untyped_storage(), tensor.storage_offset()
    return {
        "dtype": _dtype(tensor),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "before": start,
        "after": storage.nbytes() // tensor.element_size() - start,
        "storage": storage._cdata,
    }


def _has_data(tensor: Any) -> bool:
    return bool(tensor.numel() and tensor.untyped_storage().device.type != "meta" and tensor.data_ptr())


def contents(torch: Any, tensor: Any) -> Entry:
    if _dtype(tensor) not in _INTEGERS or not _has_data(tensor):
        return {}
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span > MAX_COPIED:
        return _extremes(torch, tensor) if _dtype(tensor) in _INDEX_TYPES and tensor.numel() <= MAX_SCANNED else {}
    copy = tensor.as_strided((span,), (1,)).cpu()
    data = base64.b64encode(ctypes.string_at(copy.data_ptr(), span * copy.element_size())).decode()
    return {"data": data, **_extremes(torch, copy.as_strided(tensor.shape, tensor.stride()).long())}


def _extremes(torch: Any, tensor: Any) -> Entry:
    flat = tensor.reshape(-1)
    low, low_at, high, high_at = torch.stack([part.long() for part in (*flat.min(0), *flat.max(0))]).tolist()
    return {
        "least": {"value": low, "position": _position(low_at, tensor.shape)},
        "greatest": {"value": high, "position": _position(high_at, tensor.shape)},
    }


def _position(index: int, shape: tuple[int, ...]) -> list[int]:
    position: list[int] = []
    for size in reversed(shape):
        index, place = divmod(index, size)
        position.insert(0, place)
    return position


def install(folder: Path, after_import: Callable[[str, Any], None], plain: Callable[[Any], Any]) -> None:
    watcher = Watcher(folder, plain)
    after_import("triton.runtime.jit", watcher.on_jit)
    after_import("triton.runtime.interpreter", watcher.on_interpreter)
    after_import("torch", watcher.on_torch)
    after_import("torch._dynamo", watcher.on_dynamo)
