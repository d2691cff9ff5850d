"""Runs a command under nsys and ncu."""
