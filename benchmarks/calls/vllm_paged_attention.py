# release: vllm==0.22.0
import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

blocks = 131073
sequences = 8

q = torch.randn(sequences, 32, 128, device="cuda", dtype=torch.bfloat16)
keys, values = (torch.randn(blocks, 16, 8, 128, device="cuda", dtype=torch.bfloat16) for _ in range(2))
table = torch.arange(blocks - sequences * 64, blocks, device="cuda", dtype=torch.int32).view(sequences, 64)
lengths = torch.full((sequences,), 1024, device="cuda", dtype=torch.int32)
starts = torch.arange(sequences + 1, device="cuda", dtype=torch.int32)
unified_attention(
    q, keys, values, torch.empty_like(q), starts, 1, lengths, 1024, 0.1, True, (-1, -1), table, 0, None, None, None
)
