"""Sorts steps into classes that are alike, and finds those that are slow only once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.trace.tables import Bools, Ints

Floats = NDArray[np.float64]

_MOST = 6  # classes, each of which is replayed
_DIFFERENT = 0.15  # of the mean step: two classes differ by this much in one feature
_WORTH = 0.01  # of all the time: the least that telling two classes apart must account for
_SLOW, _FAR_SLOWER = 1.5, 5.0  # times as long as another step
_MOST_OUTLIERS = 8


class Class(NamedTuple):
    members: Ints
    sample: int  # the member that is nearest to their mean


def outliers(lengths: Ints, is_usual_work: Bools) -> Bools:
    """The slow steps that happen once. `is_usual_work` marks those whose extra time is work that is sure to recur."""
    order = np.argsort(-lengths, kind="stable")[: _MOST_OUTLIERS + 1]
    usual = np.sort(lengths)[(len(lengths) - 1) // 2]
    count = 0
    for place in range(1, len(order)):
        slow = order[:place]
        shortest = lengths[order[place - 1]]
        following = lengths[order[place]]
        is_warm_up = slow.max() == place - 1 and 2 * place <= len(lengths)
        is_alone = place == count + 1 and len(lengths) - count > 2  # of two, neither is the usual one
        is_alone &= following < _SLOW * usual or shortest > _FAR_SLOWER * following
        if shortest > _SLOW * following and (is_warm_up or is_alone) and not is_usual_work[slow].any():
            count = place
    return np.isin(np.arange(len(lengths)), order[:count])


def classify(features: Floats, is_work: Bools, is_whole: Bools) -> list[Class]:
    """The largest class comes first.

    `features` has a row of times for each step, and `is_work` says which of its columns are the GPU's work.
    A step that is not whole lacks something in the trace, so another is its class's sample if there is one.
    """
    mean = features.sum() / len(features)
    classes = [np.arange(len(features))]
    splits = [_best_split(features, classes[0], is_work, mean)]
    while len(classes) < _MOST and max(worth for worth, _ in splits) > _WORTH * features.sum():
        best = max(range(len(classes)), key=lambda index: splits[index][0])
        members = classes.pop(best)
        (_, is_upper) = splits.pop(best)
        classes += [members[~is_upper], members[is_upper]]
        splits += [_best_split(features, each, is_work, mean) for each in classes[-2:]]
    found = []
    for members in sorted(classes, key=len, reverse=True):
        distance = np.abs(features[members] - features[members].mean(axis=0)).sum(axis=1)
        found.append(Class(members, int(members[np.lexsort((distance.round(), ~is_whole[members]))[0]])))
    return found


def _best_split(features: Floats, members: Ints, is_work: Bools, mean: float) -> tuple[float, Bools]:
    """How much time the best cut through one feature accounts for, and which members lie above it."""
    best = 0.0, np.zeros(len(members), bool)
    below = np.arange(1, len(members))
    above = len(members) - below
    for column in np.flatnonzero(np.ptp(features[members], axis=0) > _DIFFERENT * mean).tolist():
        values = features[members, column]
        order = np.argsort(values, kind="stable")
        through = np.cumsum(values[order])
        gap = (through[-1] - through[:-1]) / above - through[:-1] / below
        allowed = (gap > _DIFFERENT * mean) & (np.diff(values[order]) > 0)
        if not is_work[column]:
            # Idle time is noisy, so one step alone must differ by more. The capture may have cut the first one short.
            allowed &= (np.minimum(below, above) > 1) | (gap > mean / 2)
            allowed[0] &= members[order[0]] != 0
        if allowed.any():
            cut = int(np.argmax(np.where(allowed, gap**2 * below * above, 0)))
            if (worth := float(gap[cut] * min(below[cut], above[cut]))) > best[0]:
                best = worth, values > values[order[cut]]
    return best
