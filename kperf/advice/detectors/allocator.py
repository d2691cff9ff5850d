"""Detects memory that is returned to the driver in every step, only to be allocated again."""

import re
from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, site
from kperf.replay.edits import Edit

_ALLOCATES = re.compile(
    r"(cuda|hip)(Malloc(Managed|Pitch|Host)?|Host(Alloc|Malloc))$|(cu|hip)Mem(Alloc|Create|Map|SetAccess)$"
)
_FREES = re.compile(r"(cuda|hip)(Free(Host)?|HostFree)$|(cu|hip)Mem(Free|Release|Unmap)$")


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    calls = step.sample.host_calls
    names = [call.name.partition("_")[0] for call in calls]  # without a version suffix such as _v2
    allocations = [index for index, name in enumerate(names) if _ALLOCATES.match(name)]
    frees = [index for index, name in enumerate(names) if _FREES.match(name)]
    # An allocator that only allocates is still warming up.
    if not (allocations and frees and step.is_steady):
        return
    memory_calls = {*allocations, *frees}
    costs_us = {call.host_call: call.cost_us for call in step.program.api_calls if call.host_call in memory_calls}

    def edit(scenario: int) -> Edit:
        share_left = constants.LEFT_OF_AN_ALLOCATION[scenario]
        new_costs_us = {index: share_left * cost_us for index, cost_us in costs_us.items()}
        return Edit(unblocked=frozenset(frees), costs=new_costs_us)

    yield Proposal(
        "keep-allocator-cache",
        edit,
        amounts={"time_us": sum(costs_us.values()), "allocations": len(allocations), "frees": len(frees)},
        figures={"allocating": calls[allocations[0]].name, "freeing": calls[frees[0]].name},
        site=site(((1.0, step.enclosing(calls[index].range)) for index in frees), calls[frees[0]].name),
        waits=frees,
    )
