"""Builds the arms of `kperf ab`, and runs their rounds."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from kperf import vcs
from kperf.errors import KperfError
from kperf.records import ReadOptions
from kperf.redaction import redact
from kperf.runner import experiment, rounds
from kperf.runner.ab.commits import arms as commit_arms
from kperf.runner.ab.commits import worktrees
from kperf.runner.experiment import Result
from kperf.runner.profile import nsys
from kperf.runner.rounds import Arm


class AbOptions(NamedTuple):
    arms: tuple[str, ...]  # NAME=COMMAND
    commits: tuple[str, ...]
    command: tuple[str, ...]
    build: str | None
    rounds: int
    timeout_s: float | None
    trace: bool


def _runnable(words: Sequence[str]) -> list[str]:
    """Returns the command.

    One that starts with a Python file is run by Python, or by `kperf bench` if it is a benchmark.
    """
    if not words or not words[0].endswith(".py") or not Path(words[0]).is_file():
        return list(words)
    source = Path(words[0]).read_bytes()
    is_benchmark = b"kperf" in source and b"benchmark(" in source
    return [sys.executable, *(["-m", "kperf", "bench"] if is_benchmark else []), *words]


def _parse_arm(text: str, common_command: Sequence[str]) -> Arm:
    """Parses NAME=COMMAND, and appends the command that all arms have in common."""
    name, separator, arm_command = text.partition("=")
    if not (name.strip() and separator and (arm_command.strip() or common_command)):
        raise KperfError(f"--arm {text!r} needs a name and a command, as in --arm 'new=python run.py --fast'")
    program, _, arguments = arm_command.strip().partition(" ")
    if len(expanded := _runnable([program])) > 1:
        program = shlex.join(expanded)
    line = " ".join(filter(None, (program, arguments, shlex.join(common_command))))
    return Arm(redact(name.strip()), ["sh", "-c", line], about=line)


@contextmanager
def arms_of(plan: AbOptions, folder: Path, notify: Callable[[str], None]) -> Iterator[list[Arm]]:
    if plan.commits and (plan.arms or not plan.command):
        raise KperfError("--commits goes with one command and no --arm: kperf ab --commits A B -- COMMAND")
    if plan.build and not plan.commits:
        raise KperfError("--build goes with --commits")
    if plan.build:
        commit_arms.check_build(plan.build)
    arms = [_parse_arm(text, _runnable(plan.command)) for text in plan.arms]
    names = [arm.name for arm in arms] or list(plan.commits)
    if len(set(names)) < max(len(names), 2):
        raise KperfError("give two or more arms with different names, by --arm NAME=COMMAND or --commits A B")
    commits = [vcs.resolve(name) for name in plan.commits]
    for commit in commits:
        if not commit.time or commit.name.endswith("-dirty"):
            raise KperfError(f"git knows no commit {commit.name!r} here")
    with ExitStack() as stack:
        trees = []
        for name, commit in zip(plan.commits, commits, strict=True):
            notify(f"Checking out {name}")
            trees.append(stack.enter_context(worktrees.checked_out(name, commit.name)))
        for number, (tree, commit) in enumerate(zip(trees, commits, strict=True), 1):
            if plan.build:
                notify(f"Building {tree.name}")
            others = [other for other in trees if other is not tree]
            log = folder / f"build-{number}.log"
            arms.append(commit_arms.arm(tree, others, commit.name, _runnable(plan.command), plan.build, log))
        for note in experiment.notes_of(arms):
            notify(f"warning: {note}")
        yield arms


def results(
    plan: AbOptions, arms: list[Arm], folder: Path, options: ReadOptions, notify: Callable[[str], None]
) -> Iterator[Result]:
    start = partial(rounds.start, timeout_s=plan.timeout_s)
    starter = partial(nsys.Nsys(nsys.find(None)).trace, start, cache(notify)) if plan.trace else start
    for trial in rounds.run(arms, plan.rounds, folder, starter, notify):
        result = experiment.result(trial, options)
        if result.problem:
            notify(f"warning: {trial.arm.name} {result.problem}")
        yield result
