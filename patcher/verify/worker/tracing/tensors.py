"""Making meta tensors pass for tensors on a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from patcher.verify.worker.tracing.stops import NeedsData, Stop
from patcher.verify.worker.tracing.unknown import Unknown, UnknownFloat
from patcher.verify.worker.tracing.values import CPU, META, Values, unobserved

GPU = torch.device("cuda", 0)
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_meta": False}
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_COMPARISONS = ("allclose", "equal")
_READS = frozenset(
    {"item", "tolist", "numpy", "get_device", "record_stream", "data_ptr"}
    | {"__bool__", "__int__", "__float__", "__repr__", "__format__"}
)
_MAX_LISTED = 1024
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


class AsIfOnGpu(TorchFunctionMode):  # type: ignore[misc]
    """Torch's own Python runs with this mode off, and so sees meta tensors as they are."""

    def __init__(self, values: Values) -> None:
        super().__init__()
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
        if first is not None and first.is_meta and name in _READS:
            return getattr(self, f"_read_{name.strip('_')}")(first)
        if first is not None and first.is_meta and name == "type" and len(args) == 1 and not keywords:
            return func(first).replace(".meta.", ".cuda.")
        if name == "__set__" and func.__self__.__name__ == "data" and args[0].is_meta != args[1].is_meta:
            return torch._C._swap_tensor_impl(args[0], args[1].detach().requires_grad_(args[0].requires_grad))
        if first is not None and first.is_meta and name in ("__getitem__", "__setitem__"):
            args = (first, _listed_on_host(args[1]), *(_on_host(value, first.dtype) for value in args[2:]))
        keywords.pop("pin_memory", None)
        return self._compute(func, name, args, keywords)

    def _compute(self, func: Any, name: str, args: Any, keywords: dict[str, Any]) -> Any:
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name in _COMPARISONS and any(self._values.real(side) is None for side in args[:2]):
            return Unknown()
        if any(type(leaf) is Unknown for leaf in tree_leaves((args, keywords))):
            raise NeedsData(".item()")
        if "device" in keywords:
            keywords["device"] = _translated(keywords["device"])
        if first is not None and name in ("cuda", "pin_memory"):
            return first.to(META) if name == "cuda" else first
        if name in ("to", "_parse_to"):
            args = [arg if isinstance(arg, bool) else _translated(arg) for arg in args]
        if name in _FROM_DATA and args and isinstance(args[-1], list | tuple):
            args = (*args[:-1], tree_map_only(torch.Tensor, lambda part: self._known(part, name), args[-1]))
        if name in _FROM_DATA and keywords.get("device", first.device if first is not None else CPU) == META:
            needs_grad = keywords.pop("requires_grad", False)
            made = func(*args, **keywords | {"device": CPU}).to(META)
            return made.requires_grad_() if needs_grad else made
        is_typed = any(keywords.get(own) is not None for own in ("out", "out_dtype", "dtype"))
        if (name in _IN_LOW_PRECISION or name in _IN_FLOAT32) and not is_typed and torch.is_autocast_enabled():
            dtype = torch.float32 if name in _IN_FLOAT32 else torch.get_autocast_dtype("cuda")
            args, keywords = tree_map_only(torch.Tensor, functools.partial(_autocast, dtype), (args, keywords))
        result = func(*args, **keywords)
        if any(isinstance(leaf, UnknownFloat) for leaf in tree_leaves((args, keywords))):
            return tree_map_only(torch.Tensor, self._without_values, result)
        return result

    def _without_values(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            raise NeedsData(".item()")
        self._values.forget(tensor)
        return tensor

    def _known(self, tensor: torch.Tensor, use: str) -> torch.Tensor:
        if (real := self._values.real(tensor)) is None:
            raise NeedsData(use)
        return real

    def _read_item(self, tensor: torch.Tensor) -> Any:
        if (real := self._values.real(tensor)) is not None:
            return real.item()
        return UnknownFloat() if tensor.is_floating_point() else Unknown()

    def _read_bool(self, tensor: torch.Tensor) -> bool:
        return bool(self._read_item(tensor))

    def _read_int(self, tensor: torch.Tensor) -> int:
        return int(self._read_item(tensor))

    def _read_float(self, tensor: torch.Tensor) -> float:
        return float(self._read_item(tensor))

    def _read_tolist(self, tensor: torch.Tensor) -> object:
        if self._values.real(tensor) is None and tensor.numel() <= _MAX_LISTED:
            return [self._read_tolist(part) for part in tensor.unbind()] if tensor.dim() else self._read_item(tensor)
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
        return self._addresses[storage] + int(tensor.storage_offset() * tensor.element_size())

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For the user's code that torch calls back: a backward pass, or a custom operator."""
        with contextlib.nullcontext() if self in _get_current_function_mode_stack() else self:
            yield


def _listed_on_host(index: object) -> object:
    """Indexing would make meta tensors of its lists and numbers, behind the back of `Values`."""
    if isinstance(index, tuple):
        return tuple(map(_listed_on_host, index))
    is_flat = isinstance(index, list) and index and all(isinstance(part, int) for part in index)
    return torch.tensor(index, device=CPU) if is_flat else index


def _on_host(value: object, dtype: torch.dtype) -> object:
    return torch.tensor(value, dtype=dtype, device=CPU) if type(value) in (bool, int, float) else value


def _autocast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    is_eligible = tensor.is_meta and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _truncated_normal(tensor: torch.Tensor, mean: float, std: float, low: float, high: float, **_: object) -> object:
    with torch.no_grad():
        return tensor.normal_(mean, std).clamp_(low, high)


def install(values: Values) -> AsIfOnGpu:
    mode = AsIfOnGpu(values)
    register, start_context = torch.library.Library.impl, torch.utils._device.DeviceContext.__init__

    def noted(library: Any, name: Any, function: Any, dispatch_key: str = "", **keywords: Any) -> Any:
        is_torchs = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
        if library.ns == "aten" and (dispatch_key or library.dispatch_key) == "CUDA" and not is_torchs:
            raise Stop(f"it replaces torch's own operator {name}, which is not followed; call the replacement itself")
        if isinstance(name, str) and library.ns != "aten" and function is not torch.library.fallthrough_kernel:
            key = dispatch_key or library.dispatch_key
            if key in (*_GPU_KEYS, "", "CompositeImplicitAutograd"):
                function = mode.resumed()(function)
            if key in _GPU_KEYS:
                values.operators[f"{library.ns}::{name.rpartition(':')[2].partition('.')[0]}"] = function
        return register(library, name, function, dispatch_key, **keywords)

    def compared(check: Callable[..., None]) -> Callable[..., None]:
        def where_known(*args: Any, **keywords: Any) -> None:
            sides = [leaf for leaf in tree_leaves((args, keywords)) if isinstance(leaf, torch.Tensor | Unknown)]
            if all(not isinstance(side, Unknown) and values.real(side) is not None for side in sides):
                own_args, own = tree_map_only(torch.Tensor, values.real, (args, keywords))
                check(*own_args, **own)

        return where_known

    replacements: list[tuple[object, str, Callable[..., Any]]] = [
        (torch.library.Library, "impl", noted),
        # In inference mode, composite operations would reach `Values` whole.
        (torch._C, "_InferenceMode", lambda is_on: torch.no_grad() if is_on else torch.enable_grad()),
        # Torch's own draws again until every value is inside the bounds.
        (torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal),
        (torch.testing, "assert_close", compared(torch.testing.assert_close)),
        (torch.utils._device.DeviceContext, "__init__", lambda own, device: start_context(own, _translated(device))),
        (torch.autograd, "_engine_run_backward", mode.resumed()(torch.autograd.graph._engine_run_backward)),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    torch.autograd.set_multithreading_enabled(False)
    return mode
