"""Keeping the values of small tensors, such as `cu_seqlens`, beside the meta tensors that stand for them."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from patcher.verify.worker.tracing.stops import CallsExtension, NeedsData

MAX_INTEGERS = 2**24
MAX_FLOATS = 2**17
"""A tensor with more elements has no values."""
META, CPU = torch.device("meta"), torch.device("cpu")
_TORCHS_OWN = ("aten", "prims", "profiler")
_ONLY_SHAPE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like", "new_")
_OVERWRITES = ("zero_", "fill_", "copy_")
_HOST_LACKS = re.compile("support|implemented")
"""The host has no arithmetic for some dtypes."""
_BY_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_small(tensor: torch.Tensor) -> bool:
    most = MAX_FLOATS if tensor.is_floating_point() or tensor.is_complex() else MAX_INTEGERS
    return bool(tensor.untyped_storage().nbytes() <= most * tensor.element_size())


def _is_whole(tensor: torch.Tensor) -> bool:
    """Small, and all of its storage."""
    return bool(_is_small(tensor) and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _written(operation: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[torch.Tensor]:
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | keywords
    return _tensors([given.get(own.name) for own in declared if own.alias_info and own.alias_info.is_write])


class Values(TorchDispatchMode):  # type: ignore[misc]
    """A meta tensor stands for one on the GPU, or for a large one on the host."""

    def __init__(self) -> None:
        super().__init__()
        self._real: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()
        self.operators: dict[str, Callable[..., Any]] = {}
        """What each custom operator runs on a GPU, if that is Python."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing Dynamo takes seconds."""
        return False

    def real(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A view of its values, if they are known."""
        with unobserved():
            if not tensor.is_meta:
                return tensor
            if (storage := self._real.get(tensor.untyped_storage())) is None:
                return None
            empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
            return empty.set_(storage, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def forget(self, tensor: torch.Tensor) -> None:
        self._real.pop(tensor.untyped_storage(), None)

    def _keep(self, tensor: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
        storage = tensor.untyped_storage()
        self._real[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=CPU).untyped_storage()
        if values is not None and (view := self.real(tensor)) is not None and view.shape == values.shape:
            view.copy_(values)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = dict(kwargs or {})
        if func.namespace not in _TORCHS_OWN:
            return self._custom(func, args, keywords)
        with torch._C.DisableTorchFunction():
            if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
                return func(*args, **keywords)
            if "pin_memory" in keywords:
                keywords["pin_memory"] = None
            result = self._compute(func, args, keywords)
            return result if func._schema.returns else None

    def _custom(self, operation: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if implementation := self.operators.get(operation._schema.name):
            with self:
                return implementation(*args, **keywords)
        if any(tensor.is_meta for tensor in _tensors((args, keywords))):
            raise CallsExtension(operation._schema.name)
        return operation(*args, **keywords)

    def _compute(self, operation: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name, inputs = operation._schema.name.removeprefix("aten::"), _tensors((args, keywords))
        device, written = keywords.get("device"), _written(operation, args, keywords)
        on_gpu = device.type != "cpu" if device else any(tensor.is_meta for tensor in written or inputs)
        if name in _OVERWRITES and written and _is_whole(written[0]) and self.real(written[0]) is None:
            self._keep(written[0], None)
        only_shape = name.startswith(_ONLY_SHAPE)
        is_known = only_shape or all(self.real(tensor) is not None for tensor in inputs)

        def run(stand_in: Callable[[torch.Tensor], Any], where: torch.device) -> Any:
            own_args, own = tree_map_only(torch.Tensor, stand_in, (args, keywords))
            takes_device = any(argument.name == "device" for argument in operation._schema.arguments)
            return operation(*own_args, **own | ({"device": where} if takes_device else {}))

        def for_real() -> Any:
            return run((lambda tensor: tensor) if only_shape else self.real, CPU)

        if written and not on_gpu:
            if not is_known:
                raise NeedsData(f"{name} into the host's memory")
            for_real()
            return written[0] if len(written) == 1 else tuple(written)
        if _is_shaped_by_data(operation, name, inputs):
            if not is_known:
                raise NeedsData(".item()" if name == "_local_scalar_dense" else name)
            result = for_real()
            return tree_map_only(torch.Tensor, lambda t: self._keep(_hollow(t), t), result) if on_gpu else result
        if not on_gpu and inputs and is_known and not only_shape and name in ("_to_copy", "clone"):
            return for_real()
        result = run(_hollow, META)
        outputs = [tensor for tensor in _tensors(result) if not any(tensor is own for own in written)]
        if not (is_known and all(map(_is_small, outputs))):
            for tensor in written:
                self.forget(tensor)
            return result
        if not on_gpu:
            return for_real()
        try:
            real = [None] * len(outputs) if "empty" in name else _tensors(for_real())
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and not _HOST_LACKS.search(str(error)):
                raise
            real, outputs = [], []
            for tensor in written:
                self.forget(tensor)
        for tensor, values in zip(() if written else outputs, real, strict=False):
            self._keep(tensor, values)
        return result


def _is_shaped_by_data(operation: Any, name: str, inputs: list[torch.Tensor]) -> bool:
    if name == "index":
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in inputs[1:])
    return not _BY_DATA.isdisjoint(operation.tags) or name in ("is_nonzero", "unique_consecutive", "_unique2")
