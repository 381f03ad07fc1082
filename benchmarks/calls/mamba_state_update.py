# release: mamba-ssm==2.3.2.post1
import torch
from mamba_ssm.ops.triton.selective_state_update import selective_state_update

slots = 4097
batch = 8
heads = 64

state = torch.zeros(slots, heads, 64, 128, device="cuda", dtype=torch.bfloat16)
x, dt = (torch.randn(batch, heads, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
A = -torch.rand(heads, 64, 128, device="cuda")
B, C = (torch.randn(batch, 1, 128, device="cuda", dtype=torch.bfloat16) for _ in range(2))
D, bias = (torch.randn(heads, 64, device="cuda") for _ in range(2))
indices = torch.arange(slots - batch, slots, device="cuda", dtype=torch.int32)
selective_state_update(state, x, dt, A, B, C, D, dt_bias=bias, state_batch_indices=indices)
