"""Turns the trials of several arms into the JSON record of an experiment."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from kperf.errors import KperfError, NotForIngest
from kperf.ingest import formats
from kperf.parsing import files
from kperf.queries.experiments import WHOLE_STEP, WHOLE_TRACE
from kperf.records import Reading, ReadOptions
from kperf.runner import processes
from kperf.runner.rounds import Arm, Trial
from kperf.workflows import reading

TimeKey = tuple[str, str]  # the screen, which is a table of the record, and the row in it
Times = dict[TimeKey, float]  # in µs
Conditions = set[tuple[str, str]]  # such as ("gpu", "NVIDIA H200") and ("torch_version", "2.13.0")
WALL = ("", "wall time")
_MIN_ROW_SHARE = 0.01  # of a trace's GPU time; a smaller row would only widen the intervals of the others
_MAX_ERROR_LENGTH = 300


@dataclass
class Result:
    trial: Trial
    times: Times = field(default_factory=dict)
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    conditions: Conditions = field(default_factory=set)


def result(trial: Trial, options: ReadOptions) -> Result:
    """Returns the times in the files that the trial wrote, or its wall time if it wrote none."""
    if problem := trial.ended.problem():
        last_line = processes.tail(trial.log).splitlines()[-1]
        return Result(trial, problem=f"{problem}: {last_line[:_MAX_ERROR_LENGTH]}")
    times: Times = {}
    notes: list[str] = []
    conditions: Conditions = set()
    has_timing_file = False
    for path in sorted(trial.out.rglob("*")):
        if not path.is_file() or formats.is_exported(path):
            continue
        try:
            if not formats.is_wanted(path):
                raise NotForIngest.at(path, None, "is not a file of times")
            contents = reading.read(path, options)
        except NotForIngest:
            if path.suffix != ".log":
                notes.append(f"{path.name} holds no times that kperf reads.")
            continue
        except KperfError as error:
            return Result(trial, problem=f"wrote a file that kperf cannot read: {error}")
        has_timing_file = True
        conditions.update(_conditions(contents))
        if not contents.timelines:
            notes += contents.warnings
        for key, time_us in _times(contents):
            if times.setdefault(key, time_us) != time_us:
                return Result(trial, problem=f"wrote two times for {' '.join(key).strip()}")
    if not has_timing_file:
        times[WALL] = 1e6 * trial.ended.seconds
    if not times:
        return Result(trial, problem="wrote no time for a correct result")
    return Result(trial, times, notes=notes, conditions=conditions)


def _conditions(contents: Reading) -> Iterator[tuple[str, str]]:
    for row in contents.measurements:
        if row.subject.gpu:
            yield "gpu", row.subject.gpu
        yield from ((key, str(value)) for key, value in row.keys.items() if key.endswith("_version"))


def _times(contents: Reading) -> Iterator[tuple[TimeKey, float]]:
    # The file's warnings already name the wrong results.
    measurements = [row for row in contents.measurements if row.subject.correct is not False]
    if not contents.timelines:
        for row in measurements:
            subject = row.subject
            name = " ".join(
                filter(None, (subject.label, subject.shape or subject.workload, subject.phase, subject.impl))
            )
            yield (subject.regime, name), row.times.time_us
        return
    has_ranks = len({(line.process, line.device) for line in contents.timelines}) > 1

    def screen_name(regime: str, process: int | None, device: int | None) -> str:
        return f"{regime} (process {process}, device {device})".strip() if has_ranks else regime

    stepped = {screen_name(line.regime, line.process, line.device): line for line in contents.timelines if line.steps}
    for screen, line in stepped.items():
        yield (screen, WHOLE_STEP), line.loop_us
        yield (screen, "step (GPU busy)"), line.steady_busy_us
    step_counts = {screen: line.steps for screen, line in stepped.items() if line.steps}
    by_label_us: Times = defaultdict(float)  # not by shape, because a change may alter a kernel's grid
    for row in measurements:
        subject = row.subject
        screen = screen_name(subject.regime, subject.process, subject.device)
        if not subject.leftover and (screen in stepped or not stepped):
            by_label_us[screen, subject.label] += (row.times.total_own_us or 0) / step_counts.get(screen, 1)
    total_us = sum(by_label_us.values())
    if by_label_us and not stepped:
        yield ("", WHOLE_TRACE), total_us
    yield from ((key, time_us) for key, time_us in by_label_us.items() if time_us >= _MIN_ROW_SHARE * total_us)


def notes_of(arms: Sequence[Arm]) -> list[str]:
    """Returns what is known of the arms before they run. A note that holds for all of them names none."""
    notes = (
        note if all(note in other.notes for other in arms) else f"{arm.name}: {note}"
        for arm in arms
        for note in arm.notes
    )
    return list(dict.fromkeys(notes))


def _screens(arms: Sequence[Arm], results: Sequence[Result]) -> list[dict[str, Any]]:
    """Returns the record's tables. A time is paired only with the reference arm's time from the same round."""
    reference = arms[0].name
    by_round: dict[int, list[Result]] = defaultdict(list)
    for trial_result in results:
        by_round[trial_result.trial.round].append(trial_result)
    reference_times = {run.trial.round: run.times for run in results if run.trial.arm.name == reference}
    reference_keys = {key for times in reference_times.values() for key in times}

    def round_entry(screen: str, number: int) -> dict[str, Any]:
        runs = by_round[number]
        entry: dict[str, Any] = {"order": [run.trial.arm.name for run in runs], "median_us": {}}
        for run in sorted(runs, key=lambda run: arms.index(run.trial.arm)):
            for key, time_us in run.times.items():
                key_screen, row_name = key
                if key_screen == screen:
                    lacks_partner = key in reference_keys and key not in reference_times.get(number, {})
                    by_arm = entry.setdefault("unpaired_us" if lacks_partner else "median_us", {})
                    by_arm.setdefault(run.trial.arm.name, {})[row_name] = time_us
        return entry

    return [
        {"name": screen, "reference": reference, "processes": [round_entry(screen, number) for number in by_round]}
        for screen in dict.fromkeys(screen for run in results for screen, _ in run.times)
    ]


def record(arms: Sequence[Arm], results: Sequence[Result], **about: Any) -> dict[str, Any]:
    """Returns the experiment's record, in which the first arm is the reference."""
    result_notes = dict.fromkeys(f"{run.trial.arm.name}: {note}" for run in results for note in run.notes)
    conditions = defaultdict(list)
    for key, value in sorted({condition for run in results for condition in run.conditions}):
        conditions[key].append(value)
    header = {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        **about,
        **{key: ", ".join(values) for key, values in conditions.items()},
        "arms": {arm.name: arm.described() for arm in arms},
        "failures": [
            f"{run.trial.arm.name} in round {run.trial.round} {run.problem}" for run in results if run.problem
        ],
        "notes": [*notes_of(arms), *result_notes],
    }
    file_hashes = {
        path.relative_to(run.trial.out.parent).as_posix(): files.sha256(path)
        for run in results
        for path in sorted(run.trial.out.rglob("*"))
        if path.is_file()
    }
    return {key: value for key, value in header.items() if value} | {
        "screens": _screens(arms, results),
        "logs": [{"log": run.trial.log.name, "log_sha256": files.sha256(run.trial.log)} for run in results],
        "files_sha256": file_hashes,
    }
