"""Reads JUnit XML whose test cases carry timings as properties named `<impl>_<metric>`."""

from collections import Counter
from pathlib import Path

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.rejects import Rejects
from kperf.ingest.results import junit_cases, meta_file
from kperf.ingest.results.junit_cases import Case
from kperf.records import Measurement, Origin, Reading, Stated, Subject, Times, dtypes, is_time, shapes
from kperf.records.nights import BENCHMARK, PASSED, SKIPPED, TEST_KEY
from kperf.wording import count

FORMAT = "junit"
_TIMES = ("_device_busy_ms", "_latency_ms")  # latency includes gaps, so it is used only if the busy time is missing
_NO_TIMES = "holds no timed rows. If it holds test results, ingest it together with the benchmark results beside it"


def has_times(text: str) -> bool:
    return any(suffix in text for suffix in _TIMES)


def is_named_as_benchmarks(path: Path) -> bool:
    """If every benchmark crashes, only its name tells the file from one of test results."""
    name = path.name.lower()
    return "bench" in name and "test" not in name.replace("latest", "").replace("pytest", "")


def read(path: Path, text: str) -> Reading:
    cases, timestamp = junit_cases.parse(path, text)
    if not (has_times(text) or is_named_as_benchmarks(path)):
        raise InputError.at(path, None, _NO_TIMES)
    lines = text.split("\n")
    reading = Reading(FORMAT, measured_at=meta_file.moment(timestamp))
    rejects = Rejects()
    first_impls: Counter[str] = Counter()
    for case, op in zip(cases, junit_cases.ops_of(cases), strict=True):
        impls = _impls(case)
        if case.outcome != PASSED:
            reading.problems.append(case.problem(BENCHMARK, op))
            continue
        first_impls.update(impls[:1])
        origin = Origin(_source(case, lines), case.first[0], case.last[0])
        for impl in impls:
            if row := _measurement(path, case, impl, rejects):
                reading.measurements.append(row._replace(origin=origin))
    # Not simply the first case's, or the subject would change on a night when that case times only a rival.
    reading.first_impl = next((impl for impl, _ in first_impls.most_common()), None)
    crashes = [problem for problem in reading.problems if problem.outcome != SKIPPED]
    if crashes:
        reading.warnings.append(junit_cases.described(crashes, "benchmark test", "failed"))
    if skipped := len(reading.problems) - len(crashes):
        reading.warnings.append(f"The benchmark skipped {count(skipped, 'test')}.")
    if crashes and not first_impls:  # such a night is stored, so that the one before is not taken for the newest
        return reading
    return rejects.close(path, reading)


def _impls(case: Case) -> list[str]:
    impls = dict.fromkeys(key.removesuffix(end) for key in case.properties for end in _TIMES if key.endswith(end))
    # `baseline` duplicates the implementation that baseline_tag names, unless that one has no properties.
    if case.properties.get("baseline_tag") in impls:
        impls.pop("baseline", None)
    return list(impls)


def _source(case: Case, lines: list[str]) -> str:
    """Returns the text of the test case's element alone, since pytest writes the whole file on one line."""
    case_lines = lines[case.first[0] - 1 : case.last[0]]
    end = case_lines[-1].find(">", case.last[1]) + 1 or len(case_lines[-1])
    if len(case_lines) == 1:
        return case_lines[0][case.first[1] : end] + "\n"
    return "\n".join([case_lines[0][case.first[1] :], *case_lines[1:-1], case_lines[-1][:end]]) + "\n"


def _measurement(path: Path, case: Case, impl: str, rejects: Rejects) -> Measurement | None:
    def text(metric: str) -> str | None:
        return case.properties.get(f"{impl}_{metric}") or None

    def number(metric: str, scale: float = 1) -> float | None:
        try:
            return float(value) * scale if (value := text(metric)) else None
        except ValueError as error:
            problem = f"{impl}_{metric} is {text(metric)!r}, which is not a number; write it as 0.25"
            raise InputError.at(path, case.first[0], problem) from error

    def amount(metric: str) -> int | None:
        return round(value) if (value := number(metric)) is not None and 0 <= value <= limits.COUNT else None

    def time(metric: str) -> float | None:
        return value if (value := number(metric, 1e3)) and is_time(value) else None

    metric = "device_busy_ms" if text("device_busy_ms") else "latency_ms"
    if not (time_us := rejects.check_time(number(metric, 1e3), f"line {case.first[0]}, {impl}")):
        return None
    workload, dtype = case.workload_and_dtype()
    dtype = dtype or text("dtype") or ""
    op = case.op or case.function or "(unnamed)"
    calls = amount("n_samples") or None
    roof = text("roof_key") or text("compute_roof")
    subject = Subject(
        op,
        f"{workload} {shapes.render({'dtype': dtypes.find(dtype) or dtype}) if dtype else ''}".strip(),
        timing="benchmark",
        impl=case.properties.get("baseline_tag", impl) if impl == "baseline" else impl,
        workload=workload,
        dtype=dtype,
        comparable=(text("no_ratio") or "false").lower() in ("false", "0"),
    )
    times = Times(
        time_us,
        calls,
        p10_us=time("device_busy_p10_ms"),
        p90_us=time("device_busy_p90_ms"),
        uncounted_us=time("uncounted_copy_ms"),
    )
    stated = Stated(
        bytes=amount("bytes"), flops=amount("flops") or 0, peak_class=roof.rpartition(".")[2] if roof else None
    )
    if stated.bytes is not None:
        stated = stated._replace(declaration={"op": op} | ({"dtype": dtype} if dtypes.find(dtype) else {}))
    if (text("timing") or "").lower() != "cupti" or metric != "device_busy_ms":
        stated = stated._replace(no_floor="it was not timed with CUPTI, so its time includes launch overhead")
    keys = {name: value for name in ("n_kernels", "gap_ms", "latency_ms", "unverified") if (value := text(name))}
    keys[TEST_KEY] = case.function
    if op_module := case.properties.get("op_module"):
        keys["op_module"] = op_module
    return Measurement(subject, times, stated, keys=keys)
