"""What an annotation costs the host when no profiler is attached, beside PyTorch's own ranges. Needs a GPU."""

import timeit

import torch

import kperf


def micros(function, number=20000):
    best = min(timeit.repeat(function, number=number, repeat=5)) / number * 1e6
    torch.cuda.synchronize()
    return best


def entering(make):
    def enter():
        with make():
            pass

    return enter


made = kperf.op("qkv", op="gemm", M=2, N=6144, K=4096, dtype=torch.bfloat16)
cases = {
    "kperf.op, built each time": lambda: kperf.op("qkv", op="gemm", M=2, N=6144, K=4096, dtype=torch.bfloat16),
    "kperf.op, built once": lambda: made,
    "kperf.regime": lambda: kperf.regime("decode"),
    "torch.cuda.nvtx.range": lambda: torch.cuda.nvtx.range("decode"),
    "torch.profiler.record_function": lambda: torch.profiler.record_function("decode"),
}
for name, make in cases.items():
    print(f"{name}: {micros(entering(make)):.2f} µs")

with torch.no_grad():
    layer, x = torch.nn.Linear(8, 8).cuda(), torch.zeros(1, 8, device="cuda")
    plain = micros(lambda: layer(x))
    with kperf.annotate(layer):
        print(f"kperf.annotate, per module call: {micros(lambda: layer(x)) - plain:.2f} µs, on top of {plain:.2f} µs")
