"""Readers of the traces of PyTorch, JAX and rocprofv3."""
