# release: vllm==0.22.0
import torch
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

blocks = 131073
sequences = 8

q = torch.randn(sequences, 32, 128, device="cuda", dtype=torch.bfloat16)
keys, values = (torch.randn(blocks, 16, 8, 128, device="cuda", dtype=torch.bfloat16) for _ in range(2))
table = torch.arange(blocks - sequences * 64, blocks, device="cuda", dtype=torch.int32).view(sequences, 64)
lengths = torch.full((sequences,), 1024, device="cuda", dtype=torch.int32)
logits = torch.empty(sequences, 32, 4, 129, device="cuda")
lse = torch.empty(sequences, 32, device="cuda")
decode_attention_fwd(q, keys, values, torch.empty_like(q), lse, table, lengths, logits, 4, 0.1, 16)
