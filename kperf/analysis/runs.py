"""The one analysis: from a file's reading to a run with its floors, findings and warnings. It stores nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from kperf.analysis import findings
from kperf.records import (
    EMPTY_SHA256,
    MEASURED,
    RESULT_FORMATS,
    Context,
    Reading,
    ReadOptions,
    Subject,
    dtypes,
    measured,
    shapes,
)
from kperf.records.runs import Row, Run
from kperf.roofline import identity
from kperf.roofline.floors import FLAGS, floor
from kperf.roofline.hardware import Catalog, Profile
from kperf.roofline.occupancy import with_occupancy

_INDEX_OF = {name: index for index, name in enumerate(MEASURED)}  # where a name comes twice, the last one counts
_MEASURED_FIELDS = [name for name in Row._fields if name in _INDEX_OF]
_measured_values = itemgetter(*(_INDEX_OF[name] for name in _MEASURED_FIELDS))


class Analysis(NamedTuple):
    run: Run
    reading: Reading  # with its GPU identified, and its occupancy worked out
    contexts: list[Context]  # one for each measurement
    reported_profiles: list[Profile]  # made from the file's own figures, for GPUs that kperf does not know


def analyse(reading: Reading, options: ReadOptions, run: Run, profiles: Sequence[Profile]) -> Analysis:
    """`run` holds nothing yet but its names. `profiles` take precedence over the bundled ones."""
    catalog = Catalog(profiles)
    reading = identity.identified(reading, options, catalog)
    if reported := list(identity.reported_profiles(reading, catalog)):
        catalog = Catalog([*profiles, *reported])
    reading = with_occupancy(reading, catalog)
    contexts = list(_contexts(reading))
    rows = with_floors(_rows(reading, contexts), catalog)
    run = replace(run, rows=rows, timelines=reading.timelines, lanes=reading.lanes, subject=reading.subject)
    return Analysis(findings.with_findings(run, catalog), reading, contexts, reported)


def _rows(reading: Reading, contexts: Sequence[Context]) -> Iterator[Row]:
    parts = zip(reading.measurements, reading.work, contexts, strict=True)
    for position, (measurement, work, context) in enumerate(parts):
        values = zip(_MEASURED_FIELDS, _measured_values(measured(measurement, work, context)), strict=True)
        kernel = measurement.kernels[0].name if measurement.kernels else None
        yield Row(**dict(values), position=position, kernel=kernel)


def with_floors(rows: Iterable[Row], catalog: Catalog) -> list[Row]:
    gpus: dict[str | None, tuple[str | None, Profile | None]] = {None: (None, None)}
    updated = []
    for row in rows:
        if row.gpu not in gpus:
            gpus[row.gpu] = catalog.name_of(row.gpu or ""), catalog.find(row.gpu or "")
        hardware, profile = gpus[row.gpu]
        updated.append(row.with_floor(hardware, floor(row, profile)))
    return updated


def _place(subject: Subject) -> tuple[Any, ...]:
    return subject.process, subject.device, subject.regime, subject.gpu, subject.model


def _contexts(reading: Reading) -> Iterator[Context]:
    lines = {(line.process, line.device, line.regime): line for line in reading.timelines}
    own_times: dict[tuple[Any, ...], list[float | None]] = defaultdict(list)
    for row in reading.measurements:
        if not row.subject.leftover:
            own_times[_place(row.subject)].append(row.times.total_own_us)
    # Without a timeline, a regime's total is known only if every row states its part.
    totals = {key: None if None in parts else sum(filter(None, parts)) for key, parts in own_times.items()}
    contests: dict[tuple[Any, ...], int] = {}
    for subject in (row.subject for row in reading.measurements):
        place = _place(subject)
        line = lines.get(place[:3])
        contest = contests.setdefault((*place, *_workload(subject)), len(contests)) if subject.impl else None
        if subject.leftover:
            yield Context(None, None, contest)
        elif line:  # a summary may lack rows, and a launch may run outside its step's span
            yield Context(line.steps, max(line.busy_us, totals[place] or 0), contest)
        else:
            yield Context(None, totals[place], contest)


def _workload(subject: Subject) -> tuple[str, ...]:
    types = [dtypes.find(part) or part for part in (subject.dtype or "").split("/")]
    return subject.label.casefold(), (subject.workload or "").casefold(), shapes.match_key(subject.shape), *types


def lacks_work(run: Run) -> bool:
    """Returns whether the run holds results that would have no floors on any GPU, so that --hardware is no help."""
    is_result = run.format in RESULT_FORMATS
    return all(row.no_floor and (is_result or row.timing == "benchmark") for row in run.rows if not row.leftover)


def floor_warnings(run: Run) -> list[str]:
    rows = [row for row in run.rows if not row.leftover]
    flagged: Counter[str] = Counter()
    for flags, number in Counter(row.flags for row in rows).items():
        flagged.update(dict.fromkeys({"suspect", "mismatch", "partial_floor"}.intersection(flags.split(",")), number))
    warnings = [f"{number} flagged {flag}. {FLAGS[flag]}" for flag, number in sorted(flagged.items())]
    if not any(row.hardware for row in rows) and not lacks_work(run):
        warnings.append("It does not name its GPU, so it has no floors; pass --hardware (`kperf hardware` lists them).")
    return warnings


def experiment_warnings(reading: Reading, checks: Iterable[Mapping[str, Any]]) -> list[str]:
    """`checks` holds each cell's recomputed figures. A saved comparison has nothing to check them against."""
    if not reading.experiment or reading.format == "comparison":
        return []
    cells = Counter(check["agrees"] for check in checks if check["note"])
    logs = [file.sha256 == EMPTY_SHA256 for file in reading.experiment.hashes if file.kind == "log"]
    warnings = []
    if cells[False]:
        warnings.append(f"{cells[False]} cells disagree with the times per process.")
    if cells[None]:
        warnings.append(f"{cells[None]} cells cannot be checked against times per process.")
    if any(logs):
        warnings.append(f"{sum(logs)} of {len(logs)} log hashes are the hash of an empty file: they prove nothing.")
    return warnings
