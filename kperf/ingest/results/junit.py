"""Reads JUnit XML whose test cases carry timings as properties named `<impl>_<metric>`."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl, Locator

import defusedxml.sax
from defusedxml import DefusedXmlException

from kperf import limits
from kperf.errors import InputError, KperfError, NotForIngest
from kperf.ingest.rejects import Rejects
from kperf.records import Measurement, Origin, Reading, Stated, Subject, Times, dtypes, is_time, shapes

_TIMES = ("_device_busy_ms", "_latency_ms")  # latency includes gaps, so it is used only if the busy time is missing


@dataclass
class _Case:
    name: str
    first: tuple[int, int]  # line and column
    last: tuple[int, int] = (0, 0)
    is_result: bool = True
    properties: dict[str, str] = field(default_factory=dict)


class _Cases(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.cases: list[_Case] = []
        self._open: list[str] = []

    def setDocumentLocator(self, locator: Locator) -> None:
        self._where = locator

    def _position(self) -> tuple[int, int]:
        return self._where.getLineNumber() or 0, self._where.getColumnNumber() or 0

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        self._open.append(name := name.lower())
        if len(self._open) > limits.DOCUMENT_DEPTH:
            raise KperfError(f"nests deeper than the limit of {limits.DOCUMENT_DEPTH} levels")
        if name == "testcase":
            self.cases.append(_Case(attrs.get("name", ""), self._position()))
        elif "testcase" in self._open and name == "property":
            self.cases[-1].properties[attrs.get("name", "").strip()] = attrs.get("value", "").strip()
        elif "testcase" in self._open and name in ("skipped", "failure", "error"):
            self.cases[-1].is_result = False

    def endElement(self, name: str) -> None:
        if self._open.pop() == "testcase":
            self.cases[-1].last = self._position()


def read(path: Path, text: str) -> Reading:
    if text.count("<testcase") > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    handler = _Cases()
    try:
        defusedxml.sax.parse(io.StringIO(re.sub(r"\A(\s+)(<\?xml.*?\?>)", r"\2\1", text)), handler)
    except SAXParseException as error:
        problem = f"not valid XML at column {error.getColumnNumber()}: {error.getMessage()}; is it truncated?"
        raise InputError.at(path, error.getLineNumber(), problem) from error
    except DefusedXmlException as error:
        raise InputError.at(path, None, "declares XML entities, which JUnit files do not need; remove them") from error
    if not handler.cases:
        raise NotForIngest.at(path, None, "is XML, but has no JUnit testcase")
    lines = text.split("\n")
    reading = Reading("junit")
    rejects = Rejects()
    for case in (case for case in handler.cases if case.is_result):
        impls = dict.fromkeys(key.removesuffix(end) for key in case.properties for end in _TIMES if key.endswith(end))
        # `baseline` duplicates the implementation that baseline_tag names, unless that one has no properties.
        if case.properties.get("baseline_tag") in impls:
            impls.pop("baseline", None)
        reading.first_impl = reading.first_impl or next(iter(impls), None)
        for impl in impls:
            if row := _measurement(path, case, impl, rejects):
                origin = Origin(_source(case, lines), case.first[0], case.last[0])
                reading.measurements.append(row._replace(origin=origin))
    if failed := sum(not case.is_result for case in handler.cases):
        reading.warnings.append(f"{failed} test cases were skipped or failed, and are not results.")
    return rejects.close(path, reading)


def _source(case: _Case, lines: list[str]) -> str:
    """Returns the text of the test case's element alone, since pytest writes the whole file on one line."""
    case_lines = lines[case.first[0] - 1 : case.last[0]]
    end = case_lines[-1].find(">", case.last[1]) + 1 or len(case_lines[-1])
    if len(case_lines) == 1:
        return case_lines[0][case.first[1] : end] + "\n"
    return "\n".join([case_lines[0][case.first[1] :], *case_lines[1:-1], case_lines[-1][:end]]) + "\n"


def _measurement(path: Path, case: _Case, impl: str, rejects: Rejects) -> Measurement | None:
    def text(metric: str) -> str | None:
        return case.properties.get(f"{impl}_{metric}") or None

    def number(metric: str, scale: float = 1) -> float | None:
        try:
            return float(value) * scale if (value := text(metric)) else None
        except ValueError as error:
            problem = f"{impl}_{metric} is {text(metric)!r}, which is not a number; write it as 0.25"
            raise InputError.at(path, case.first[0], problem) from error

    def count(metric: str) -> int | None:
        return round(value) if (value := number(metric)) is not None and 0 <= value <= limits.COUNT else None

    def time(metric: str) -> float | None:
        return value if (value := number(metric, 1e3)) and is_time(value) else None

    metric = "device_busy_ms" if text("device_busy_ms") else "latency_ms"
    if not (time_us := rejects.check_time(number(metric, 1e3), f"line {case.first[0]}, {impl}")):
        return None
    test, _, parameters = case.name.removesuffix("]").partition("[")
    label, _, suffix = parameters.rpartition("-")
    workload, dtype = (label, suffix) if dtypes.find(suffix) else (parameters, text("dtype") or "")
    op = case.properties.get("op", "").removesuffix("Op") or test or "(unnamed)"
    calls = count("n_samples") or None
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
        bytes=count("bytes"), flops=count("flops") or 0, peak_class=roof.rpartition(".")[2] if roof else None
    )
    if stated.bytes is not None:
        stated = stated._replace(declaration={"op": op} | ({"dtype": dtype} if dtypes.find(dtype) else {}))
    if (text("timing") or "").lower() != "cupti" or metric != "device_busy_ms":
        stated = stated._replace(no_floor="it was not timed with CUPTI, so its time includes launch overhead")
    keys = {name: value for name in ("n_kernels", "gap_ms", "latency_ms", "unverified") if (value := text(name))}
    return Measurement(subject, times, stated, keys=keys)
