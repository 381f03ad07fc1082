# release: vllm==0.22.0
import torch
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

blocks = 131073
tokens = 64

k, v = (torch.randn(tokens, 8, 128, device="cuda", dtype=torch.bfloat16) for _ in range(2))
keys, values = (torch.zeros(blocks, 16, 8, 128, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
slots = torch.arange(blocks * 16 - tokens, blocks * 16, device="cuda")
scale = torch.tensor(1.0, device="cuda")
triton_reshape_and_cache_flash(k, v, keys, values, slots, "fp8", scale, scale)
