"""The tutorial's model: a 12-layer text encoder with T5's relative position bias, on random bf16 weights.

kperf profile --api-range --run eager -- python examples/encoder.py
"""

import argparse
import contextlib

import torch
import torch.nn.functional as F
from torch import nn

import kperf

BATCH, TOKENS, WIDTH, HEADS, INNER, LAYERS, VOCAB = 16, 512, 768, 12, 2048, 12, 32128


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, bias):
        q, k, v = self.qkv(x).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        shape = {"batch": BATCH, "q_len": TOKENS, "kv_len": TOKENS, "heads": HEADS, "head_dim": WIDTH // HEADS}
        with kperf.op("attention", op="attention", **shape, dtype=x.dtype):
            if self.fused:
                mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=1.0)
            else:
                mixed = (q @ k.transpose(-1, -2) + bias).float().softmax(-1).type_as(v) @ v
            mixed = mixed.transpose(1, 2).reshape(BATCH, TOKENS, WIDTH)
        return self.out(mixed)


class Layer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attn = Attention(fused)
        self.up = nn.Linear(WIDTH, INNER, bias=False)
        self.act = nn.GELU()
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x, bias):
        x = x + self.attn(self.norm1(x), bias)
        return x + self.down(self.act(self.up(self.norm2(x))))


class Encoder(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer(fused) for _ in range(LAYERS))
        distance = (torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)).clamp(-16, 15) + 16
        self.register_buffer("bias", torch.randn(1, HEADS, 32)[..., distance].contiguous())

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.bias)
        return x


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fused-attention", action="store_true", help="the tutorial's change")
    parser.add_argument("--mode", choices=["eager", "graph", "compiled", "compiled-graph"], default="eager")
    parser.add_argument("--capture", metavar="RUN", help="profile without nsys, and store as this run")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Encoder(args.fused_attention).to("cuda", torch.bfloat16)
    tokens = torch.randint(VOCAB, (BATCH, TOKENS), device="cuda")
    if args.mode.startswith("compiled"):
        model = torch.compile(model, mode="reduce-overhead" if args.mode == "compiled-graph" else "default")
    else:
        kperf.annotate(model)
    for _ in range(4):
        model(tokens)
    graph = torch.cuda.CUDAGraph()
    if args.mode == "graph":  # built before profiling begins, as in a running server
        with torch.cuda.graph(graph):
            model(tokens)
    torch.cuda.synchronize()

    torch.cuda.profiler.start()
    with kperf.capture(args.capture) if args.capture else contextlib.nullcontext():
        for _ in range(args.steps):
            with kperf.regime("encode"):
                graph.replay() if args.mode == "graph" else model(tokens)
                torch.cuda.synchronize()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    main()
