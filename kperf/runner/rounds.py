"""Gives each arm a fresh process in each round, and rotates their order so that drift hits them alike."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kperf.redaction import redact
from kperf.runner import processes
from kperf.runner.processes import Ended
from kperf.workflows.folders import file_name

OUT = "KPERF_OUT"
_GIVE_UP = 2  # failures of an arm that has never worked


class Arm(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    folder: Path | None = None  # where it runs
    about: str = ""
    notes: Sequence[str] = ()  # what it takes from the checkout

    def described(self) -> str:
        return redact(self.about or shlex.join(self.command))


class Trial(NamedTuple):
    """One process."""

    arm: Arm
    round: int  # from 1
    out: Path  # the folder for its files
    log: Path
    ended: Ended


Starter = Callable[[Arm, Path, Path], Ended]  # takes the folder for its files, and its log


def start(arm: Arm, out: Path, log: Path, timeout_s: float | None = None) -> Ended:
    def is_late(seconds: float) -> bool:
        return timeout_s is not None and seconds > timeout_s

    return processes.run(arm.command, log, {**arm.environment, OUT: str(out)}, arm.folder, is_late)


def run(
    arms: Sequence[Arm], rounds: int, folder: Path, starter: Starter, notify: Callable[[str], None]
) -> Iterator[Trial]:
    failures, working = Counter[str](), set()
    for number in range(1, rounds + 1):
        for turn in range(len(arms)):
            place = (number - 1 + turn) % len(arms)
            arm = arms[place]
            if failures[arm.name] >= _GIVE_UP and arm.name not in working:
                continue
            stem = "-".join([*([str(place + 1)] if len(arms) > 1 else []), file_name(arm.name), str(number)])
            out, log = (folder / stem).absolute(), folder / f"{stem}.log"
            out.mkdir()
            notify(f"[{number}/{rounds}] {arm.name}")
            ended = starter(arm, out, log)
            if ended.problem():
                failures[arm.name] += 1
            else:
                working.add(arm.name)
            yield Trial(arm, number, out, log, ended)
