"""Public functions of mamba-ssm 2.3.2.post1, fla-core 0.4.0 and liger-kernel 0.8.7, callable at any shape."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

import torch
import torch.nn.functional as F

Function = Callable[..., object]


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int = 16
    head_size: int = 128
    is_packed: bool = False
    """The sequences lie end to end in a batch of one, with `cu_seqlens`."""

    def __str__(self) -> str:
        return f"{self.batch:,} × {self.length:,} × {self.heads} × {self.head_size}" + ", packed" * self.is_packed


class Inputs:
    """Makes a call's tensors as it asks for them, or hands out the `given` ones in that order."""

    def __init__(self, shape: Shape, given: Sequence[torch.Tensor] = ()) -> None:
        self.shape, self._given = shape, list(given)
        self.leaves: list[torch.Tensor] = []
        self.heads, self.width = shape.heads, shape.heads * shape.head_size

    def tokens(self, *sizes: int) -> torch.Tensor:
        """A tensor of these sizes for each token. It gets a gradient."""
        batch, length = self.shape[:2]
        rows = (1, batch * length) if self.shape.is_packed else (batch, length)
        made = self._given.pop(0) if self._given else torch.randn(*rows, *sizes, device="cuda", dtype=torch.bfloat16)
        self.leaves.append(made.requires_grad_())
        return made

    def head(self, size: int = 0) -> torch.Tensor:
        return self.tokens(self.heads, size or self.shape.head_size)

    def qkv(self) -> list[torch.Tensor]:
        return [self.head() for _ in range(3)]

    def unit(self) -> torch.Tensor:
        return F.normalize(self.head(), dim=-1).bfloat16()

    def decay(self, *sizes: int) -> torch.Tensor:
        return -self.tokens(self.heads, *sizes).abs()

    def decays(self) -> torch.Tensor:
        return self.decay(self.shape.head_size)

    def beta(self) -> torch.Tensor:
        return self.tokens(self.heads).sigmoid()

    def hidden(self) -> torch.Tensor:
        return self.tokens(self.width)

    def rows(self) -> torch.Tensor:
        return self.hidden().flatten(0, 1)

    def weight(self, *sizes: int) -> torch.Tensor:
        return torch.full(sizes or (self.width,), 0.5, device="cuda", dtype=torch.bfloat16)

    def labels(self) -> torch.Tensor:
        return torch.ones(self.shape.batch * self.shape.length, device="cuda", dtype=torch.long)

    @property
    def packing(self) -> dict[str, torch.Tensor]:
        if not self.shape.is_packed:
            return {}
        return {"cu_seqlens": torch.arange(self.shape.batch + 1, device="cuda", dtype=torch.int32) * self.shape.length}


class Workload(NamedTuple):
    module: str
    call: Callable[[Function, Inputs], object]
    packs: bool = False
    """It takes `cu_seqlens`."""
    trains: bool = True


def run(name: str, inputs: Inputs) -> list[torch.Tensor]:
    """The output, and the gradients of the inputs."""
    workload, function = WORKLOADS[name], name.rpartition(" ")[2]
    called = getattr(import_module(workload.module), function)
    result = workload.call(lambda *args, **keywords: called(*args, **keywords, **inputs.packing), inputs)
    output: torch.Tensor = result[0] if isinstance(result, tuple) else result
    if not workload.trains:
        return [output.detach()]
    gradients = torch.autograd.grad(output, inputs.leaves, output.detach(), materialize_grads=True)
    return [output.detach(), *gradients]


def _scan(f: Function, x: Inputs) -> object:
    rates = -torch.ones(x.heads, device="cuda")
    return f(x.head(), x.tokens(x.heads), rates, x.tokens(1, 128), x.tokens(1, 128), 256, dt_softplus=True)


def _gated_scan(f: Function, x: Inputs) -> object:
    rates, ids = -torch.ones(x.heads, device="cuda"), torch.zeros(x.shape[:2], device="cuda", dtype=torch.int32)
    inputs = x.head(), x.tokens(x.heads), rates, x.tokens(1, 128), x.tokens(1, 128)
    return f(*inputs, 128, D=-rates, z=x.head(), seq_idx=ids, dt_softplus=True)


def _mamba3(f: Function, x: Inputs) -> object:
    q, k, v = x.tokens(1, 128), x.tokens(1, 128), x.head()
    steps = (own.transpose(1, 2).float() for own in (x.decay(), x.beta(), x.beta()))
    return f(q, k, v, *steps, x.weight(x.heads, 128).float(), x.weight(x.heads, 128).float(), x.head(32).float())


def _plain(f: Function, x: Inputs) -> object:
    return f(*x.qkv())


def _scalar_gate(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), x.decay())


def _vector_gate(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), x.decays())


def _delta(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), x.beta(), use_qk_l2norm_in_kernel=True)


def _gated_delta(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), g=x.decay(), beta=x.beta(), use_qk_l2norm_in_kernel=True)


def _kda(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), g=x.decays(), beta=x.beta(), use_qk_l2norm_in_kernel=True)


def _comba(f: Function, x: Inputs) -> object:
    return f(q=x.head(), k=x.unit(), v=x.head(), p=x.unit(), g=x.decay(), beta=x.beta())


def _low_rank(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), -(a := x.unit()), a / 2)


def _diagonal_low_rank(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), -(a := x.unit()), a / 2, x.decays())


def _rwkv6(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), x.decays(), x.weight(x.heads, x.shape.head_size))


def _slots(f: Function, x: Inputs) -> object:
    return f(*x.qkv(), x.head(64), x.decay(64))


def _based(f: Function, x: Inputs) -> object:
    return f(x.head(16), x.head(16), x.head())


def _ttt(f: Function, x: Inputs) -> object:
    weight = x.weight(x.heads, x.shape.head_size)
    return f(x.unit(), x.unit(), x.head(), weight, weight, x.beta()[..., None] / 100)


def _hgrn(f: Function, x: Inputs) -> object:
    return f(x.hidden(), -x.hidden().abs())


def _norm(f: Function, x: Inputs) -> object:
    return f(x.hidden(), x.weight(), None)


def _one(f: Function, x: Inputs) -> object:
    return f(x.hidden())


def _two(f: Function, x: Inputs) -> object:
    return f(x.hidden(), x.hidden())


def _divergence(f: Function, x: Inputs) -> object:
    return f(x.rows(), x.rows().detach())


def _rotary(f: Function, x: Inputs) -> object:
    angles = x.weight(x.shape.length * (x.shape.batch if x.shape.is_packed else 1), x.shape.head_size // 2)
    return f(x.head(), angles, angles)


def _rope(f: Function, x: Inputs) -> object:
    angles = x.weight(1, x.shape.length, x.shape.head_size)
    return f(x.head().transpose(1, 2), x.head().transpose(1, 2), angles, angles)


def _mhc(f: Function, x: Inputs) -> object:
    streams = x.tokens(4, x.width // 4)
    return f(streams, x.tokens(x.width // 4), x.tokens(4).float(), x.tokens(4, 4).float())


_MAMBA, _OPS, _MODULES = "mamba_ssm.ops.triton.", "fla.ops", "fla.modules."
_LIGER = "liger_kernel.transformers.functional"
WORKLOADS = {
    "mamba_chunk_scan_combined": Workload(_MAMBA + "ssd_combined", _scan),
    "gated mamba_chunk_scan_combined": Workload(_MAMBA + "ssd_combined", _gated_scan),
    "mamba3_siso_combined": Workload(_MAMBA + "mamba3.mamba3_siso_combined", _mamba3, packs=True),
    "rmsnorm_fn": Workload(_MAMBA + "layernorm_gated", _norm),
    "layer_norm_fn": Workload(_MAMBA + "layer_norm", _norm),
    "chunk_gla": Workload(_OPS, _vector_gate, packs=True),
    "fused_recurrent_gla": Workload(_OPS, _vector_gate, packs=True),
    "chunk_simple_gla": Workload(_OPS, _scalar_gate, packs=True),
    "fused_chunk_simple_gla": Workload(_OPS, _scalar_gate, packs=True),
    "parallel_simple_gla": Workload(_OPS, _scalar_gate, packs=True),
    "chunk_retention": Workload(_OPS, _plain, packs=True),
    "chunk_linear_attn": Workload(_OPS, _plain),
    "parallel_attn": Workload(_OPS, _plain, packs=True),
    "parallel_forgetting_attn": Workload(_OPS, _scalar_gate, packs=True),
    "chunk_delta_rule": Workload(_OPS, _delta, packs=True),
    "fused_recurrent_delta_rule": Workload(_OPS, _delta, packs=True),
    "chunk_gated_delta_rule": Workload(_OPS, _gated_delta, packs=True),
    "fused_recurrent_gated_delta_rule": Workload(_OPS, _gated_delta, packs=True, trains=False),
    "chunk_kda": Workload(_OPS, _kda, packs=True),
    "chunk_comba": Workload(_OPS, _comba, packs=True),
    "chunk_dplr_delta_rule": Workload(_OPS, _diagonal_low_rank, packs=True),
    "fused_recurrent_dplr_delta_rule": Workload(_OPS, _diagonal_low_rank, packs=True, trains=False),
    "chunk_iplr_delta_rule": Workload(_OPS, _low_rank, packs=True, trains=False),
    "fused_recurrent_iplr_delta_rule": Workload(_OPS, _low_rank, packs=True),
    "chunk_rwkv6": Workload(_OPS, _rwkv6, packs=True),
    "fused_recurrent_rwkv6": Workload(_OPS, _rwkv6, packs=True),
    "chunk_gsa": Workload(_OPS, _slots, packs=True),
    "fused_recurrent_gsa": Workload(_OPS, _slots, packs=True),
    "chunk_abc": Workload(_OPS, lambda f, x: f(*(own.transpose(1, 2) for own in (*x.qkv(), x.head(64))))),
    "fused_chunk_based": Workload(_OPS, _based),
    "parallel_based": Workload(_OPS, _based),
    "chunk_ttt_linear": Workload("fla.ops.ttt", _ttt, packs=True),
    "chunk_mesa_net": Workload(
        _OPS,
        lambda f, x: f(x.head(), x.unit(), x.head(), x.decay().float(), x.beta(), x.weight(x.heads, x.shape.head_size)),
        packs=True,
    ),
    "parallel_path_attn": Workload(_OPS, lambda f, x: f(*x.qkv(), x.unit().float(), x.beta().float()), packs=True),
    "chunk_hgrn": Workload("fla.ops.hgrn", _hgrn),
    "fused_recurrent_hgrn": Workload("fla.ops.hgrn", _hgrn, packs=True),
    "l2norm": Workload(_MODULES + "l2norm", lambda f, x: f(x.head())),
    "rms_norm": Workload(_MODULES + "layernorm", _norm),
    "rms_norm_gated": Workload(
        _MODULES + "fused_norm_gate", lambda f, x: f(x.head(), x.head(), x.weight(x.shape.head_size), None)
    ),
    "causal_conv1d": Workload(_MODULES + "convolution", lambda f, x: f(x.hidden(), x.weight(x.width, 4)), packs=True),
    "token_shift": Workload(_MODULES + "token_shift", _one, packs=True),
    "rotary_embedding": Workload(_MODULES + "rotary", _rotary, packs=True),
    "swiglu": Workload(_MODULES + "activations", _two),
    "cross_entropy_loss": Workload(_MODULES + "fused_cross_entropy", lambda f, x: f(x.rows(), x.labels())),
    "liger_cross_entropy": Workload(_LIGER, lambda f, x: f(x.rows(), x.labels())),
    "liger_rms_norm": Workload(_LIGER, lambda f, x: f(x.hidden(), x.weight(), 1e-6)),
    "liger_layer_norm": Workload(_LIGER, lambda f, x: f(x.hidden(), x.weight(), x.weight(), 1e-6)),
    "liger_fused_add_rms_norm": Workload(_LIGER, lambda f, x: f(x.hidden(), x.hidden(), x.weight(), 1e-6)),
    "liger_poly_norm": Workload(_LIGER, lambda f, x: f(x.hidden(), x.weight(3), x.weight(1))),
    "liger_group_norm": Workload(
        _LIGER, lambda f, x: f(x.hidden().transpose(1, 2), x.weight(), x.weight(), x.width, x.heads, 1e-6)
    ),
    "liger_dyt": Workload(_LIGER, lambda f, x: f(x.hidden(), x.weight(1), x.weight(), x.weight())),
    "liger_swiglu": Workload(_LIGER, _two),
    "liger_geglu": Workload(_LIGER, _two),
    "liger_relu_squared": Workload(_LIGER, _one),
    "liger_softmax": Workload(_LIGER, _one),
    "liger_sparsemax": Workload(_LIGER, _one),
    "liger_kl_div": Workload(_LIGER, _divergence),
    "liger_tvd": Workload(_LIGER, _divergence),
    "liger_jsd": Workload(_LIGER, _divergence),
    "liger_rope": Workload(_LIGER, _rope),
    "liger_mhc_post_res": Workload(_LIGER, _mhc),
    "liger_attn_res": Workload(
        _LIGER, lambda f, x: f(torch.stack([x.hidden(), x.hidden()]), x.weight(), x.weight(), 1e-6)
    ),
    "liger_fused_neighborhood_attention": Workload(_LIGER, lambda f, x: f(*(own.transpose(1, 2) for own in x.qkv()))),
    "_mask_inf_forward": Workload(
        "liger_kernel.ops.multi_token_attention", lambda f, x: f(x.tokens(x.shape.length).detach()), trains=False
    ),
}
