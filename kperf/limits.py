"""Limits on input. Each is above what real files need."""

import os

MIB = 1 << 20

DOCUMENT_BYTES = 256 * MIB  # TOML, CSV, XML and JSON other than traces, which are read whole
TRACE_JSON_BYTES = 32 * 1024 * MIB  # streamed
ROCPROF_JSON_BYTES = 4 * 1024 * MIB  # read whole, but only its launches and calls are kept
EVENT_BYTES = 64 * MIB  # one event of a streamed trace, or what surrounds the events
DECOMPRESSION_RATIO = 200  # real traces reach about 25
LAUNCHES = 50_000_000
MEASUREMENTS = 1_000_000  # in one file
LAUNCH_NS = 3600 * 10**9  # a longer launch is a broken timestamp
TIME_US = (1e-6, 1e12)
COUNT = 2**63 - 1  # bytes, FLOPs and calls are 64-bit columns
DOCUMENT_DEPTH = 64
RANGE_DEPTH = 2000
LINES_ABOVE_HEADER = 100_000
EXPRESSION_CHARS = 1000
EXPRESSION_DEPTH = 50
EXPRESSION_MAGNITUDE = 1e30
QUERY_BYTES = 256 * MIB  # the result of one SQL query

# What the database keeps of one run, so that a long trace takes little more room than a short one.
SAMPLED_REGIMES = 64  # each rank's regimes count separately
COLLECTIVES_LOGGED = 100_000  # over all its ranks
RANKS_ADVISED = 16  # in a larger world, only the rank that sets the pace has findings
SAMPLE_EVENTS = 150_000  # launches, host calls and ranges in one sample; a larger step is sampled in parts


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
