"""What may tell why a measurement is slow: how its chief kernel is launched, its counters, and sampled metrics."""

import math
from functools import cached_property

import numpy as np

from kperf import limits
from kperf.records import Launch, counters
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import changes, split, totals
from kperf.trace.measurements import gpu_metrics
from kperf.trace.measurements.call_table import CallTable, Uses
from kperf.trace.tables import Ints

_NOTHING = Launch()


class Evidence:
    def __init__(self, analysis: Analysis, calls: CallTable, uses: Uses) -> None:
        self.found = analysis
        self.calls = calls
        order = np.lexsort((-uses.spent, uses.measurement))
        chief = order[changes(uses.measurement[order])]
        self._example = uses.first[chief].tolist()
        self._share = (uses.spent[chief] / totals(uses.measurement, uses.spent, len(chief))).tolist()
        self._mean_us = (uses.spent[chief] / uses.launches[chief] / 1e3).tolist()
        self._uses = uses
        self._chief = chief

    def of(self, index: int) -> tuple[Launch, dict[str, float]]:
        """Also returns the counters that add up over a call, such as `counted_bytes`."""
        trace = self.found.trace
        example = self._example[index]
        symbol = trace.symbols[trace.launches.symbol.item(example)]
        sampled = self._sampled.get(index, {})
        counted = self._counted.get(index, {})
        sums = dict(self._sums.get(index, {}))
        if sampled.get("dram_pct", 0) >= gpu_metrics.LEAST_DRAM_PCT and "dram_bytes" in sampled:
            sums.setdefault("counted_bytes", sampled["dram_bytes"])
        if symbol.kind != "kernel":
            return _NOTHING, sums
        gpu = trace.gpus.get((trace.launches.process.item(example), trace.launches.device.item(example)))
        blocks = math.prod(map(int, symbol.grid.split("x"))) if symbol.grid else 0
        figures = {name: value for name, value in (sampled | counted).items() if name in counters.FIGURES}
        source = self.found.counted.source if counted else "sampled"
        launch = Launch(
            self._mean_us[index],
            self._share[index],
            blocks if 0 < blocks <= limits.COUNT else None,
            sms=gpu and gpu.sms,
            capability=gpu and gpu.capability,
            counters=counters.pack(counters.Counters(source, **figures)) if figures else None,
            **symbol.block._asdict(),
        )
        return launch, sums

    @cached_property
    def _sums(self) -> dict[int, dict[str, float]]:
        """Each measurement's median over the calls of which all kernels have the counter."""
        counted = self.found.counted
        calls = self.calls
        found: dict[int, dict[str, float]] = {}
        is_kernel = self.found.trace.per_launch([symbol.kind == "kernel" for symbol in self.found.trace.symbols])
        for name in sorted(counted.figures.keys() - counters.FIGURES):
            per_call = calls.sum(np.where(is_kernel, counted.of(name), 0))
            per_call[calls.sum(is_kernel.astype(np.int32)) == 0] = np.nan
            _add_medians(found, name, calls.measurement, per_call)
        return found

    @cached_property
    def _counted(self) -> dict[int, dict[str, float]]:
        found: dict[int, dict[str, float]] = {}
        if self.found.counted.figures:
            rows = np.flatnonzero(np.isin(self._uses.of_launch, self._chief))
            measurement = self._uses.measurement[self._uses.of_launch[rows]]
            for name in self.found.counted.figures.keys() & counters.FIGURES:
                _add_medians(found, name, measurement, self.found.counted.of(name, rows))
        return found

    @cached_property
    def _sampled(self) -> dict[int, dict[str, float]]:
        trace = self.found.trace
        calls = self.calls
        found: dict[int, dict[str, float]] = {}
        if trace.metrics:
            start = trace.launches.start[calls.leader]
            end = np.maximum.reduceat(trace.launches.end[calls.members], calls.offsets[:-1])
            figures = gpu_metrics.of_calls(trace, calls.leader, start, end, calls.time)
            if "dram_gbs" in figures:
                figures["dram_bytes"] = figures.pop("dram_gbs") * calls.time
            for name, values in figures.items():
                _add_medians(found, name, calls.measurement, values)
        return found


def _add_medians(found: dict[int, dict[str, float]], name: str, measurement: Ints, values: gpu_metrics.Floats) -> None:
    """A measurement gets a figure only if most of its calls have one. The others may be calls of another size."""
    known = np.flatnonzero(np.isfinite(values))
    number = np.bincount(measurement)
    for index, rows in split(measurement[known]).items():
        if 2 * len(rows) > number[index]:
            found.setdefault(index, {})[name] = float(np.median(values[known[rows]]))
