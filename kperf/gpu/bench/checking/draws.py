"""Changes the random values that a workload's build draws, whether or not it sets its own seed."""

import zlib
from typing import Any, NamedTuple

import torch

from kperf.gpu.bench.checking.tensors import Tensor, bits
from kperf.gpu.bench.dispatch import OpMode

_UNIFORM = ("rand", "rand_like", "uniform_")
_NORMAL = ("randn", "randn_like", "normal", "normal_")
_OTHERS = ("randint", "randint_like", "random_", "randperm", "bernoulli", "bernoulli_", "exponential_")
# A small integer tensor may hold lengths or counts. It is only rotated, so that the amount of work stays the same.
_MAX_ROTATED_ELEMENTS = 4096
_HASHED_ELEMENTS = 16


class Transform(NamedTuple):
    """Values become `scale * value + shift`."""

    scale: float = 1
    shift: float = 0

    def apply_(self, tensor: Tensor) -> None:
        if self != Transform():
            tensor.mul_(self.scale).add_(self.shift)


class Distribution(NamedTuple):
    words: str  # for "on … inputs"
    of_uniform: Transform = Transform()
    of_normal: Transform = Transform()


AS_DECLARED = Distribution("new")
# The first has both signs and reaches past common clamps, and the second has a mean far above its spread. Neither has
# a mean square of 1, on which a normalization changes nothing.
VARIATIONS = (
    Distribution("larger and negative", of_uniform=Transform(16, -8), of_normal=Transform(3, -1)),
    Distribution("smaller and shifted", of_uniform=Transform(0.25, 0.125), of_normal=Transform(0.25, 0.5)),
)


def seed(number: int) -> None:
    """Seeds the CPU and GPU generators. `torch.manual_seed` would first import the compiler, which takes seconds."""
    torch.default_generator.manual_seed(number)
    torch.cuda.manual_seed_all(number)


class Redraw(OpMode):
    """Gives each random op other values for each `number`. Two draws that were equal stay equal.

    The initial values of an `nn.Parameter` stay, since an implementation may pack its weights on the first call.
    """

    def __init__(self, number: int, distribution: Distribution) -> None:
        super().__init__()
        self.number = number
        self.distribution = distribution

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        drawn = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name not in (*_UNIFORM, *_NORMAL, *_OTHERS) or _must_stay(drawn):
            return drawn
        is_real = drawn.is_floating_point() or drawn.is_complex()
        if name == "randperm" or not (is_real or drawn.numel() > _MAX_ROTATED_ELEMENTS):
            return drawn.copy_(drawn.roll(self.number))
        new_seed = zlib.crc32(repr((self.number, bits(drawn.flatten()[:_HASHED_ELEMENTS]).tolist())).encode())
        device = drawn.device
        del drawn  # it may be several GB
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed(new_seed)
            drawn = op(*args, **(kwargs | {"generator": None} if "generator" in kwargs else kwargs))
        if name in _UNIFORM:
            self.distribution.of_uniform.apply_(drawn)
        elif name in _NORMAL:
            self.distribution.of_normal.apply_(drawn)
        return drawn


def _must_stay(drawn: Tensor) -> bool:
    is_capturing = drawn.is_cuda and torch.cuda.is_current_stream_capturing()
    is_weight = isinstance(drawn, torch.nn.Parameter)
    return bool(is_capturing or is_weight or drawn.is_meta or not drawn.numel())
