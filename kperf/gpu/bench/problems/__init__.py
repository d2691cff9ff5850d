"""Reads the problems of KernelBench, FlashInfer Trace and SOL-ExecBench, and their solutions.

`catalog`, `solutions` and `definitions` only read files, so kperf's own process uses them. The rest needs PyTorch.
"""
