"""Code that runs next to a GPU: it annotates, captures and benchmarks programs, and measures ceilings.

PyTorch is optional.
"""
