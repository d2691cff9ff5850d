"""The proposal that a detector returns, and the edits that several detectors share."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kperf.advice import constants
from kperf.advice.ops import Op, calls_of, host_calls_of
from kperf.advice.step import AnalysedStep, Call, launches_of, total_us
from kperf.records.runs import Row
from kperf.replay.edits import Edit


@dataclass(frozen=True)
class Proposal:
    """A remedy for one sample step. Its texts in data/remedies.toml are filled from the target, amounts and figures."""

    remedy: str
    edit: Callable[[int], Edit]  # takes a scenario
    calls: Sequence[Call] = ()  # the affected calls, which give the amounts `calls` and `time_us`, and the site
    target: Mapping[str, Any] = field(default_factory=dict)  # distinguishes it from other proposals of this remedy
    amounts: Mapping[str, float] = field(default_factory=dict)  # these are averaged over a regime's samples
    figures: Mapping[str, Any] = field(default_factory=dict)
    site: str | None = None
    explains: Sequence[Call] | None = None  # the calls that later detectors skip; None means all of `calls`
    waits: Collection[int] = ()  # the host calls whose blocking, or preceding pause, later detectors skip
    upper_bound: Edit | None = None  # bounds the gain; None means that everything it touches could take no time
    row: Row | None = None  # set if it concerns a single measurement
    needs: Collection[str] = ()  # remedies that must be applied before it, if they are findings too
    tried_edit: Callable[[int], Edit] | None = None  # what `kperf try` applies, if the user can do more

    @property
    def explained_calls(self) -> Sequence[Call]:
        return self.calls if self.explains is None else self.explains


def shortened(calls: Iterable[Call], new_us: Callable[[Call], float]) -> Edit:
    """Returns an edit that gives each call a new time, but never a longer one or less than the shortest kernel."""
    durations_us: dict[int, float] = {}
    for call in calls:
        factor = min(max(new_us(call), constants.SHORTEST_KERNEL_US) / call.time_us, 1)
        durations_us |= {index: factor * time_us for index, time_us in call.launches.items()}
    return Edit(durations_us)


def without_launches(step: AnalysedStep, indices: Iterable[int], host_share: float = 0) -> Edit:
    """Returns an edit that removes the launches, and all but `host_share` of the host's time for issuing them."""
    launches = {index: step.sample.launches[index] for index in indices}
    host = {launch.host_call: host_share for launch in launches.values() if not launch.in_graph}
    return Edit(dict.fromkeys(launches, 0), host=host)


def without_ops(ops: Sequence[Op]) -> Edit:
    """Returns an edit that removes the ops with their launches, their synchronizations and their host time."""
    host_calls = host_calls_of(ops)
    return Edit(
        durations=dict.fromkeys(launches_of(calls_of(ops)), 0.0),
        host=dict.fromkeys(host_calls, 0.0),
        costs=dict.fromkeys(host_calls, 0.0),
        unblocked=frozenset(host_calls),
    )


def fused(step: AnalysedStep, calls: list[Call], new_us: float, host_share: float = 0) -> Edit:
    """Returns an edit that replaces the calls with one launch.

    That launch takes the place of the longest one, because the longest is the one that other changes shorten.
    """
    traced_us = {index: time_us for call in calls for index, time_us in call.launches.items()}
    longest = max(traced_us, key=traced_us.__getitem__)
    durations_us = dict.fromkeys(traced_us, 0.0)
    durations_us[longest] = min(max(new_us, constants.SHORTEST_KERNEL_US), total_us(calls))
    return replace(without_launches(step, sorted(traced_us)[1:], host_share), durations=durations_us)
