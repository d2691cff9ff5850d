"""Copies a program's output to a log or to stderr while it runs, without its secrets."""

import codecs
import fcntl
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from kperf import redaction

# The program must never wait for kperf, since its wall time is measured. So the pipe is as large as Linux allows.
_PIPE_BYTES = 1 << 20
_BATCH_S = 0.002  # between reads, so that a program that prints a lot does not wake kperf for each line
_IDLE_S = 0.2  # after which an unfinished line, such as a prompt, is shown
_LONGEST_LINE = 1 << 16  # characters; a longer one is written in parts
_CONTEXT = 1 << 12  # characters of such a line that are kept, since they may name a secret that follows


class LineRedactor:
    """Redacts a stream whose pieces may end anywhere, even inside a secret."""

    def __init__(self, values: Collection[str]) -> None:
        self._values = values
        self._pending = ""  # from the start of the current line
        self._shown = 0  # how much of it was already returned

    def feed(self, text: str) -> str:
        """Returns the lines that are now complete."""
        self._pending += text
        end = max(self._pending.rfind("\n"), self._pending.rfind("\r")) + 1
        if not end and len(self._pending) > _LONGEST_LINE:
            end = len(self._pending) - _CONTEXT
            return self._take(end, forget=end - _CONTEXT)
        return self._take(end, forget=end) if end else ""

    def pause(self) -> str:
        """Returns the unfinished line, except for an end that may be the start of a known secret."""
        starts = (value[:length] for value in self._values for length in range(1, len(value)))
        held = max((len(start) for start in starts if self._pending.endswith(start)), default=0)
        return self._take(len(self._pending) - held, forget=0)

    def finish(self) -> str:
        """Returns all that is left."""
        return self._take(len(self._pending), forget=len(self._pending))

    def _take(self, end: int, forget: int) -> str:
        end = max(end, self._shown)
        found = [span for span in redaction.spans(self._pending, self._values) if span[0] < end]
        text = redaction.masked(self._pending[:end], found, self._shown)
        self._pending = self._pending[forget:]
        self._shown = end - forget
        return text


@contextmanager
def redacted(target: int, values: Collection[str]) -> Iterator[int]:
    """Yields a file descriptor for a program's output. All of it has reached `target` when the block ends."""
    source, sink = _terminal_like(target) if os.isatty(target) else _pipe()
    has_ended = threading.Event()
    errors: list[OSError] = []

    def copy() -> None:
        for text in _texts(source, LineRedactor(values), has_ended):
            data = text.encode(errors="surrogateescape")
            try:
                while data and not errors:
                    data = data[os.write(target, data) :]
            except OSError as error:  # reading goes on, or the program would block
                errors.append(error)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        yield sink
    finally:
        has_ended.set()
        os.close(sink)
        copier.join()
        os.close(source)
    if errors:
        raise errors[0]


def _pipe() -> tuple[int, int]:
    source, sink = os.pipe()
    with suppress(AttributeError, OSError):  # only Linux can, and only within the user's quota
        fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return source, sink


def _terminal_like(terminal: int) -> tuple[int, int]:
    """Returns a pseudo-terminal, so that the program keeps its line buffering and its progress bars."""
    try:
        source, sink = os.openpty()
    except OSError:
        return _pipe()
    tty.setraw(sink)
    termios.tcsetwinsize(sink, termios.tcgetwinsize(terminal))
    return source, sink


def _texts(source: int, redactor: LineRedactor, has_ended: threading.Event) -> Iterator[str]:
    """Yields the redacted output. A process that escaped the kill and holds the pipe open does not keep it going."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    poller = select.poll()
    poller.register(source, select.POLLIN)
    bytes_after_end = 0
    while bytes_after_end <= _PIPE_BYTES:
        was_over = has_ended.is_set()
        if not poller.poll(1000 * _IDLE_S):
            if was_over:
                break
            yield redactor.pause()
            continue
        try:
            data = os.read(source, _PIPE_BYTES)
        except OSError:  # how a pseudo-terminal reports its end
            break
        if not data:
            break
        yield redactor.feed(decoder.decode(data))
        if was_over:
            bytes_after_end += max(len(data), _PIPE_BYTES // 1000)
        elif len(data) < 1024:
            time.sleep(_BATCH_S)
    yield redactor.feed(decoder.decode(b"", final=True)) + redactor.finish()
