"""Gathers the detectors' proposals for a regime's sample steps, and keeps those that are worth a finding."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from kperf.advice import remedies
from kperf.advice.changes import Change, Gain, common_figures, stack_of
from kperf.advice.detectors import DETECTORS, KERNEL_DETECTORS, tune
from kperf.advice.estimator import Estimator
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, Lateness, largest, site_of, total_us
from kperf.records import LIKELY, Estimate, sample
from kperf.records.runs import GainBasis, Regime
from kperf.replay.regime import RankSamples, Replay
from kperf.roofline.hardware import Profile

# Shares of the step, in percent.
MIN_GAIN_PCT = 2.0  # a smaller gain is lost in the noise between runs
MIN_OWN_KERNEL_GAIN_PCT = 0.5  # the user's own kernel can be timed alone, so a smaller gain shows
LARGE_PCT = 5.0
_HIDDEN_PCT = 10.0  # the extra gain, with a faster host, for which a hidden change is listed
_MIN_OWN_TIME_GAIN_PCT = 15.0  # of a benchmarked kernel's own time, however small it is beside the others


class JobReplay(NamedTuple):
    """What a job adds to the sample steps of one rank."""

    ranks: Sequence[RankSamples]  # that rank first, and then a few others
    lateness: Lateness | None
    is_complete: bool  # no rank of the job is missing, so what looks like transfer is not waiting


def rank_samples(regime: Regime) -> RankSamples | None:
    line = regime.timeline
    if not line or not line.samples:
        return None
    return RankSamples(sample.unpack(line.samples), line.steps or 0, bool(line.stall_us))


class Advisor:
    def __init__(self, regime: Regime, profile: Profile | None, job: JobReplay) -> None:
        rank = job.ranks[0]
        self.regime = regime
        self.stack = stack_of(regime)
        self.replay = Replay(job.ranks, job.lateness.lead_us if job.lateness else 0)
        self.steps = [
            AnalysedStep(
                sample=sample_step,
                program=program,
                rows=regime.run.rows_at_expected_work,
                profile=profile,
                regime=regime.name,
                is_kernel_benchmark=regime.is_kernel_benchmark,
                repeats=rank.steps,
                stack=self.stack,
                rendezvous=rank.rendezvous[index] if job.is_complete else {},
                lateness=job.lateness,
                peak_memory_bytes=regime.timeline.peak_memory_bytes if regime.timeline else None,
                loader=self.replay.loader,
            )
            for index, (sample_step, program) in enumerate(zip(rank.samples, self.replay.programs, strict=True))
        ]
        self.estimator = Estimator(self.replay, self.steps)

    @property
    def untraced_us(self) -> float:
        """The mean steady step with no profiler attached."""
        return self.estimator.step_us

    @cached_property
    def changes(self) -> list[Change]:
        """Every change that a detector proposes and that this stack's user can make."""
        offered = remedies.offered(self.stack)
        proposals: dict[tuple[str, str], list[Proposal | None]] = defaultdict(lambda: [None] * len(self.steps))
        for index, step in enumerate(self.steps):
            for detect in KERNEL_DETECTORS if self.regime.is_kernel_benchmark else DETECTORS:
                for proposal in [proposal for proposal in detect(step) if proposal.remedy in offered]:
                    proposals[proposal.remedy, json.dumps(proposal.target, sort_keys=True)][index] = proposal
                    step.explained.update(launch for call in proposal.explained_calls for launch in call.launches)
                    step.explained_waits.update(proposal.waits)
        return [self._change(remedy, target, by_step) for (remedy, target), by_step in proposals.items()]

    def _change(self, remedy: str, target: str, proposals: Sequence[Proposal | None]) -> Change:
        """Amounts are means per step. The other figures come from the sample step with most of the change's time."""
        shown = [(step, proposal) for step, proposal in zip(self.steps, proposals, strict=True) if proposal]
        amounts: dict[str, float] = defaultdict(float)
        for step, proposal in shown:
            in_step = {"calls": len(proposal.calls), "time_us": total_us(proposal.calls), **proposal.amounts}
            for name, amount in in_step.items():
                amounts[name] += step.sample.weight * amount

        def weighted_us(pair: tuple[AnalysedStep, Proposal]) -> float:
            step, proposal = pair
            return step.sample.weight * (proposal.amounts.get("time_us") or total_us(proposal.calls))

        main_step, main = max(shown, key=weighted_us)
        figures = common_figures(self.regime)
        figures["is_amd"] |= any(call.name.startswith("hip") for call in main_step.sample.host_calls)
        figures["is_training"] = any(step.is_training for step in self.steps)
        figures["is_compiled"] = any(step.is_compiled for step in self.steps)
        figures["share"] = 1.0 if main_step.sample.is_part else sum(step.sample.weight for step, _ in shown)
        figures["largest"] = largest(main.calls) if main.calls else None
        figures |= {**main.target, **amounts, **main.figures}
        return Change(remedy, target, main.site or site_of(main.calls), figures, main.row, proposals)

    def tuning(self, rows: Collection[int], share_of_sol: float) -> Change:
        """Returns the change in which the rows at these positions reach a share of the speed of light."""
        shares = Estimate(share_of_sol, share_of_sol, share_of_sol)
        proposals = [
            tune.proposal_at_sol(step, [call for call in step.calls if call.row.position in rows], shares)
            for step in self.steps
        ]
        return Change("tune", "", "", {}, None, proposals)

    def gains(self) -> list[Gain]:
        """Returns the changes that are worth a finding, each with what it saves alone."""
        likely = [(change, self.estimator.gain_us(change.edits[LIKELY])) for change in self.changes]
        has_large = any(gain_us >= LARGE_PCT / 100 * self.untraced_us for _, gain_us in likely)
        gains = []
        for change, gain_us in likely:
            hidden_us = self._behind_loader_us(change, gain_us) if has_large else self._hidden_us(change, gain_us)
            if hidden_us or self._is_worthwhile(change, gain_us):
                saved_us = self.estimator.estimate([change])
                gains.append(
                    Gain(change, saved_us, 100 * gain_us / (self._own_us(change) or self.untraced_us), hidden_us)
                )
        return gains

    def _own_us(self, change: Change) -> float | None:
        """Returns the time of the change's own kernels, if they are judged against that and not against a step."""
        return change.figures["time_us"] if self.regime.gain_basis is GainBasis.OWN_CALLS else None

    def joint_gain_us(self, gains: Sequence[Gain]) -> float:
        return self.estimator.gain_us(self.estimator.combined([gain.change for gain in gains]))

    @cached_property
    def _step_without_stalls_us(self) -> float:
        """A long stall must not hide what the rest of the step could save."""
        stalled_us = max(self.replay.timed_excess_us, 0)
        stalled_us += sum(step.sample.weight * task.stall_us for step in self.steps for task in step.program.tasks)
        busy_us = sum(step.sample.weight * launch.own for step in self.steps for launch in step.sample.launches) / 1e3
        return max(self.untraced_us - stalled_us, min(busy_us, self.untraced_us))

    def _is_worthwhile(self, change: Change, gain_us: float) -> bool:
        if change.edits[LIKELY][0].on_time:  # that a straggler costs little is worth knowing, since it looks costly
            return True
        if (own_us := self._own_us(change)) and gain_us >= _MIN_OWN_TIME_GAIN_PCT / 100 * own_us:
            return True
        is_own_kernel = change.definition.kind == "kernel" and change.figures.get("is_library_kernel") is False
        least_pct = MIN_OWN_KERNEL_GAIN_PCT if is_own_kernel else MIN_GAIN_PCT
        return gain_us > 0 and gain_us >= least_pct / 100 * self._step_without_stalls_us

    @cached_property
    def _loader_fix(self) -> tuple[Change, float] | None:
        """The change that lets a loader's workers keep up, and what it saves. None unless they set the pace."""
        fix = next((change for change in self.changes if change.remedy == "loader-workers"), None)
        if not (fix and self.replay.loader and self.replay.loader.period_us):
            return None
        return fix, self.estimator.gain_us(fix.edits[LIKELY])

    def _behind_loader_us(self, change: Change, gain_us: float) -> float | None:
        """Nothing else saves time while a loader's workers set the pace. Returns the gain once they keep up."""
        if not self._loader_fix:
            return None
        loader_fix, loader_gain_us = self._loader_fix
        if change is loader_fix:
            return None
        later_us = self.estimator.gain_us(self.estimator.combined([loader_fix, change])) - loader_gain_us
        return later_us if later_us - gain_us >= LARGE_PCT / 100 * (self.untraced_us - loader_gain_us) else None

    def _hidden_us(self, change: Change, gain_us: float) -> float | None:
        """Where the host and the GPU are equally slow, no one change saves much. Returns its gain with a fast host."""
        estimator = self.estimator
        with_fast_host = estimator.together([estimator.fast_host, change.edits[LIKELY]])
        hidden_us = estimator.gain_us(with_fast_host) - estimator.host_bound_us
        return hidden_us if hidden_us - gain_us >= _HIDDEN_PCT / 100 * self.untraced_us else None
