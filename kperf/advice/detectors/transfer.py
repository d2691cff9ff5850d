"""Detects large host-device copies that use pageable memory, or that do not overlap with compute."""

from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.proposal import Proposal, shortened
from kperf.advice.step import AnalysedStep, Call, launches_of, site, total_bytes, total_us
from kperf.records import families
from kperf.replay.edits import Edit, together

LARGE_BYTES = 256 * 1024  # a smaller copy is latency-bound
_MAX_PAGEABLE_SOL_PCT = 45  # of the link's bandwidth; pinned copies are faster than this
_MIN_EXPOSED_SHARE = 0.5  # of a copy's time, during which nothing else runs


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    launches = step.sample.launches
    kernels = step.sample.kernels
    large_copies = [call for call in step.of_family(families.TRANSFER) if total_bytes([call]) >= LARGE_BYTES]
    copies = [call for call in large_copies if "PtoP" not in call.row.label and step.is_unexplained(call)]
    trace_marks_pageable = any(kernel.pageable for kernel in kernels)

    def is_pageable(call: Call) -> bool:
        if trace_marks_pageable:
            return any(kernels[launches[index].kernel].pageable for index in call.launches)
        if not call.row.sol_pct or call.row.sol_pct >= _MAX_PAGEABLE_SOL_PCT:
            return False
        return any(_is_blocking(step, index) for index in call.launches)

    def is_exposed(call: Call) -> bool:
        return sum(launches[index].own for index in call.launches) > 1e3 * _MIN_EXPOSED_SHARE * call.time_us

    if pageable := [call for call in copies if is_pageable(call)]:
        yield _pin(step, pageable)
    elif exposed := [call for call in copies if is_exposed(call)]:
        yield _overlap(step, exposed)


def _is_blocking(step: AnalysedStep, launch: int) -> bool:
    call = step.sample.launches[launch].host_call
    return call >= 0 and step.sample.host_calls[call].blocking


def _uploads(calls: list[Call]) -> list[Call]:
    return [call for call in calls if "HtoD" in call.row.label]


def _is_mostly_uploads(calls: list[Call]) -> bool:
    return total_us(_uploads(calls)) >= total_us(calls) / 2


def _upload_waits(step: AnalysedStep, calls: list[Call]) -> frozenset[int]:
    """Returns the uploads' API calls, and the synchronization that follows each one without `non_blocking`."""
    host_calls = step.sample.host_calls
    copy_calls = {step.sample.launches[index].host_call for index in launches_of(_uploads(calls))}
    next_calls = {index + 1 for index in copy_calls if index + 1 < len(host_calls)}
    return frozenset(copy_calls | {index for index in next_calls if "Synchronize" in host_calls[index].name})


def _site(calls: list[Call]) -> str:
    ops = [text.name for text in calls[0].enclosing if text.kind == "op"]
    return site(((call.time_us, call.enclosing) for call in calls), ops[-1] if ops else calls[0].row.label)


def _pin(step: AnalysedStep, calls: list[Call]) -> Proposal:
    link_gbs = step.ceiling("host_link")

    def edit(scenario: int) -> Edit:
        rate_gbs = (link_gbs or constants.DEFAULT_HOST_LINK_GBS) * step.typical_sol("pinned_copy")[scenario]
        faster_copies = shortened(calls, lambda call: total_bytes([call]) / rate_gbs / 1e3)
        return together([faster_copies, Edit(unblocked=_upload_waits(step, calls))])

    amounts = {"bytes": total_bytes(calls)}
    figures = {"to_gpu": _is_mostly_uploads(calls), "link": link_gbs}
    return Proposal("pin-memory", edit, calls, amounts=amounts, figures=figures, site=_site(calls))


def _overlap(step: AnalysedStep, calls: list[Call]) -> Proposal:
    busy_us = sum(launch.own for launch in step.sample.launches) / 1e3
    copies_us = total_us(calls)
    # Copies that take longer than the kernels cannot be hidden completely.
    hideable_share = min((busy_us - copies_us) / copies_us, 1)

    def edit(scenario: int) -> Edit:
        share_left = 1 - hideable_share * constants.OVERLAPPED_COPY_SHARE[scenario]
        if share_left:
            copies = shortened(calls, lambda call: share_left * call.time_us)
        else:
            copies = Edit(moved=frozenset(launches_of(calls)))
        return together([copies, Edit(unblocked=_upload_waits(step, calls))])

    amounts = {"bytes": total_bytes(calls)}
    figures = {"to_gpu": _is_mostly_uploads(calls)}
    return Proposal("overlap-copies", edit, calls, amounts=amounts, figures=figures, site=_site(calls))
