"""How `kperf try` ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from kperf.present import experiments, findings
from kperf.present.document import Block, Code, Heading, WithCode
from kperf.records.runs import Finding, GainBasis
from kperf.wording import size

_SHOWN = 5  # findings


def blocks(record: Mapping[str, Any], left: Sequence[Finding]) -> list[Block]:
    page: list[Block] = [record["conclusion"]]
    if record["changes"]:
        page += [
            *experiments.gains(record["changes"]),
            f"As written, the memory peaks at {size(record['peak_memory_bytes'])}.",
        ]
    page += [*record.get("failures", ()), *record["notes"]]
    if record["patch"]:
        page += [Heading("The patch", 3), Code(record["patch"])]
    if record["by_hand"]:
        page += [Heading("What else to change" if record["patch"] else "What to change", 3)]
        page += map(WithCode, record["by_hand"])
    if left:
        page.append(Heading("Findings that remain", 3))
    for finding in left[:_SHOWN]:
        page.append(WithCode(f"{findings.sentence(finding, GainBasis.STEP)} {finding.change} Where: {finding.site}"))
    return page + ([f"`kperf advise` lists {len(left) - _SHOWN} more."] if len(left) > _SHOWN else [])
