"""Detects chains of small ops, each of which writes and rereads what a fused kernel would keep in registers."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby

from kperf.advice import compiled, constants
from kperf.advice.proposal import Proposal, fused
from kperf.advice.step import AnalysedStep, Call, total_us
from kperf.records import HIGH, LIKELY, families
from kperf.replay.edits import Edit, together

_FUSABLE = (families.ELEMENTWISE, families.COPY, families.REDUCTION, families.SOFTMAX, families.NORM, families.INDEXING)


def find_chains(step: AnalysedStep, skipped_launches: Collection[int]) -> list[list[Call]]:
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


def _outside_the_model(step: AnalysedStep) -> set[int]:
    """Whoever has compiled the model already is told to compile the rest, so nothing is out of reach then."""
    return set() if step.is_compiled else compiled.update_launches(step)


def compiled_edit(step: AnalysedStep, chains: list[list[Call]], scenario: int) -> Edit:
    def fused_us(chain: list[Call]) -> float:
        return constants.FUSED_CHAIN_FACTOR[scenario] * max(_compiled_us(step, call, scenario) for call in chain)

    edit = together(fused(step, chain, fused_us(chain)) for chain in chains)
    if not (issuing_us := compiled.host_us(step, set(edit.host))):
        return edit
    host_share = constants.LEFT_OF_A_FUSED_LAUNCH[scenario] + compiled.entry_us(step, scenario) / issuing_us
    return replace(edit, host=dict.fromkeys(edit.host, host_share))


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    outside = _outside_the_model(step)
    chains = find_chains(step, step.explained | outside)
    if not chains or compiled.obstacle(step) == "double backward":
        return

    def edit(scenario: int) -> Edit:
        # At best, the compiler also saves much of what the remedies of earlier detectors would.
        return compiled_edit(step, find_chains(step, outside) if scenario == HIGH else chains, scenario)

    calls = [call for chain in chains for call in chain]
    figures = {
        "slowest": [call.row.label for call in max(chains, key=total_us)],
        "layer_stack": compiled.layer_stack(step),
        "has_graphs": any(launch.in_graph for launch in step.sample.launches),
    }
    # Fusion does not shorten a chain's longest op, so that one may still be worth tuning.
    explains = [call for chain in chains for call in sorted(chain, key=lambda call: call.time_us)[:-1]]
    yield Proposal("compile", edit, calls, amounts={"chains": len(chains)}, figures=figures, explains=explains)
