# release: vllm==0.22.0
import torch
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

tokens = 524289
heads = 32


def merge(out: torch.Tensor, part: torch.Tensor, lse: torch.Tensor) -> None:
    merge_attn_states(out, part, lse, part, lse)


if not hasattr(torch.ops.vllm, "merge"):
    direct_register_custom_op("merge", merge, mutates_args=["out"], dispatch_key="CUDA")
part = torch.randn(tokens, heads, 128, device="cuda", dtype=torch.bfloat16)
torch.ops.vllm.merge(torch.empty_like(part), part, torch.randn(heads, tokens, device="cuda"))
