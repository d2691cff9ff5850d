"""Detects large collectives that do not overlap with compute."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from kperf.advice import constants
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, Call
from kperf.records import families
from kperf.replay.edits import Edit
from kperf.replay.ranks import Rendezvous

_MIN_BYTES = 1 << 20  # a smaller message is latency-bound, and splitting it into chunks only adds latency
_MIN_EXPOSED_SHARE = 0.7  # of a group's transfer time; below it, the group is already overlapped except for its tail
# About half of a step's other work can run alongside: the backward pass, or the GEMMs next to the collectives.
_OVERLAPPABLE_SHARE = 0.5
_KINDS = ("allreduce", "allgather", "reducescatter", "alltoall")

Collectives = dict[int, Rendezvous]  # by launch


def _exposed_us(collectives: Iterable[Rendezvous]) -> float:
    return sum(collective.exposed_us for collective in collectives)


def _exposed_collectives(rendezvous: Mapping[int, Rendezvous]) -> Collectives:
    by_group: dict[int, Collectives] = defaultdict(dict)
    for launch, collective in rendezvous.items():
        if collective.kind in _KINDS and collective.bytes and collective.bytes >= _MIN_BYTES:
            by_group[collective.group][launch] = collective
    exposed: Collectives = {}
    for collectives in by_group.values():
        transfer_us = sum(collective.transfer_us for collective in collectives.values())
        if _exposed_us(collectives.values()) >= _MIN_EXPOSED_SHARE * transfer_us:
            exposed |= collectives
    return exposed


def _purpose(step: AnalysedStep, collectives: Collectives, calls: list[Call]) -> str | None:
    """Returns gradients, experts or layers; or None if they are already asynchronous and nothing is left to overlap."""
    if any(call.inside(r".*AccumulateGrad") for call in calls):  # the hooks of DistributedDataParallel
        return None
    if not any(min(call.launches) > min(collectives) for call in step.of_family(*families.MATRIX)):
        return "gradients"
    all_to_all_us = _exposed_us(collective for collective in collectives.values() if collective.kind == "alltoall")
    return "experts" if all_to_all_us > _exposed_us(collectives.values()) / 2 else "layers"


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    collectives = _exposed_collectives(step.rendezvous)
    calls = [call for call in step.calls if not collectives.keys().isdisjoint(call.launches)]
    if not collectives or not (purpose := _purpose(step, collectives, calls)):
        return
    exposed_us = _exposed_us(collectives.values())
    compute_ns = sum(launch.own for index, launch in enumerate(step.sample.launches) if index not in step.rendezvous)
    overlappable_us = _OVERLAPPABLE_SHARE * compute_ns / 1e3
    hidden_share = constants.HIDDEN_BEHIND_BACKWARD if purpose == "gradients" else constants.HIDDEN_IN_A_LAYER

    def edit(scenario: int) -> Edit:
        share = min(hidden_share[scenario], overlappable_us / exposed_us)
        durations_us = {
            launch: collective.transfer_us - share * collective.exposed_us for launch, collective in collectives.items()
        }
        return Edit(durations_us)

    longest = max(collectives.values(), key=lambda collective: collective.exposed_us)
    figures = {"way": purpose, "hidden": hidden_share, "longest": longest}
    amounts = {"time_us": exposed_us, "calls": len(collectives)}
    yield Proposal("overlap-collectives", edit, calls, amounts=amounts, figures=figures, explains=())
