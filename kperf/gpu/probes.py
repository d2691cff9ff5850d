"""Triton kernels that reach a GPU's ceilings. Triton reads their annotations, so they are not typed for mypy."""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def read(x, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(x + block * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def write(out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, offsets.to(tl.float32))  # not a constant, which memory compression could speed up


@triton.jit
def copy(x, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets))


@triton.jit
def triad(x, y, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets) + 3.0 * tl.load(y + offsets))


@triton.jit
def fma(x, a, b, ROUNDS: tl.constexpr, UNROLL: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + offsets)
    for _ in range(ROUNDS):
        for _ in tl.static_range(UNROLL):
            value = tl.fma(value, a, b)
    tl.store(x + offsets, value)
