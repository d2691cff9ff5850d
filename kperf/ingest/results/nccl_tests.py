"""Reads the output of nccl-tests and rccl-tests, as one measurement per message size."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.rejects import Rejects
from kperf.parsing import files
from kperf.records import Measurement, Origin, Reading, Stated, Subject, Times, messages, shapes
from kperf.wording import count

FORMAT = "nccl-tests"
# A launcher or a log collector may put tags and times before each line.
_TAGS = (
    r"(\[[^\]\n]*\])*<std(out|err)>:",  # Open MPI's tag, with or without job, rank, host and process
    r"\[[^\]\n]*\]:?",  # MPICH's and Intel MPI's -l, torchrun, kubectl, and times in brackets
    r"\([^)\n]*\bpid=[^)\n]*\)",  # Ray and SkyPilot
    r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}",  # Open MPI 4's --timestamp-output
    r"(\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:?\d\d)?:?( std(out|err) [FP]\b)?",
    r"[\w.-]+( \d+)?:(\s|$)",  # srun's --label, flux, jsrun, pdsh, clush and PALS
    r"[\w.-]+\s+\| ",  # docker compose
)
_LABEL = re.compile(rf"^(?>\s*(?:{'|'.join(_TAGS)}))+")
# The test prints a row in parts, and NCCL's own messages may land between them.
_MESSAGE = re.compile(r"(\[[\d :-]+\] )?([A-Za-z][\w.-]{0,250})?:\d+:\d+ \[\d+\] .*")
_FOOTER = re.compile(r"#\s*(out of bounds values|avg bus bandwidth|collective test concluded)", re.I)
_HEADER = re.compile(r"#\s+size\s+count\s+type\b.*\balgbw\s+busbw", re.I)
_DEVICE = re.compile(
    r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[.*?\](.*)", re.I
)
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?![a-z])", re.I)
_ROW = re.compile(r"\s*\d+\s+\d+\s+[a-z]\w*\s", re.I)
_BUSBW_TOLERANCE_GBS = 0.02  # bandwidths are printed with two decimals


@dataclass
class _Test:
    """One results table, with the lines above it. A file may hold several."""

    program: str = ""
    devices: dict[int, tuple[str, str, str]] = field(default_factory=dict)  # by rank: its group, host and GPU
    columns: list[str] = field(default_factory=list)
    line: int = 0
    rows: list[tuple[int, str]] = field(default_factory=list)
    footer: str = ""


def recognises(text: str) -> bool:
    return bool(_HEADER.search(text))


def _tests(text: str) -> list[_Test]:
    """Returns the file's tables, without line prefixes and with rows rejoined that NCCL's log messages interrupted."""
    tests = [_Test()]
    is_interrupted = False
    for number, raw in enumerate(files.without_colours(text).replace("\xa0", " ").split("\n"), 1):
        line = _LABEL.sub("", raw).strip()
        line, messages_cut = _MESSAGE.subn("", line) if "NCCL" in line else (line, 0)
        if is_interrupted and not _ROW.match(line + " ") and not line.startswith("#"):
            first, begun = tests[-1].rows[-1]
            tests[-1].rows[-1] = first, f"{begun} {line}".strip()
            is_interrupted = bool(messages_cut or not line)
            continue
        is_interrupted = bool(messages_cut and tests[-1].columns and _ROW.match(line + " "))
        program = _PROGRAM.search(line) if "concluded" not in line.lower() else None
        device = _DEVICE.match(line)
        is_header = _HEADER.match(line)
        if (program or device or is_header) and tests[-1].rows:
            tests.append(_Test(devices={} if program or device else tests[-1].devices))
        test = tests[-1]
        if device:
            test.devices[int(device[1])] = (device[2] or "", device[3], device[4].strip())
        elif is_header:
            test.columns = line.lower().split()[1:]
            test.line = number
        elif _FOOTER.match(line):
            test.footer += line
        elif program:
            test.program = program[1]
        elif test.columns and _ROW.match(line + " "):
            test.rows.append((number, line))
    return [test for test in tests if test.columns]


def _number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if re.fullmatch(r"\d+([.,]\d+)?(e[+-]?\d+)?", cell, re.I) else None


def _words(test: _Test, line: str) -> list[tuple[str, str]]:
    """Returns each cell with its column name. Some tests leave the reduction or the root blank."""
    cells = line.split()
    for name, form in (("redop", "[a-z].*"), ("root", r"-?\d+")):
        position = test.columns.index(name) if name in test.columns else len(cells)
        if position < len(cells) and not re.fullmatch(form, cells[position], re.I):
            cells.insert(position, "none" if name == "redop" else "-1")
    return list(zip(test.columns, cells, strict=False))


def _cells(test: _Test, line: str) -> dict[str, float | None]:
    """Returns the row's out-of-place results, which come before the in-place ones."""
    return {name: _number(cell) for name, cell in reversed(_words(test, line))}


def _time_us(cells: dict[str, float | None]) -> float | None:
    """Returns the row's time, or None if its bandwidth does not confirm it: the line may be truncated or shifted."""
    time_us = cells.get("time") or cells.get("cputime")
    algbw = cells.get("algbw")
    if not time_us or algbw is None or cells.get("busbw") is None:
        return None
    # Allow for the rounding of both values. A time without decimals may be off by half a microsecond.
    time_error_us = 0.5 if time_us % 1 == 0 else 0.05
    slack = 0.01 + algbw * (0.02 + time_error_us / time_us)
    return time_us if abs((cells["size"] or 0) / time_us / 1e3 - algbw) <= slack else None


def _is_wrong(test: _Test, line: str) -> bool:
    counts = [_number(cell) for name, cell in _words(test, line) if name == "#wrong"]
    return any(counts) if counts else "failed" in test.footer.lower()


def _kind(path: Path, test: _Test, ranks: int) -> str:
    """Returns the kind of collective that the table measures.

    Versions before 2.16 do not name the test, so it is inferred from the columns, the bandwidths and the file's name.
    """
    if test.program:
        if kind := messages.kind_of(test.program):
            return kind
        raise InputError.at(path, test.line, f"{test.program}_perf is not a test that kperf knows; remove its table")
    rows = [_cells(test, line) for _, line in test.rows]
    algbw, busbw = max(((row.get("algbw") or 0, row.get("busbw") or 0) for row in rows), default=(0, 0))
    fitting = [
        kind
        for kind in messages.KINDS
        if kind not in ("send", "recv")
        and abs(algbw * (messages.bus_factor(kind, ranks) or 0) - busbw) <= _BUSBW_TOLERANCE_GBS
    ]
    if (named := messages.kind_of(path.stem) or messages.kind_of(path.parent.name)) in fitting:
        return named
    words = dict(_words(test, test.rows[-1][1].lower())) if test.rows else {}
    reduces = words.get("redop", "none") != "none"
    has_root = words.get("root", "-1") != "-1"
    fitting = [kind for kind in fitting if has_root == (kind in ("broadcast", "reduce", "gather", "scatter"))]
    fitting = [kind for kind in fitting if kind == "sendrecv" or reduces == ("reduce" in kind)]
    if len(fitting) == 1:
        return fitting[0]
    choices = " or ".join(fitting) or "none that kperf knows"
    problem = f"does not name its collective, and its figures fit {choices}; put the test's name in the file's name"
    raise InputError.at(path, test.line, f"{problem}, or write it above the table, as in all_gather_perf")


def read(path: Path, text: str) -> Reading:
    reading = Reading(FORMAT)
    rejects = Rejects()
    for test in _tests(text):
        if not test.devices:
            problem = "has no lines `# Rank 0 Pid … on HOST device …` above this table, so its ranks are unknown"
            raise InputError.at(path, test.line, f"{problem}; save the test's whole output")
        group = [device for device in test.devices.values() if device[0] == test.devices[min(test.devices)][0]]
        kind = _kind(path, test, len(group))
        machines = len({host for _, host, _ in group})
        for number, line in test.rows:
            cells = _cells(test, line)
            size = int(cells["size"] or 0)
            if not 0 < size <= limits.COUNT:
                continue  # a size below one element, for which nothing is sent
            if time_us := rejects.check_time(_time_us(cells), f"line {number}"):
                keys = {"collective": kind, "bytes": size, "group_size": len(group), "machines": machines}
                subject = Subject(
                    kind, shapes.render(keys), kind="collective", timing="benchmark", gpu=group[0][2] or None
                )
                stated = Stated(bytes=size, flops=0, peak_class="gpu_link", assumption="the switch reduces nothing")
                if machines > 1:
                    stated = Stated(bytes=size, no_floor="it spans machines, and is itself the ceiling of their link")
                figures = {"type": line.split()[2], "algbw_gbs": cells.get("algbw"), "busbw_gbs": cells["busbw"]}
                if _is_wrong(test, line):
                    subject = subject._replace(correct=False)
                origin = Origin(line + "\n", number, number)
                reading.measurements.append(Measurement(subject, Times(time_us), stated, origin, keys=figures))
        if not test.footer:
            reading.warnings.append(
                f"The table at line {test.line} lacks the test's closing lines, so it may be cut short and lack its "
                "largest sizes."
            )
    if wrong := sum(row.subject.correct is False for row in reading.measurements):
        reading.warnings.append(
            f"The test FAILED: it reports wrong results in {count(wrong, 'row')}, which are not used as ceilings."
        )
    return rejects.close(path, reading)
