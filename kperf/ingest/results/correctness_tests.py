"""Marks the subject's rows as correct or wrong, from the JUnit results of its correctness tests."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kperf.errors import InputError, NotForIngest
from kperf.ingest.results import junit, junit_cases
from kperf.ingest.results.junit_cases import Case
from kperf.parsing import files
from kperf.records import Measurement, Reading, dtypes
from kperf.records.nights import CORRECTNESS, ERROR, FAILED, PASSED, SKIPPED
from kperf.wording import count


def recognises(path: Path) -> bool:
    """Returns whether the file is a JUnit report with no timings. One that is damaged is known by its name."""
    name = path.name.lower()
    if not name.removesuffix(".gz").endswith(".xml") or junit.is_named_as_benchmarks(path):
        return False
    try:
        text = files.read_text(path)
    except InputError:
        return "test" in name
    return not junit.has_times(text) and ("test" in name or "<testcase" in text)


def applied(reading: Reading, paths: Sequence[Path]) -> Reading:
    """Returns the reading with the tests' verdicts on its rows, and with the tests that did not pass."""
    if not reading.subject:
        warning = f"Ignored {', '.join(path.name for path in paths)}, since this file names no implementation."
        return replace(reading, warnings=[*reading.warnings, warning])
    cases = [case for path in paths for case in _cases(path)]
    labels = {_op_key(row.subject.label): row.subject.label for row in reading.measurements}
    by_label = defaultdict(list)
    problems = []
    for case, op in zip(cases, junit_cases.ops_of(cases), strict=True):
        if op is None and case.outcome != PASSED:  # a similar name may raise a doubt, but does not clear an op
            op = labels.get(_op_key(re.sub(r"^test_?|_op$", "", case.function)))
        label = labels.get(_op_key(op or ""))
        if label and case.outcome != SKIPPED:
            by_label[_op_key(label)].append(case)
        if case.outcome != PASSED:
            problems.append(case.problem(CORRECTNESS, label or op))
    tested = _tested_impl(reading, cases)
    rows = [
        _with_verdict(row, by_label[_op_key(row.subject.label)]) if row.subject.impl == tested else row
        for row in reading.measurements
    ]

    warnings = list(reading.warnings)
    if failed := [problem for problem in problems if problem.outcome == FAILED]:
        warnings.append(junit_cases.described(failed, "correctness test", "failed"))
    if wrong := [row for row in rows if row.subject.impl == tested and row.subject.correct is False]:
        warnings.append(f"{tested} is wrong in {count(len(wrong), 'row')}. Those have no floor and no rank.")
    if unmatched := [problem.test for problem in failed if problem.op not in labels.values()]:
        warnings.append(f"No row is marked for {junit_cases.listed(unmatched)}: the op is unknown or has no benchmark.")
    if errors := [problem for problem in problems if problem.outcome == ERROR]:
        warnings.append(junit_cases.described(errors, "correctness test", "could not run"))
    return replace(reading, measurements=rows, problems=[*reading.problems, *problems], warnings=warnings)


def _cases(path: Path) -> list[Case]:
    try:
        return junit_cases.parse(path, files.read_text(path)).cases
    except NotForIngest as error:  # that would skip the night, as if it were not for kperf
        raise InputError.at(path, None, "has no JUnit testcase; run the tests again, or remove the file") from error


def _op_key(op: str) -> str:
    """Returns a name under which `LayerNormFwdOp`, `LayerNormFwdKernel` and `layer_norm` are one op."""
    return re.sub(r"(?<=.)fwd$", "", re.sub(r"[\W_]", "", re.sub(r"(Op|Kernel)$", "", op)).lower())


def _tested_impl(reading: Reading, cases: list[Case]) -> str | None:
    """Returns the implementation whose package the tests name, since --subject may name a rival. Else the subject."""
    packages = Counter(case.properties.get("op_module", "").partition(".")[0].casefold() for case in cases)
    impls = {row.subject.impl.casefold(): row.subject.impl for row in reading.measurements if row.subject.impl}
    return next((impls[package] for package, _ in packages.most_common() if package in impls), reading.subject)


def _with_verdict(row: Measurement, cases: list[Case]) -> Measurement:
    """Tests of the row's own workload decide. Most tests use other shapes, and then all those of the op do."""
    if not cases or row.subject.correct is False:
        return row
    own_key = _workload_key(row.subject.workload or "", row.subject.dtype or "")
    own_cases = [case for case in cases if case.parameters and _workload_key(*case.workload_and_dtype()) == own_key]
    outcomes = {case.outcome for case in own_cases or cases}
    if ERROR in outcomes and FAILED not in outcomes:
        return row
    is_correct = FAILED not in outcomes
    return row._replace(subject=row.subject._replace(correct=is_correct), keys={**row.keys, "correct": is_correct})


def _workload_key(workload: str, dtype: str) -> tuple[str, str | None]:
    return workload, dtypes.find(dtype)
