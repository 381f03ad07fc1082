# release: liger-kernel==0.8.7
import torch
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

vocabulary = 262145
width = 8192
tokens = 262145

table = torch.randn(vocabulary, width, device="cuda", requires_grad=True)
LigerEmbeddingFunction.apply(table, torch.randperm(tokens, device="cuda") % vocabulary).sum().backward()
