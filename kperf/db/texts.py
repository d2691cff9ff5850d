"""Stores long source texts compressed. A JUnit case is kilobytes long, and all its implementations share it."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, select

from kperf.db import rows
from kperf.db.schema import measurement_text

# The format of the table. The migration kperf_0004 writes it too.
_MAX_INLINE_CHARS = 1000
_BLOCK_ROWS = 256


def inline(text: str) -> str:
    """Returns what the column `raw_text` holds: the text, or nothing if it is stored here."""
    return text if len(text) <= _MAX_INLINE_CHARS else ""


def write(connection: Connection, run_id: int, texts: Sequence[str], hashes: Sequence[str]) -> None:
    """Writes the long ones among the texts of a run's measurements, which are given by position."""
    blocks: dict[int, dict[str, str]] = defaultdict(dict)
    for position, text in enumerate(texts):
        if len(text) > _MAX_INLINE_CHARS:
            blocks[position // _BLOCK_ROWS][hashes[position]] = text
    packed = ((run_id, block, zlib.compress(msgspec.json.encode(by_hash))) for block, by_hash in blocks.items())
    rows.insert_tuples(connection, measurement_text, ("run_id", "block", "data"), packed)


class Texts:
    """Returns the source texts of one run's measurements. It keeps one block, so ask in order of position."""

    def __init__(self, connection: Connection, run_id: int) -> None:
        self._connection = connection
        self._run_id = run_id
        self._block = -1
        self._by_hash: dict[str, str] = {}

    def of(self, row: Any) -> str:
        """Returns the text of a row of `measurement`. A lost or damaged text is empty, and so fails its hash."""
        if row.raw_text:
            return str(row.raw_text)
        if row.position // _BLOCK_ROWS != self._block:
            self._block = row.position // _BLOCK_ROWS
            self._by_hash = self._load()
        return self._by_hash.get(row.record_hash, "")

    def _load(self) -> dict[str, str]:
        table = measurement_text.c
        data = self._connection.scalar(
            select(table.data).where(table.run_id == self._run_id, table.block == self._block)
        )
        try:
            return msgspec.json.decode(zlib.decompress(data or b""), type=dict[str, str])
        except (zlib.error, msgspec.MsgspecError, UnicodeDecodeError):
            return {}
