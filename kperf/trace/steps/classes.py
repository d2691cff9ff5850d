"""Groups similar steps into classes, and finds one-off slow steps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.trace.tables import Bools, Ints

Floats = NDArray[np.float64]

_MAX_CLASSES = 6  # each class is replayed, which takes time
_MIN_DIFFERENCE = 0.15  # two classes differ in some feature by at least this share of the mean step
_MIN_EXPLAINED_SHARE = 0.01  # a split must account for this share of the total time
_SLOW_RATIO = 1.5  # an outlier is this many times as long as the next slowest step
_TOO_FAST_RATIO = 0.8  # of traced steps to the timed step; two timings of one step differ by less
_MAX_PROFILER_SLOWDOWN = 2.5  # with stacks, host-bound public scripts took up to 2.1 times as long
_VERY_SLOW_RATIO = 5.0  # the same, if the next slowest step is itself slow
_MAX_OUTLIERS = 8


class StepClass(NamedTuple):
    members: Ints
    sample: int  # the member closest to the class's mean


def outliers(lengths: Ints, is_recurring: Bools) -> Bools:
    """Returns a mask of the one-off slow steps. `is_recurring` marks steps whose extra time is work that will recur."""
    order = np.argsort(-lengths, kind="stable")[: _MAX_OUTLIERS + 1]
    median = np.sort(lengths)[(len(lengths) - 1) // 2]
    outlier_count = 0
    for slow_count in range(1, len(order)):
        slow = order[:slow_count]
        shortest = lengths[order[slow_count - 1]]
        next_length = lengths[order[slow_count]]
        is_warm_up = slow.max() == slow_count - 1 and 2 * slow_count <= len(lengths)
        # with only two steps left, neither is the typical one
        is_isolated = slow_count == outlier_count + 1 and len(lengths) - outlier_count > 2
        is_isolated &= next_length < _SLOW_RATIO * median or shortest > _VERY_SLOW_RATIO * next_length
        if shortest > _SLOW_RATIO * next_length and (is_warm_up or is_isolated) and not is_recurring[slow].any():
            outlier_count = slow_count
    return np.isin(np.arange(len(lengths)), order[:outlier_count])


def without_typical(is_outlier: Bools, lengths: Ints, timed_ns: float) -> Bools:
    """Returns the outliers without those that bring the mean closer to the step that was timed over many iterations.

    A profiler only slows a step down, so slow steps must recur if the others are faster than the timed one.
    """
    is_outlier = is_outlier.copy()
    for index in sorted(np.flatnonzero(is_outlier), key=lambda index: lengths[index]):
        without_ns = lengths[~is_outlier].mean()
        with_ns = np.append(lengths[~is_outlier], lengths[index]).mean()
        is_closer = abs(with_ns - timed_ns) < abs(without_ns - timed_ns)
        is_needed = without_ns < _TOO_FAST_RATIO * timed_ns and with_ns < _MAX_PROFILER_SLOWDOWN * timed_ns
        if not (is_closer or is_needed):
            break
        is_outlier[index] = False
    return is_outlier


def classify(features: Floats, is_work: Bools, is_complete: Bools) -> list[StepClass]:
    """Returns the classes of the steps, largest first.

    `features` has a row of times for each step, and `is_work` says which of its columns are GPU work. A step that is
    not complete lacks something in the trace, so it becomes its class's sample only if there is no other.
    """
    mean = features.sum() / len(features)
    classes = [np.arange(len(features))]
    splits = [_best_split(features, classes[0], is_work, mean)]
    while (
        len(classes) < _MAX_CLASSES
        and max(explained for explained, _ in splits) > _MIN_EXPLAINED_SHARE * features.sum()
    ):
        best = max(range(len(classes)), key=lambda index: splits[index][0])
        members = classes.pop(best)
        _, is_upper = splits.pop(best)
        classes += [members[~is_upper], members[is_upper]]
        splits += [_best_split(features, half, is_work, mean) for half in classes[-2:]]
    result = []
    for members in sorted(classes, key=len, reverse=True):
        distance = np.abs(features[members] - features[members].mean(axis=0)).sum(axis=1)
        closest = np.lexsort((distance.round(), ~is_complete[members]))[0]
        result.append(StepClass(members, sample=int(members[closest])))
    return result


def _best_split(features: Floats, members: Ints, is_work: Bools, mean: float) -> tuple[float, Bools]:
    """Returns the time that the best threshold on one feature accounts for, and which members lie above it."""
    best = 0.0, np.zeros(len(members), bool)
    below = np.arange(1, len(members))
    above = len(members) - below
    for column in np.flatnonzero(np.ptp(features[members], axis=0) > _MIN_DIFFERENCE * mean).tolist():
        values = features[members, column]
        order = np.argsort(values, kind="stable")
        cumulative = np.cumsum(values[order])
        gap = (cumulative[-1] - cumulative[:-1]) / above - cumulative[:-1] / below
        allowed = (gap > _MIN_DIFFERENCE * mean) & (np.diff(values[order]) > 0)
        if not is_work[column]:
            # Idle time is noisy, so a class of one step needs a larger gap. The first step may be truncated by the
            # capture.
            allowed &= (np.minimum(below, above) > 1) | (gap > mean / 2)
            allowed[0] &= members[order[0]] != 0
        if allowed.any():
            cut = int(np.argmax(np.where(allowed, gap**2 * below * above, 0)))
            if (explained := float(gap[cut] * min(below[cut], above[cut]))) > best[0]:
                best = explained, values > values[order[cut]]
    return best
