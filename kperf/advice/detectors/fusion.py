"""Detects chains of small ops, each of which writes and rereads what a fused kernel would keep in registers."""

from collections.abc import Collection, Iterator
from itertools import groupby

from kperf.advice import constants
from kperf.advice.proposal import Proposal, fused
from kperf.advice.step import AnalysedStep, Call, total_us
from kperf.records import HIGH, LIKELY, families
from kperf.replay.edits import Edit, together

_FUSABLE = (families.ELEMENTWISE, families.COPY, families.REDUCTION, families.SOFTMAX, families.NORM, families.INDEXING)


def _chains(step: AnalysedStep, skipped_launches: Collection[int]) -> list[list[Call]]:
    def is_fusable(call: Call) -> bool:
        if call.family not in _FUSABLE or any(index in skipped_launches for index in call.launches):
            return False
        return call.is_pytorch_native and not call.has_kernel("sort|cub::")

    # A memset belongs to the kernel after it, and does not end a chain.
    calls = [call for call in step.calls if call.row.kind not in ("memset", "memcpy")]
    chains = (list(chain) for fusable, chain in groupby(calls, is_fusable) if fusable)
    return [chain for chain in chains if len(chain) > 1 or _is_slow_norm(chain[0])]


def _is_slow_norm(call: Call) -> bool:
    """Returns whether it is a norm that the compiler speeds up even with no neighbour to fuse it with."""
    if call.family != families.NORM or call.row.bound != "memory" or not call.row.sol_pct:
        return False
    return call.row.sol_pct < constants.SLOW_NORM_PCT


def _compiled_us(step: AnalysedStep, call: Call, scenario: int) -> float:
    """Returns the call's time once compiled. Generated norms, softmaxes and copies beat PyTorch's on some shapes."""
    if scenario == HIGH and call.family in (families.NORM, families.SOFTMAX, families.COPY) and call.row.floor_us:
        return min(call.time_us, call.row.floor_us / step.typical_sol("bandwidth").low)
    if scenario == LIKELY and call.row.floor_us and _is_slow_norm(call):
        return min(call.time_us, call.row.floor_us / step.typical_sol("compiled_norm").likely)
    return call.time_us


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    if not (chains := _chains(step, step.explained)):
        return

    def fused_us(chain: list[Call], scenario: int) -> float:
        return constants.FUSED_CHAIN_FACTOR[scenario] * max(_compiled_us(step, call, scenario) for call in chain)

    def edit(scenario: int) -> Edit:
        # At best, the compiler also saves much of what the remedies of earlier detectors would.
        compiled_chains = _chains(step, ()) if scenario == HIGH else chains
        return together(fused(step, chain, fused_us(chain, scenario)) for chain in compiled_chains)

    calls = [call for chain in chains for call in chain]
    figures = {
        "slowest": [call.row.label for call in max(chains, key=total_us)],
        "has_graphs": any(launch.in_graph for launch in step.sample.launches),
    }
    # Fusion does not shorten a chain's longest op, so that one may still be worth tuning.
    explains = [call for chain in chains for call in sorted(chain, key=lambda call: call.time_us)[:-1]]
    yield Proposal("compile", edit, calls, amounts={"chains": len(chains)}, figures=figures, explains=explains)
