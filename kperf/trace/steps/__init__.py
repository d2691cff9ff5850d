"""Passes that find the steps: marked or inferred, with their spans and classes."""
