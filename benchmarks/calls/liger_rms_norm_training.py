# release: liger-kernel==0.8.7
import torch
from liger_kernel.transformers import LigerRMSNorm

tokens = 524289
width = 4096

model = torch.nn.Sequential(torch.nn.Linear(width, width), LigerRMSNorm(width)).cuda().bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    loss = model(torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)).float().pow(2).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
