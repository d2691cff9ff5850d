"""Groups a trace's calls by measurement, and computes statistics over them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.trace.analysis import Analysis
from kperf.trace.arrays import changes, group, totals, uncovered_start
from kperf.trace.tables import Ints, Launches


class Uses(NamedTuple):
    """One row for each pair of a measurement and a symbol that it launched."""

    of_launch: Ints  # per launch, its row in this table
    first: Ints  # the pair's first launch
    measurement: Ints
    launches: Ints
    spent: Ints  # the summed duration of its launches

    @classmethod
    def of(cls, launches: Launches, measurement: Ints) -> "Uses":
        use, first = group(measurement, launches.symbol)
        spent = totals(use, launches.end - launches.start, len(first))
        return cls(use, first, measurement[first], np.bincount(use), spent)


class CallTable:
    """The calls of a trace, each with its time and the measurement that it belongs to."""

    def __init__(self, analysis: Analysis) -> None:
        launches = analysis.trace.launches
        leader = analysis.calls.leader
        is_leader = leader == np.arange(len(leader), dtype=leader.dtype)
        self.leader = np.flatnonzero(is_leader)
        self.of_launch = (np.cumsum(is_leader, dtype=np.int32) - 1)[leader]
        self.members = np.argsort(self.of_launch, kind="stable")
        call = self.of_launch[self.members]
        end = launches.end[self.members]
        self.offsets = np.append(np.flatnonzero(changes(call)), len(call))
        self.time = np.add.reduceat(end - uncovered_start(launches.start[self.members], end, call), self.offsets[:-1])
        keys = (
            analysis.lane,
            analysis.placed.regime,
            analysis.placed.phase,
            analysis.calls.site,
            analysis.placed.leftover.view(np.int8),
        )
        self.measurement, first = group(*(key[self.leader] for key in keys))
        self.first_launch = self.leader[first]
        self.counts = np.bincount(self.measurement)
        self.starts = np.cumsum(self.counts) - self.counts

    def sum(self, per_launch: NDArray[Any]) -> NDArray[Any]:
        """Returns the sum of a per-launch column over each call."""
        return np.add.reduceat(per_launch[self.members], self.offsets[:-1])

    def ranked(self, values: NDArray[Any]) -> Ints:
        """Returns the calls sorted by measurement, then by value."""
        order = np.argsort(values)
        # NumPy radix-sorts keys of 16 bits or fewer
        narrow = self.measurement.astype(np.min_scalar_type(len(self.counts)))
        return order[np.argsort(narrow[order], kind="stable")]

    def quantile(self, ranked: NDArray[Any], fraction: float) -> NDArray[np.float64]:
        position = (self.counts - 1) * fraction
        low = ranked[self.starts + np.floor(position).astype(np.int64)]
        high = ranked[self.starts + np.ceil(position).astype(np.int64)]
        return np.asarray(low + (high - low) * (position % 1), np.float64)

    def trimmed_mean(self, ranked: Ints) -> NDArray[np.float64]:
        """Returns each measurement's mean without the fastest and the slowest tenth of its calls.

        With three or more calls, at least one is dropped at each end.
        """
        cut = np.where(self.counts > 2, np.maximum(self.counts // 10, 1), 0)
        cumulative = np.append(0, np.cumsum(ranked))
        return np.asarray(
            (cumulative[self.starts + self.counts - cut] - cumulative[self.starts + cut]) / (self.counts - 2 * cut)
        )

    def median(self, per_launch: NDArray[Any]) -> NDArray[np.float64]:
        values = self.sum(per_launch)
        return self.quantile(values[self.ranked(values)], 0.5)
