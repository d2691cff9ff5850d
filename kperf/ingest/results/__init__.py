"""Readers of benchmark results and experiment records."""
