"""Runs each arm in a fresh process in each round, and rotates their order so that drift affects them equally."""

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
_MAX_FAILURES = 2  # an arm that has never worked is skipped after this many


class Arm(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    folder: Path | None = None  # its working directory
    about: str = ""
    notes: Sequence[str] = ()  # about the files that it shares with the checkout

    def described(self) -> str:
        return redact(self.about or shlex.join(self.command))


class Trial(NamedTuple):
    """One process of an arm."""

    arm: Arm
    round: int  # counted from 1
    out: Path  # the folder for its files
    log: Path
    ended: Ended


Starter = Callable[[Arm, Path, Path], Ended]  # takes the arm, the folder for its files, and its log


def start(arm: Arm, out: Path, log: Path, timeout_s: float | None = None) -> Ended:
    def has_timed_out(seconds: float) -> bool:
        return timeout_s is not None and seconds > timeout_s

    return processes.run(arm.command, log, {**arm.environment, OUT: str(out)}, arm.folder, has_timed_out)


def run(
    arms: Sequence[Arm], rounds: int, folder: Path, starter: Starter, notify: Callable[[str], None]
) -> Iterator[Trial]:
    """Yields each trial as it ends."""
    failures = Counter[str]()
    has_worked = set()
    for number in range(1, rounds + 1):
        for offset in range(len(arms)):
            index = (number - 1 + offset) % len(arms)
            arm = arms[index]
            if failures[arm.name] >= _MAX_FAILURES and arm.name not in has_worked:
                continue
            stem = f"{file_name(arm.name)}-{number}"
            if len(arms) > 1:
                stem = f"{index + 1}-{stem}"
            out = (folder / stem).absolute()
            log = folder / f"{stem}.log"
            out.mkdir()
            notify(f"[{number}/{rounds}] {arm.name}")
            ended = starter(arm, out, log)
            if ended.problem():
                failures[arm.name] += 1
            else:
                has_worked.add(arm.name)
            yield Trial(arm, number, out, log, ended)
