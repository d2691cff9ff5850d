"""Corrects the lines of the Python frames that were already running when the profiler started."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from kperf.trace.tables import Frame, Trace, name_of

_PROFILER_START = re.compile(r"profiler/profiler\.py\(\d+\): start_trace$")
_MAX_RETURN_NS = 100_000  # a frame that ends this soon after its callee has done nothing else


def without_stale_lines(trace: Trace) -> Trace:
    """Returns the trace without the line of each frame that has moved on since the profiler started.

    Such a frame is named by the line that it was on at that moment, such as `optimizer.step()`, for the whole trace.
    """
    ranges = trace.ranges
    is_start = [isinstance(text, Frame) and bool(_PROFILER_START.search(text.name)) for text in trace.texts]
    if not any(is_start):
        return trace
    is_frame = trace.per_range([isinstance(text, Frame) for text in trace.texts])
    texts = list(trace.texts)
    text = ranges.text.copy()
    for start in np.flatnonzero(trace.per_range(is_start)):
        is_open = (ranges.start <= ranges.start[start]) & (ranges.end >= ranges.end[start])
        stack = np.flatnonzero(is_frame & is_open & (ranges.thread == ranges.thread[start]))
        for caller, callee in pairwise(stack[np.argsort(ranges.start[stack])]):
            if ranges.end[caller] > ranges.end[callee] + _MAX_RETURN_NS:
                texts.append(Frame(re.sub(r"\(\d+\): ", ": ", name_of(texts[text[caller]]))))
                text[caller] = len(texts) - 1
    return replace(trace, texts=texts, ranges=replace(ranges, text=text))
