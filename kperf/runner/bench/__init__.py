"""Runs the benchmarks of `kperf bench`."""
