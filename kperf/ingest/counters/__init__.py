"""Readers of hardware counters, from ncu and rocprofv3."""
