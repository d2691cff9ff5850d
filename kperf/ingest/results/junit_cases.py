"""Parses JUnit XML into its test cases, for the readers of benchmark results and of test results."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl, Locator

import defusedxml.sax
from defusedxml import DefusedXmlException

from kperf import limits
from kperf.errors import InputError, KperfError, NotForIngest
from kperf.records import dtypes
from kperf.records.nights import ERROR, FAILED, PASSED, SKIPPED, Problem
from kperf.wording import count, first_few

_OUTCOMES = {"skipped": SKIPPED, "error": ERROR, "failure": FAILED}
_SEVERITY = (PASSED, SKIPPED, ERROR, FAILED)
_MAX_MESSAGE_CHARS = 500
_NAMES_SHOWN = 3


@dataclass
class Case:
    name: str
    module: str
    first: tuple[int, int]  # line and column
    last: tuple[int, int] = (0, 0)
    outcome: str = PASSED
    message: str = ""
    properties: dict[str, str] = field(default_factory=dict)

    @property
    def function(self) -> str:
        return self.name.partition("[")[0]

    @property
    def op(self) -> str | None:
        return self.properties.get("op", "").removesuffix("Op") or None

    @property
    def parameters(self) -> str:
        return self.name.removesuffix("]").partition("[")[2]

    def workload_and_dtype(self) -> tuple[str, str]:
        """Splits `test[workload-dtype]`. The dtype is empty if the name does not end in one."""
        workload, _, suffix = self.parameters.rpartition("-")
        return (workload, suffix) if dtypes.find(suffix) else (self.parameters, "")

    def problem(self, suite: str, op: str | None) -> Problem:
        workload, dtype = self.workload_and_dtype()
        stated = (value for key, value in self.properties.items() if key.endswith("_dtype"))
        return Problem(suite, self.name, op, workload, dtype or next(stated, ""), self.outcome, self.message)


class Report(NamedTuple):
    cases: list[Case]
    timestamp: str | None  # of the first suite that has one


class _Handler(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.cases: list[Case] = []
        self.timestamp: str | None = None
        self._open: list[str] = []
        self._details: list[str] | None = None  # the text of a failure that has no message

    def setDocumentLocator(self, locator: Locator) -> None:
        self._where = locator

    def _position(self) -> tuple[int, int]:
        return self._where.getLineNumber() or 0, self._where.getColumnNumber() or 0

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        self._open.append(name := name.lower())
        if len(self._open) > limits.DOCUMENT_DEPTH:
            raise KperfError(f"nests deeper than the limit of {limits.DOCUMENT_DEPTH} levels")
        if name == "testcase":
            self.cases.append(Case(attrs.get("name", ""), attrs.get("classname", ""), self._position()))
        elif "testcase" not in self._open:
            self.timestamp = self.timestamp or attrs.get("timestamp")
        elif name == "property":
            self.cases[-1].properties[attrs.get("name", "").strip()] = attrs.get("value", "").strip()
        elif name in _OUTCOMES and _SEVERITY.index(_OUTCOMES[name]) > _SEVERITY.index(self.cases[-1].outcome):
            self.cases[-1].outcome = _OUTCOMES[name]
            self.cases[-1].message = _shortened(attrs.get("message", ""))
            self._details = None if self.cases[-1].message else []

    def characters(self, content: str) -> None:
        if self._details is not None:
            self._details.append(content)

    def endElement(self, name: str) -> None:
        if self._details is not None:
            self.cases[-1].message = _shortened("".join(self._details))
            self._details = None
        if self._open.pop() == "testcase":
            self.cases[-1].last = self._position()


def _shortened(message: str) -> str:
    line = " ".join(message.split())
    return line if len(line) <= _MAX_MESSAGE_CHARS else f"{line[: _MAX_MESSAGE_CHARS - 1]}…"


def parse(path: Path, text: str) -> Report:
    if text.count("<testcase") > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    handler = _Handler()
    try:
        defusedxml.sax.parse(io.StringIO(re.sub(r"\A(\s+)(<\?xml.*?\?>)", r"\2\1", text)), handler)
    except SAXParseException as error:
        problem = f"not valid XML at column {error.getColumnNumber()}: {error.getMessage()}; is it truncated?"
        raise InputError.at(path, error.getLineNumber(), problem) from error
    except DefusedXmlException as error:
        raise InputError.at(path, None, "declares XML entities, which JUnit files do not need; remove them") from error
    except KperfError as error:
        raise InputError.at(path, None, str(error)) from error
    if not handler.cases:
        raise NotForIngest.at(path, None, "is XML, but has no JUnit testcase")
    return Report(handler.cases, handler.timestamp)


def ops_of(cases: list[Case]) -> list[str | None]:
    """Returns each case's op. A test that crashes may not have recorded it, so it gets its function's only op."""
    by_function = defaultdict(set)
    for case in cases:
        if case.op:
            by_function[case.module, case.function].add(case.op)
    only_ops = {function: min(ops) for function, ops in by_function.items() if len(ops) == 1}
    return [case.op or only_ops.get((case.module, case.function)) for case in cases]


def described(problems: list[Problem], noun: str, verb: str) -> str:
    """Returns a sentence that counts the tests, names their ops and quotes the first message."""
    names = listed(problem.op or problem.test for problem in problems)
    message = next((f" The first message: {problem.message[:200]}" for problem in problems if problem.message), "")
    return f"{count(len(problems), noun)} {verb} ({names}).{message}"


def listed(names: Iterable[str]) -> str:
    return first_few(list(dict.fromkeys(names)), _NAMES_SHOWN)
