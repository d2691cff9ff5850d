"""Detects the host preparing a batch, or doing other long work, while the GPU has nothing to run."""

from collections.abc import Iterator, Sequence

from kperf.advice import constants, pauses
from kperf.advice.pauses import Pause
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, site
from kperf.records import LOW, Estimate
from kperf.replay import loaders
from kperf.replay.constants import READY_BATCH_US
from kperf.replay.edits import Edit
from kperf.replay.loaders import Loader


def _period_left(loader: Loader) -> Estimate:
    """Returns the share of the time per batch that is left with as many workers as the cores allow."""
    if loader.workers is None or loader.worker_limit is None:
        return constants.LEFT_OF_HOST_WORK
    if loader.workers >= loader.worker_limit:
        return constants.LEFT_BY_CHEAPER_SAMPLES
    ideal = max(loader.workers, 1) / loader.worker_limit
    return Estimate._make(ideal**exponent for exponent in constants.WORKER_SCALING)


def _loader_proposal(step: AnalysedStep, loader: Loader) -> Proposal:
    period_left = _period_left(loader)
    longest = max(loaders.ranges_of(step.sample), key=lambda span: span.duration, default=None)
    name = step.sample.texts[longest.text].name if longest else "DataLoader"
    is_serial = not loader.has_workers and (loader.workers == 0 or "SingleProcess" in name)
    wait_left = constants.LEFT_OF_A_LOADER if is_serial else period_left
    loading_shares = step.program.loading_shares()

    def edit(scenario: int) -> Edit:
        if scenario == LOW and loader.source == "inferred":  # something else may have slowed the timed steps
            return Edit()
        return Edit(
            pauses={call: 1 - share * (1 - wait_left[scenario]) for call, share in loading_shares.items()},
            batch_period=period_left[scenario],
        )

    figures = {
        "loader": name,
        "wait_us": loader.wait_us,
        "source": loader.source,
        "has_workers": loader.has_workers,
        "workers": loader.workers,
        "worker_limit": loader.worker_limit,
    }
    enclosing = step.enclosing(longest.parent if longest else -1)
    amounts = {"time_us": sum(call.loading_us for call in step.program.api_calls)}
    return Proposal("loader-workers", edit, amounts=amounts, figures=figures, site=site([(1.0, enclosing)], name))


def _host_work_proposal(step: AnalysedStep, found: Sequence[Pause]) -> Proposal:
    longest = max(found, key=lambda pause: pause.call.host_work_us)
    next_label = pauses.next_label(step, longest)
    # A single enclosing range is the step itself, which says nothing.
    is_named = len(longest.enclosing) > 1
    default_site = longest.enclosing[0].name if is_named else f"before {next_label or 'the next step'}"
    host_calls = [pause.call.host_call for pause in found]
    return Proposal(
        "offload-host-work",
        lambda scenario: Edit(pauses=dict.fromkeys(host_calls, constants.LEFT_OF_HOST_WORK[scenario])),
        amounts={"time_us": sum(pause.call.host_work_us for pause in found)},
        figures={"next": next_label, "longest_us": longest.call.host_work_us, "op": longest.op and longest.op.name},
        site=site([(1.0, longest.enclosing)], default_site),
    )


def _holds_the_step_up(step: AnalysedStep, loader: Loader) -> bool:
    if not loader.has_workers:
        return bool(step.program.loading_shares())
    if loader.period_us:
        return True
    # More workers do not shorten the time to receive a batch that is ready.
    is_waiting = any(call.loading_us > 2 * READY_BATCH_US for call in step.program.api_calls)
    return loader.source == "traced" and is_waiting


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    if step.loader and _holds_the_step_up(step, step.loader):
        yield _loader_proposal(step, step.loader)
    if found := [pause for pause in pauses.recurring(step) if not pause.is_in_library]:
        yield _host_work_proposal(step, found)
