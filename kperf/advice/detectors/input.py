"""Detects the host preparing a batch, or doing other long work, while the GPU has nothing to run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kperf.advice import constants
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, site
from kperf.records.sample import Range
from kperf.replay.edits import Edit
from kperf.replay.program import ApiCall

_MIN_PAUSE_US = 1500  # issuing one launch never takes this long


class Pauses(NamedTuple):
    """Maps host calls to the share of the host's work before them that is of each kind."""

    loading: dict[int, float]  # in a data loader
    other: dict[int, float]  # in any other long pause


def find_pauses(step: AnalysedStep) -> Pauses:
    loaders = _loader_ranges(step)
    pauses = Pauses({}, {})
    for call, untraced_work_us in zip(step.program.api_calls, step.program.host_work_us(1), strict=True):
        if not call.host_work_us:
            continue
        start, end = _host_work_interval(step, call)
        overlaps = [min(end, loader.start + loader.duration) - max(start, loader.start) for loader in loaders]
        loading_share = max(overlaps, default=0) / (end - start)
        if loading_share > 0:
            pauses.loading[call.host_call] = min(loading_share, 1)
        elif untraced_work_us > _MIN_PAUSE_US and not _is_in_optimizer(step, (start + end) / 2):
            pauses.other[call.host_call] = 1.0
    return pauses


def _loader_ranges(step: AnalysedStep) -> list[Range]:
    return [span for span in step.sample.ranges if step.sample.texts[span.text].kind == "loader"]


def _host_work_interval(step: AnalysedStep, call: ApiCall) -> tuple[float, float]:
    """Returns when the host's work before the call began and ended, in nanoseconds."""
    sample = step.sample
    end = sample.host_calls[call.host_call].start if call.host_call < len(sample.host_calls) else sample.host_end
    return end - 1e3 * call.host_work_us, end


def _ranges_at(step: AnalysedStep, time_ns: float) -> list[int]:
    return [
        index for index, span in enumerate(step.sample.ranges) if span.start <= time_ns < span.start + span.duration
    ]


def _is_in_optimizer(step: AnalysedStep, time_ns: float) -> bool:
    """Returns whether an optimizer is running. It loops over its parameters, which no other thread can take over."""
    return any(step.range_name(index).startswith("Optimizer.step") for index in _ranges_at(step, time_ns))


def _total_us(step: AnalysedStep, shares: Mapping[int, float]) -> float:
    return sum(
        shares[call.host_call] * call.host_work_us for call in step.program.api_calls if call.host_call in shares
    )


def _shorter_pauses(shares: Mapping[int, float], share_left: float) -> Edit:
    return Edit(pauses={call: 1 - share * (1 - share_left) for call, share in shares.items()})


def _loader_proposal(step: AnalysedStep, shares: Mapping[int, float]) -> Proposal:
    loader = max(_loader_ranges(step), key=lambda span: span.duration)
    name = step.sample.texts[loader.text].name
    share_left = constants.LEFT_OF_A_LOADER if "SingleProcess" in name else constants.LEFT_OF_HOST_WORK
    return Proposal(
        "loader-workers",
        lambda scenario: _shorter_pauses(shares, share_left[scenario]),
        amounts={"time_us": _total_us(step, shares)},
        figures={"loader": name, "has_workers": "MultiProcessing" in name},
        site=site([(1.0, step.enclosing(loader.parent))], name),
    )


def _host_work_proposal(step: AnalysedStep, shares: Mapping[int, float]) -> Proposal:
    api_calls = step.program.api_calls
    longest = max((call for call in api_calls if call.host_call in shares), key=lambda call: call.host_work_us)
    start, end = _host_work_interval(step, longest)
    open_ranges = _ranges_at(step, (start + end) / 2)
    enclosing = list(step.enclosing(open_ranges[-1])) if open_ranges else []
    next_label = None
    if next_call := next((call for call in api_calls if call.host_call >= longest.host_call and call.launches), None):
        next_label = step.rows[step.sample.launches[next_call.launches[0]].measurement].label
    # A single enclosing range is the step itself, which says nothing.
    default_site = enclosing[0].name if len(enclosing) > 1 else f"before {next_label or 'the next step'}"
    return Proposal(
        "offload-host-work",
        lambda scenario: _shorter_pauses(shares, constants.LEFT_OF_HOST_WORK[scenario]),
        amounts={"time_us": _total_us(step, shares)},
        figures={"next": next_label, "longest_us": longest.host_work_us},
        site=site([(1.0, enclosing)], default_site),
    )


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    pauses = find_pauses(step)
    unexplained = {call: share for call, share in pauses.other.items() if call not in step.explained_waits}
    if pauses.loading:
        yield _loader_proposal(step, pauses.loading)
    # In a trace of a single step, a pause may be start-up or the profiler's own work.
    if unexplained and step.repeats > 1 and step.is_steady:
        yield _host_work_proposal(step, unexplained)
