# release: mamba-ssm==2.3.2.post1
import torch
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

length = 1024
heads = 8

cu_seqlens = torch.tensor([0, 100, length], device="cuda", dtype=torch.int32)
seq_idx = torch.repeat_interleave(torch.arange(2, device="cuda"), cu_seqlens.diff()).int()[None]
x, dt, B, C = (
    torch.randn(1, length, *shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for shape in ((heads, 64), (heads,), (1, 128), (1, 128))
)
y, states = mamba_chunk_scan_combined(
    x,
    dt,
    -torch.ones(heads, device="cuda"),
    B,
    C,
    256,
    seq_idx=seq_idx,
    cu_seqlens=cu_seqlens,
    return_varlen_states=True,
)
print(y.shape, states.shape)
