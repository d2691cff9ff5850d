"""Passes that explain why the GPU was idle."""
