"""A problem in KernelBench's format: the RMS norm of a transformer's activations."""

import torch
from torch import nn

rows = 32768
columns = 4096


class Model(nn.Module):
    def forward(self, x, weight):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def get_inputs():
    return [torch.randn(rows, columns), torch.randn(columns)]


def get_init_inputs():
    return []
