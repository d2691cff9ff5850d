"""Runs one command so that neither it nor anything it starts outlives kperf."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kperf.errors import KperfError

_POLL_S, _DYING_S = 0.05, 10
_TAG = "KPERF_PROCESS"  # marks descendants, which may leave the process group, as torchrun's workers do
_TAIL = 12  # lines


class Ended(NamedTuple):
    status: int | None  # None if it was stopped
    seconds: float

    def problem(self) -> str | None:
        if self.status is None:
            return f"was stopped after {self.seconds:.0f} s"
        if self.status < 0:
            return f"was killed by {signal.Signals(-self.status).name}"
        return f"failed with status {self.status}" if self.status else None


def run(
    command: Sequence[str],
    log: Path | None,
    environment: Mapping[str, str] = {},
    folder: Path | None = None,
    should_stop: Callable[[float], bool] = lambda seconds: False,
) -> Ended:
    """Without a log, the output goes to stderr as it comes. `should_stop` is asked now and then."""
    tag = os.urandom(8).hex()
    with ExitStack() as stack:
        stack.enter_context(_signals_as_interrupts())
        output = stack.enter_context(log.open("a", encoding="utf-8")) if log else sys.stderr
        if log:
            print(f"$ {shlex.join(command)}", file=output, flush=True)
        began = time.perf_counter()
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **environment, _TAG: f"{os.environ.get(_TAG, '')} {tag}"},
                stdin=subprocess.DEVNULL if log else None,
                stdout=output.fileno(),
                stderr=output.fileno(),
                start_new_session=bool(log),
            )
        except OSError as error:
            raise KperfError(f"cannot start {command[0]}: {error.strerror}") from error
        stack.callback(_end_all, process, tag)
        waiter = threading.Thread(target=process.wait, daemon=True)  # a wait with a timeout may be 50 ms late
        waiter.start()
        while waiter.is_alive() and not should_stop(time.perf_counter() - began):
            waiter.join(_POLL_S)
        return Ended(process.returncode, time.perf_counter() - began)


def _end_all(process: "subprocess.Popen[bytes]", tag: str) -> None:
    """They are killed outright: a handler for SIGTERM might save a checkpoint."""
    process.kill()
    killed: list[psutil.Process] = []
    while marked := [
        each for each in psutil.process_iter(["environ"]) if tag in (each.info["environ"] or {}).get(_TAG, "")
    ]:
        for each in marked:
            with suppress(psutil.Error):
                each.kill()
        killed += marked
        time.sleep(0.01)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    # A dying process loses its environment before it gives back its GPU memory, which the next one may need.
    deadline = time.monotonic() + _DYING_S
    while (process.poll() is None or any(map(_is_alive, killed))) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """So that a closed terminal or a scheduler's SIGTERM cleans up as Ctrl-C does."""
    wanted = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    before = {
        each: signal.signal(each, signal.default_int_handler)
        for each in wanted
        if signal.getsignal(each) == signal.SIG_DFL
    }
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def tail(log: Path) -> str:
    return "\n".join(log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-_TAIL:])[-2000:]
