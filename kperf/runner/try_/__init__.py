"""Runs the trials of `kperf try`."""
