# release: fla-core==0.4.0
import torch
from fla.modules import FusedCrossEntropyLoss

tokens = 16385
vocabulary = 131072

logits = torch.randn(tokens, vocabulary, device="cuda", dtype=torch.bfloat16, requires_grad=True)
labels = torch.randint(vocabulary, (tokens,), device="cuda")
labels[labels % 7 == 0] = -100
loss = FusedCrossEntropyLoss()(logits, labels)
loss.backward()
print(f"{loss:.3f}")
