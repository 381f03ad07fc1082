# release: liger-kernel==0.8.7
import torch
import torch.nn.functional as F
from liger_kernel.ops.softmax import LigerSoftmaxFunction

rows = 524289
width = 4096

torch.set_default_device("cuda")
x = torch.randn(rows, width, requires_grad=True)
y = LigerSoftmaxFunction.apply(x)
torch.testing.assert_close(y, F.softmax(x, -1))
y.sum().backward()
