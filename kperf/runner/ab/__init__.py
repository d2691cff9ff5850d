"""Runs the arms of `kperf ab`."""
