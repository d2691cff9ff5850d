"""Reading users' files within the limits: bytes, text, TOML and JSON."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli
import webencodings

from kperf import limits
from kperf.errors import InputError

DATA = Path(__file__).parents[1] / "data"
_NESTING = (dict, list)
_NUMBERS = (int, float)
# What a web page or a word processor puts in place of the plain character, and looks just like it.
_PASTED = {
    "\xa0": "a no-break space",
    "\u201c": "a curly quote",
    "\u2018": "a curly quote",
    "\u2212": "a typeset minus",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError.at(path, None, f"the gzip data is truncated or damaged ({error}); copy it again") from error
    except OSError as error:
        raise InputError.at(path, None, f"cannot be read: {error.strerror or error}") from error


def sha256(path: Path) -> str:
    """In large blocks: hashlib.file_digest's small ones each wait for the GIL while another thread works."""
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while block := file.read(8 * limits.MIB):
            digest.update(block)
    return digest.hexdigest()


def likely_size(path: Path) -> int:
    """Once it is decompressed. gzip packs a trace about 15 times."""
    return path.stat().st_size * (15 if path.suffix == ".gz" else 1)


def blocks(path: Path, size: int, limit: int) -> Iterator[bytes]:
    """The file's content, decompressed if it is gzip, refusing more than `limit` bytes."""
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
            if total > max(32 * limits.MIB, raw.tell() * limits.DECOMPRESSION_RATIO):
                problem = f"expands more than the limit of {limits.DECOMPRESSION_RATIO} times; decompress it yourself"
                raise InputError.at(path, None, problem)
            yield block


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark. The result has Unix line ends."""
    data = b"".join(blocks(path, 4 * limits.MIB, limits.DOCUMENT_BYTES))
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError.at(path, line, "is neither UTF-8 nor UTF-16 text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, text: str | None = None) -> dict[str, Any]:
    try:
        return _shallow(path, lambda: tomli.loads(read_text(path) if text is None else text))  # type: ignore[no-any-return]
    except tomli.TOMLDecodeError as error:
        pasted = _PASTED.get(error.doc[error.pos : error.pos + 1])
        remedy = f"It has {pasted} there; type a plain one" if pasted else "Quote text, and write numbers as 1234.5"
        problem = f"not valid TOML at column {error.colno}: {error.msg}. {remedy}"
        raise InputError.at(path, error.lineno, problem) from error
    except ValueError as error:
        raise InputError.at(path, None, f"not valid TOML: {error}") from error


def read_json(path: Path, text: str | None = None, line: int | None = None) -> Any:
    """`line` is for a text that is one line of its file."""
    try:
        return _shallow(path, lambda: json.loads(read_text(path) if text is None else text))
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno}: {error.msg}. If it is truncated, export it again"
        if error.msg == "Extra data":
            kind = "another JSON document, as in JSON Lines" if error.doc[error.pos] in "{[" else "other text"
            problem = f"after its JSON comes {kind}; kperf needs a file with the one document alone"
        raise InputError.at(path, line or error.lineno, problem) from error
    except ValueError as error:
        raise InputError.at(path, line, f"not valid JSON: {error}") from error


def _shallow(path: Path, parse: Callable[[], Any]) -> Any:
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
    """Text pasted from a page brings no-break spaces."""
    return text.replace("\xa0", " ").strip()


def folded(table: dict[str, Any]) -> dict[str, Any]:
    """The table with its keys in lower case, since people type them in any."""
    return {key.strip().lower(): value for key, value in table.items()}


def is_number(value: object) -> bool:
    """True for a finite int or float; TOML and JSON booleans are not numbers."""
    return isinstance(value, _NUMBERS) and not isinstance(value, bool) and abs(value) < 1e300
