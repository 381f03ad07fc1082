"""Public functions of real libraries, each with inputs of a given batch and length. They need a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch


@dataclass(frozen=True)
class Workload:
    library: str
    function: str
    """As `module:name`."""
    shapes: Callable[[int, int], list[tuple[int, ...]]]
    """Of the inputs that get a gradient, for a batch and a length."""
    call: Callable[..., torch.Tensor]
    """Takes the function and those inputs."""
    large: tuple[int, int] | None = None
    """The largest batch and length at which the release works."""
    grows_in_length: bool = False

    def inputs(self, batch: int, length: int) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in self.shapes(batch, length)]

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The output, and the gradients of the inputs."""
        module, _, name = self.function.partition(":")
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = self.call(getattr(import_module(module), name), *leaves)
        return [
            output.detach(),
            *(torch.autograd.grad(output, leaves, output.detach()) if output.requires_grad else ()),
        ]


def _scan(function, x, dt, b, c):
    return function(x, dt, -torch.ones(x.shape[2], device="cuda"), b, c, 256, dt_softplus=True)


def _scan_shapes(heads):
    return lambda b, t: [(b, t, heads, 64), (b, t, heads), (b, t, 1, 128), (b, t, 1, 128)]


def _heads(size, wide=3, narrow=0):
    return lambda b, t: [(b, t, 16, size)] * wide + [(b, t, 16)] * narrow


def _gated(function, q, k, v, g):
    return function(q, k, v, -g.abs())[0]


def _normalised(function, x):
    return function(x, torch.ones(x.shape[-1], device="cuda", dtype=x.dtype), None)


def _mask(function, scores):
    return function(scores.detach())


_SCAN = "mamba_ssm.ops.triton.ssd_combined:mamba_chunk_scan_combined"
_GLA = "fla.ops.gla:chunk_gla"
_MASK = "liger_kernel.ops.multi_token_attention:_mask_inf_forward"
LARGE = {
    "mamba_scan": Workload("mamba", _SCAN, _scan_shapes(256), _scan, (4, 32768)),
    "mamba_one_long_sequence": Workload("mamba", _SCAN, _scan_shapes(256), _scan, (1, 131072), grows_in_length=True),
    "gla_long_sequences": Workload("fla", _GLA, _heads(128, 4), _gated, (64, 8192)),
    "gla_many_sequences": Workload("fla", _GLA, _heads(64, 4), _gated, (4095, 128)),
    "liger_mask": Workload("liger", _MASK, lambda b, t: [(b, t, t)], _mask, (65535, 64)),
}
USUAL = {
    "mamba_chunk_scan_combined": Workload("mamba", _SCAN, _scan_shapes(32), _scan),
    "mamba rmsnorm_fn": Workload(
        "mamba", "mamba_ssm.ops.triton.layernorm_gated:rmsnorm_fn", lambda b, t: [(b, t, 2048)], _normalised
    ),
    "mamba layer_norm_fn": Workload(
        "mamba", "mamba_ssm.ops.triton.layer_norm:layer_norm_fn", lambda b, t: [(b, t, 2048)], _normalised
    ),
    "chunk_gla": Workload("fla", _GLA, _heads(128, 4), _gated),
    "fused_recurrent_gla": Workload("fla", "fla.ops.gla:fused_recurrent_gla", _heads(64, 4), _gated),
    "chunk_simple_gla": Workload("fla", "fla.ops.simple_gla:chunk_simple_gla", _heads(128, 3, 1), _gated),
    "chunk_delta_rule": Workload(
        "fla",
        "fla.ops.delta_rule:chunk_delta_rule",
        _heads(128, 3, 1),
        lambda f, q, k, v, beta: f(q, k, v, beta.sigmoid(), use_qk_l2norm_in_kernel=True)[0],
    ),
    "chunk_hgrn": Workload(
        "fla", "fla.ops.hgrn:chunk_hgrn", lambda b, t: [(b, t, 2048)] * 2, lambda f, x, g: f(x, -g.abs())[0]
    ),
    "l2norm": Workload("fla", "fla.modules.l2norm:l2norm", _heads(128, 1), lambda f, x: f(x)),
    "fla rms_norm": Workload("fla", "fla.modules.layernorm:rms_norm", lambda b, t: [(b, t, 2048)], _normalised),
}
