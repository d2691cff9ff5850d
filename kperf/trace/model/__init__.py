"""Assigns ops to a decoder's kernels using only the model's config."""
