"""Detects a straggler: a rank that the others wait for."""

from collections.abc import Iterator

from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep
from kperf.replay.edits import Edit
from kperf.wording import listed_ranks


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    if lateness := step.lateness:
        yield Proposal(
            "straggler",
            lambda scenario: Edit(on_time=True),
            target={"ranks": lateness.ranks},
            figures=lateness._asdict(),
            site=", ".join(filter(None, (listed_ranks(lateness.ranks), lateness.site))),
        )
