"""A problem in KernelBench's format: a scaled softmax over rows."""

import torch
from torch import nn

rows = 2048
columns = 2048
scale = 0.125


class Model(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        exponentials = torch.exp(x * self.scale - (x * self.scale).amax(-1, keepdim=True))
        return exponentials / exponentials.sum(-1, keepdim=True)


def get_inputs():
    return [torch.randn(rows, columns)]


def get_init_inputs():
    return [scale]
