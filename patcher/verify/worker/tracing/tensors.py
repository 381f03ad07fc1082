"""Making meta tensors pass for tensors on a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

from patcher.verify.worker.tracing.stops import NeedsData, UnknownFloat
from patcher.verify.worker.tracing.values import CPU, META, Values, unobserved

GPU = torch.device("cuda", 0)
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_meta": False}
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_GPU_KEYS = ("CUDA", "CompositeExplicitAutograd")
# Autocast acts on the dispatch key of real GPU tensors. These are the operations whose dtype it changes most often.
_IN_LOW_PRECISION = frozenset(
    {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
    | {"conv1d", "conv2d", "conv3d"}
)
_IN_FLOAT32 = frozenset(
    {"exp", "log", "pow", "__pow__", "rsqrt", "softplus", "softmax", "log_softmax", "sum", "cumsum", "norm"}
    | {"layer_norm", "group_norm", "normalize", "cross_entropy", "nll_loss", "kl_div", "mse_loss"}
)


def _translated(device: object) -> object:
    is_gpu = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
    return META if is_gpu or type(device) is int else device


class AsIfOnGpu(TorchFunctionMode):
    """Torch's own Python runs with this mode off, and so sees meta tensors as they are."""

    def __init__(self, values: Values) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = values
        self._addresses: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._next_address = 2**40

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, name = dict(kwargs or {}), getattr(func, "__name__", "")
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            return _PROPERTIES[attribute] if attribute in _PROPERTIES and args[0].is_meta else func(*args)
        if func is torch.device or name == "device":
            return func(*args, **keywords)
        if first is not None and first.is_meta and (read := getattr(self, f"_read_{name.strip('_')}", None)):
            return read(first)
        if "device" in keywords:
            keywords["device"] = _translated(keywords["device"])
        if first is not None and name in ("cuda", "pin_memory"):
            return first.to(META) if name == "cuda" else first
        if name in ("to", "_parse_to"):
            args = [arg if isinstance(arg, bool) else _translated(arg) for arg in args]
        if name in _FROM_DATA and keywords.get("device", first.device if first is not None else CPU) == META:
            needs_grad = keywords.pop("requires_grad", False)
            made = func(*args, **keywords | {"device": CPU}).to(META)
            return made.requires_grad_() if needs_grad else made
        if (name in _IN_LOW_PRECISION or name in _IN_FLOAT32) and torch.is_autocast_enabled():
            dtype = torch.float32 if name in _IN_FLOAT32 else torch.get_autocast_dtype("cuda")
            args, keywords = tree_map_only(torch.Tensor, functools.partial(_autocast, dtype), (args, keywords))
        return func(*args, **keywords)

    def _known(self, tensor: torch.Tensor, use: str) -> torch.Tensor:
        if (real := self._values.real(tensor)) is None:
            raise NeedsData(use)
        return real

    def _read_item(self, tensor: torch.Tensor) -> object:
        is_loss = tensor.is_floating_point() and self._values.real(tensor) is None
        return UnknownFloat() if is_loss else self._known(tensor, ".item()").item()

    def _read_tolist(self, tensor: torch.Tensor) -> object:
        return self._known(tensor, ".tolist()").tolist()

    def _read_numpy(self, tensor: torch.Tensor) -> object:
        return self._known(tensor, ".numpy()").numpy()

    def _read_repr(self, tensor: torch.Tensor) -> str:
        return f"tensor(..., size={tuple(tensor.shape)})"

    def _read_format(self, tensor: torch.Tensor) -> str:
        return self._read_repr(tensor)

    def _read_get_device(self, _: torch.Tensor) -> int:
        return 0

    def _read_record_stream(self, _: torch.Tensor) -> None:
        return None

    def _read_data_ptr(self, tensor: torch.Tensor) -> int:
        """Launchers test it for alignment and for aliasing."""
        with unobserved():
            storage = tensor.untyped_storage()
        if storage not in self._addresses:
            self._addresses[storage] = self._next_address
            self._next_address += (storage.nbytes() // 512 + 1) * 512
        return self._addresses[storage] + int(tensor.storage_offset()) * tensor.element_size()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For the user's code that torch calls back: a backward pass, or a custom operator."""
        with contextlib.nullcontext() if self in _get_current_function_mode_stack() else self:  # type: ignore[no-untyped-call]
            yield


def _autocast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    is_eligible = tensor.is_meta and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def install(values: Values) -> AsIfOnGpu:
    mode = AsIfOnGpu(values)
    register, start_context = torch.library.Library.impl, torch.utils._device.DeviceContext.__init__

    def noted(library: Any, name: Any, function: Any, dispatch_key: str = "", **keywords: Any) -> Any:
        if isinstance(name, str) and library.ns != "aten" and function is not torch.library.fallthrough_kernel:
            key = dispatch_key or library.dispatch_key
            if key in (*_GPU_KEYS, "", "CompositeImplicitAutograd"):
                function = mode.resumed()(function)
            if key in _GPU_KEYS:
                values.operators[f"{library.ns}::{name.rpartition(':')[2].partition('.')[0]}"] = function
        return register(library, name, function, dispatch_key, **keywords)

    replacements: list[tuple[object, str, Callable[..., Any]]] = [
        (torch.library.Library, "impl", noted),
        (torch.utils._device.DeviceContext, "__init__", lambda own, device: start_context(own, _translated(device))),
        (torch.autograd, "_engine_run_backward", mode.resumed()(torch.autograd.graph._engine_run_backward)),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    torch.autograd.set_multithreading_enabled(False)
    return mode
