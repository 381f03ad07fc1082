# release: liger-kernel==0.8.7
import torch
from liger_kernel.ops.geglu import geglu_forward

tokens = 1024
width = 4096


@torch.library.custom_op("report::geglu", mutates_args=())
def geglu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return geglu_forward(a, b)[2]


generator = torch.Generator(device="cuda").manual_seed(0)
a, b = (torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, generator=generator) for _ in range(2))
print(torch.compile(geglu)(a, b))
