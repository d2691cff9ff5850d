"""Streams the events of a Chrome trace, a few megabytes at a time, at the speed of msgspec."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from kperf import limits
from kperf.errors import InputError, NotForIngest
from kperf.parsing import files

_BLOCK = 4 * limits.MIB
_EVENTS_OPEN = re.compile(rb'"traceEvents"\s*:\s*\[')
# A seam is the `},` between two events, where the list can be cut.
_SEAM = re.compile(rb"\}\s*,(?=\s*\{)")
_EVENT_SEAM = re.compile(rb'\}\s*,(?=\s*\{\s*"ph")')
_REOPEN = b'{"traceEvents":['
_SEAM_SEARCH_BYTES = 65536  # look for a seam in this much of the buffer's end first
_MAX_SEAMS_TRIED = 16


def _blocks_of_part(blocks: Iterator[bytes], part: range) -> Iterator[bytes]:
    """Yields a complete trace that holds the events from the first seam after `part` starts to the first after it ends.

    A false seam, such as one inside a string, leaves invalid JSON on one side, so it is detected.
    """
    end = 0
    is_inside = part.start == 0
    for block in blocks:
        first = end
        end += len(block)
        opening = 0
        if not is_inside and (seam := end > part.start and _EVENT_SEAM.search(block, max(part.start - first, 0))):
            if first + seam.start() >= part.stop:
                break
            is_inside = True
            opening = seam.end()
            yield _REOPEN
        if is_inside and (seam := end > part.stop and _EVENT_SEAM.search(block, max(part.stop - first, 0))):
            yield block[opening : seam.start() + 1] + b"]}"
            return
        if is_inside:
            yield block[opening:]
    if not is_inside:
        yield _REOPEN + b"]}"


class EventStream:
    """Reads a trace's events in batches.

    After `events` is exhausted, `header` holds the trace's other top-level keys.
    """

    def __init__(self, path: Path, event_type: type, text: str | None = None, part: range | None = None) -> None:
        """Opens the trace.

        `text` is its content if it had to be decoded, and `part` a byte range to read approximately.
        """
        self.path = path
        self._text = text
        self._part = part
        self.header: dict[str, msgspec.Raw] = {}
        self._batch: msgspec.json.Decoder[list[Any]] = msgspec.json.Decoder(list[event_type])  # type: ignore[valid-type]
        self._offset = 0  # where the buffer starts in the file

    def _blocks(self) -> Iterator[bytes]:
        if self._text is None:
            blocks = files.blocks(self.path, _BLOCK, limits.TRACE_JSON_BYTES)
            return blocks if self._part is None else _blocks_of_part(blocks, self._part)
        return (self._text[start : start + _BLOCK].encode() for start in range(0, len(self._text), _BLOCK))

    def events(self) -> Iterator[list[Any]]:
        buffer = b""
        opened = False
        for block in self._blocks():
            buffer += block
            if not opened and (match := _EVENTS_OPEN.search(buffer)):
                head = buffer[: match.end()]
                text = head.removeprefix(b"\xef\xbb\xbf")
                self.header |= self._decode(text + b"]}", len(head) - len(text))
                buffer = buffer[match.end() :]
                self._offset = match.end()
                opened = True
            if opened and (cut := self._complete_events(buffer)):
                yield cut[0]
                buffer = buffer[cut[1] :]
                self._offset += cut[1]
            if len(buffer) > limits.EVENT_BYTES:
                if opened:
                    self._decode(_REOPEN + buffer, self._offset - len(_REOPEN), may_continue=True)
                limit = limits.EVENT_BYTES // limits.MIB
                raise InputError.at(self.path, None, f"one event, or what surrounds the events, is over {limit} MiB")
        if not opened:
            raise NotForIngest.at(self.path, None, "has no list of traceEvents")
        self.header |= self._decode(_REOPEN + buffer, self._offset - len(_REOPEN))
        yield self._typed(self.header.pop("traceEvents"))

    def _complete_events(self, buffer: bytes) -> tuple[list[Any], int] | None:
        """Returns the complete events in the buffer and the bytes that they take, by cutting at a `},{` near its end.

        Only a cut between two events leaves valid JSON, so a wrong cut is detected.
        """
        start = max(len(buffer) - _SEAM_SEARCH_BYTES, 0)
        seams = list(_SEAM.finditer(buffer, start)) or list(_SEAM.finditer(buffer))
        for seam in islice(reversed(seams), _MAX_SEAMS_TRIED):
            try:
                return self._typed(b"".join((b"[", memoryview(buffer)[: seam.start() + 1], b"]"))), seam.end()
            except msgspec.DecodeError:
                continue
        return None

    def _typed(self, events: bytes | msgspec.Raw) -> list[Any]:
        try:
            return self._batch.decode(events)
        except (msgspec.ValidationError, UnicodeDecodeError, RecursionError) as error:
            raise InputError.at(
                self.path, None, f"an event after byte {self._offset:,} is malformed: {error}"
            ) from error

    def _decode(self, data: bytes, offset: int, may_continue: bool = False) -> dict[str, msgspec.Raw]:
        try:
            return msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if match := re.search(r"(.*) \(byte (\d+)\)", str(error)):
                position = offset + int(match[2])
                problem = f"not valid JSON at byte {position}: {match[1]}. Fix it there, or export it again"
                raise InputError.at(self.path, self._line(position), problem) from error
            if may_continue:
                return {}
            raise InputError.at(self.path, None, f"is not complete JSON ({error}); export it again") from error

    def _line(self, position: int) -> int:
        line = 1
        for block in self._blocks():
            line += block.count(b"\n", 0, position)
            if (position := position - len(block)) <= 0:
                break
        return line
