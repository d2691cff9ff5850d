"""Turns the trials of several arms into the JSON record of an experiment."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from kperf.errors import KperfError, NotForIngest
from kperf.ingest import formats
from kperf.parsing import files
from kperf.records import Reading, ReadOptions
from kperf.runner import processes
from kperf.runner.rounds import Arm, Trial
from kperf.workflows import reading

Times = dict[tuple[str, str], float]  # in µs, by screen and setting
WALL = ("", "wall time")
_LARGE = 0.01  # of a trace's GPU time; a smaller row would only widen the others' intervals


@dataclass
class Result:
    trial: Trial
    times: Times = field(default_factory=dict)
    problem: str | None = None
    notes: list[str] = field(default_factory=list)


def result(trial: Trial, options: ReadOptions) -> Result:
    """Its times are those of the files that it wrote, or else its wall time."""
    if problem := trial.ended.problem():
        return Result(trial, problem=f"{problem}: {processes.tail(trial.log).splitlines()[-1][:300]}")
    found, is_read = Result(trial), False
    written = sorted(each for each in trial.out.rglob("*") if each.is_file())
    for path in (each for each in written if not formats.is_exported(each)):
        try:
            if not formats.is_wanted(path):
                raise NotForIngest.at(path, None, "is not a file of times")
            read, is_read = reading.read(path, options), True
        except NotForIngest:
            found.notes += [] if path.suffix == ".log" else [f"{path.name} holds no times that kperf reads."]
            continue
        except KperfError as error:
            return Result(trial, problem=f"wrote a file that kperf cannot read: {error}")
        for key, time_us in _times(read, found.notes):
            if found.times.setdefault(key, time_us) != time_us:
                return Result(trial, problem=f"wrote two times for {' '.join(key).strip()}")
    if not is_read:
        found.times[WALL] = 1e6 * trial.ended.seconds
    return found if found.times else Result(trial, problem="wrote no time of a right result")


def _times(read: Reading, notes: list[str]) -> Iterator[tuple[tuple[str, str], float]]:
    has_ranks = len({(line.process, line.device) for line in read.timelines}) > 1

    def screen(regime: str, process: int | None, device: int | None) -> str:
        return f"{regime} (process {process}, device {device})".strip() if has_ranks else regime

    stepped = {screen(line.regime, line.process, line.device): line for line in read.timelines if line.steps}
    for name, line in stepped.items():
        yield (name, "step (wall time)"), line.loop_us
        yield (name, "step (GPU busy)"), line.steady_busy_us
    sums: Times = defaultdict(float)
    notes += [each for each in read.warnings if not read.timelines]
    for row in read.measurements:
        own, times = row.subject, row.times
        name = screen(own.regime, own.process, own.device)
        if own.correct is False:
            continue  # the file's warnings name it
        if not read.timelines:
            yield (
                (name, " ".join(filter(None, (own.label, own.shape or own.workload, own.phase, own.impl)))),
                times.time_us,
            )
        elif not own.leftover and (name in stepped or not stepped):  # by label, since a change may change a grid
            sums[name, own.label] += (times.total_own_us or 0) / ((stepped[name].steps or 1) if stepped else 1)
    if sums and not stepped:
        yield ("", "all kernels"), sum(sums.values())
    yield from ((key, us) for key, us in sums.items() if us >= _LARGE * sum(sums.values()))


def notes_of(arms: Sequence[Arm]) -> list[str]:
    """Returns what is known of the arms before they run. A note that holds for all of them names none."""
    notes = (
        note if all(note in other.notes for other in arms) else f"{arm.name}: {note}"
        for arm in arms
        for note in arm.notes
    )
    return list(dict.fromkeys(notes))


def record(arms: Sequence[Arm], results: Sequence[Result], **about: Any) -> dict[str, Any]:
    """The first arm is the reference. A time is paired only with the reference's of the same round."""
    rounds: dict[int, list[Result]] = defaultdict(list)
    for each in results:
        rounds[each.trial.round].append(each)
    reference = arms[0].name
    known = {key for each in results if each.trial.arm.name == reference for key in each.times}
    screens = []
    for name in dict.fromkeys(screen for each in results for screen, _ in each.times):
        listed = []
        for same in rounds.values():
            base = next((each.times for each in same if each.trial.arm.name == reference), {})
            process: dict[str, Any] = {"order": [each.trial.arm.name for each in same], "median_us": {}}
            for each in sorted(same, key=lambda each: list(arms).index(each.trial.arm)):
                for key, time_us in ((key, us) for key, us in each.times.items() if key[0] == name):
                    kind = "median_us" if key in base or key not in known else "unpaired_us"
                    process.setdefault(kind, {}).setdefault(each.trial.arm.name, {})[key[1]] = time_us
            listed.append(process)
        screens.append({"name": name, "reference": reference, "processes": listed})
    found = {"date": f"{datetime.now(UTC):%Y-%m-%d}", **about, "arms": {arm.name: arm.described() for arm in arms}}
    found["failures"] = [
        f"{each.trial.arm.name} in round {each.trial.round} {each.problem}" for each in results if each.problem
    ]
    found["notes"] = notes_of(arms)
    found["notes"] += dict.fromkeys(f"{each.trial.arm.name}: {note}" for each in results for note in each.notes)
    logs = [{"log": each.trial.log.name, "log_sha256": files.sha256(each.trial.log)} for each in results]
    hashes = {
        path.relative_to(each.trial.out.parent).as_posix(): files.sha256(path)
        for each in results
        for path in sorted(each.trial.out.rglob("*"))
        if path.is_file()
    }
    return {key: value for key, value in found.items() if value} | {
        "screens": screens,
        "logs": logs,
        "files_sha256": hashes,
    }
