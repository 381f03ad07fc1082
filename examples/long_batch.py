"""A bug report: `scale_rows` works on 4 sequences of this length, and not on 5."""

import torch
from scale_rows import scale_rows

batch, seqlen = 5, 131072

x = torch.randn(batch * seqlen, 4096, device="cuda", dtype=torch.bfloat16)
scale_rows(x, torch.rand(batch * seqlen, device="cuda"))
