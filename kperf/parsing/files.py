"""Reads users' files within the limits, as bytes, text, TOML or JSON."""

import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli
import webencodings

from kperf import limits
from kperf.errors import InputError

DATA = Path(__file__).parents[1] / "data"
_NESTING = (dict, list)
_NUMBERS = (int, float)
_GZIP_RATIO = 15  # about what gzip achieves on a trace
_UNCHECKED_BYTES = 32 * limits.MIB  # a file may expand to this size at any ratio
_MAX_BYTES_AHEAD = 512 * limits.MIB  # a larger file may yet be refused, which must not wait for its hash
_hashes_ahead: dict[Path, Future[str]] = {}
# Characters that a web page or a word processor substitutes for plain ones, and that look the same.
_LOOKALIKES = {
    "\xa0": "a no-break space",
    "\u201c": "a curly quote",
    "\u2018": "a curly quote",
    "\u2212": "a typeset minus",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns errors from reading or decompressing the file into an `InputError`."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError.at(path, None, f"the gzip data is truncated or damaged ({error}); copy it again") from error
    except OSError as error:
        raise InputError.at(path, None, f"cannot be read: {error.strerror or error}") from error


@contextmanager
def hashing_ahead(path: Path) -> Iterator[Callable[[], None]]:
    """Hashes a file on another core, for the next call of `sha256`. A large trace takes as long as kperf's imports.

    It yields a function that waits. Call that before opening a database: closing that file would drop its locks.
    """
    pool = ThreadPoolExecutor(1)
    with suppress(OSError):  # whoever reads the file reports that
        if path.is_file() and path.stat().st_size <= _MAX_BYTES_AHEAD:
            _hashes_ahead[path] = pool.submit(_sha256, path)
    try:
        yield pool.shutdown
    finally:
        _hashes_ahead.clear()


def sha256(path: Path) -> str:
    started = _hashes_ahead.pop(path, None)
    return started.result() if started else _sha256(path)


def _sha256(path: Path) -> str:
    """It reads large blocks, since each of `hashlib.file_digest`'s small ones waits for the GIL."""
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while block := file.read(8 * limits.MIB):
            digest.update(block)
    return digest.hexdigest()


def likely_size(path: Path) -> int:
    """Returns an estimate of the file's size after decompression."""
    return path.stat().st_size * (_GZIP_RATIO if path.suffix == ".gz" else 1)


def blocks(path: Path, size: int, limit: int) -> Iterator[bytes]:
    """Yields the file's content, decompressed if it is gzip, and refuses more than `limit` bytes."""
    too_large = f"is larger than the limit of {limit // limits.MIB:,} MiB for its format; split it"
    with reading(path), path.open("rb") as raw:
        packed = raw.peek(2)[:2] == b"\x1f\x8b"
        if path.stat().st_size > limit:
            raise InputError.at(path, None, too_large)
        stream = gzip.GzipFile(fileobj=raw) if packed else raw
        total = 0
        while block := stream.read(size):
            total += len(block)
            if total > limit:
                raise InputError.at(path, None, too_large)
            if total > max(_UNCHECKED_BYTES, raw.tell() * limits.DECOMPRESSION_RATIO):
                problem = f"expands more than the limit of {limits.DECOMPRESSION_RATIO} times; decompress it yourself"
                raise InputError.at(path, None, problem)
            yield block


def read_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, or in UTF-16 with a byte order mark, with Unix line ends."""
    data = b"".join(blocks(path, 4 * limits.MIB, limits.DOCUMENT_BYTES))
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError.at(path, line, "is neither UTF-8 nor UTF-16 text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, text: str | None = None) -> dict[str, Any]:
    try:
        return _parse_with_depth_limit(path, lambda: tomli.loads(read_text(path) if text is None else text))  # type: ignore[no-any-return]
    except tomli.TOMLDecodeError as error:
        pasted = _LOOKALIKES.get(error.doc[error.pos : error.pos + 1])
        remedy = f"It has {pasted} there; type a plain one" if pasted else "Quote text, and write numbers as 1234.5"
        problem = f"not valid TOML at column {error.colno}: {error.msg}. {remedy}"
        raise InputError.at(path, error.lineno, problem) from error
    except ValueError as error:
        raise InputError.at(path, None, f"not valid TOML: {error}") from error


def read_json(path: Path, text: str | None = None, line: int | None = None) -> Any:
    """Returns the parsed JSON. If `text` is one line of the file, `line` is its number."""
    try:
        return _parse_with_depth_limit(path, lambda: json.loads(read_text(path) if text is None else text))
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno}: {error.msg}. If it is truncated, export it again"
        if error.msg == "Extra data":
            kind = "another JSON document, as in JSON Lines" if error.doc[error.pos] in "{[" else "other text"
            problem = f"after its JSON comes {kind}; kperf needs a file with the one document alone"
        raise InputError.at(path, line or error.lineno, problem) from error
    except ValueError as error:
        raise InputError.at(path, line, f"not valid JSON: {error}") from error


def _parse_with_depth_limit(path: Path, parse: Callable[[], Any]) -> Any:
    """Returns the result of `parse`, or raises an error if it nests deeper than the limit."""
    too_deep = InputError.at(path, None, f"nests deeper than the limit of {limits.DOCUMENT_DEPTH} levels")
    try:
        document = parse()
    except RecursionError as error:
        raise too_deep from error
    level = [document] if type(document) in _NESTING else []
    for _ in range(limits.DOCUMENT_DEPTH):
        children = (node.values() if type(node) is dict else node for node in level)
        level = [child for group in children for child in group if type(child) in _NESTING]
    if level:
        raise too_deep
    return document


def tidy(text: str) -> str:
    """Returns the text stripped, and without the no-break spaces that pasting from a web page brings."""
    return text.replace("\xa0", " ").strip()


def without_colours(text: str) -> str:
    """Returns a log without its terminal's colour codes."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def folded(table: dict[str, Any]) -> dict[str, Any]:
    """Returns the table with its keys in lower case, since people type them in any case."""
    return {key.strip().lower(): value for key, value in table.items()}


def is_number(value: object) -> bool:
    """Returns whether the value is a finite int or float. TOML and JSON booleans are not numbers."""
    return isinstance(value, _NUMBERS) and not isinstance(value, bool) and abs(value) < 1e300
