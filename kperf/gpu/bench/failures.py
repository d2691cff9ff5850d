"""Describes the exception of an implementation that failed to build or to run."""

import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from kperf.errors import KperfError

NOT_BUILT = "it did not build"
_MAX_MESSAGE_LENGTH = 300
_MAX_COMPILER_ERRORS = 4
# gcc writes FILE:LINE:COLUMN: error: …, and nvcc FILE(LINE): error: …
_COMPILER_ERROR = re.compile(r"^(\S[^\n:(]*)[:(](\d+)[:)\d]*: (?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)", re.M)
_TOOL_ERROR = re.compile(r"^(?:ptxas|nvcc|nvlink|\S*\bld|cc1plus)\b.*(?:error|fatal|cannot find|undefined).*", re.M)
_user_files: dict[str, str] = {}  # the name to show for each path, with the newest last


def add_user_file(path: Path, shown_name: str) -> None:
    """Makes failures name their line in this file."""
    _user_files.pop(str(path), None)
    _user_files[str(path)] = shown_name


def log_and_describe(error: BaseException) -> str:
    """Prints the traceback, and returns a one-line description that names the line in the user's file."""
    traceback.print_exception(error)
    if isinstance(error, KperfError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    running_files = [frame.filename for frame in reversed(frames)]
    if described := _compiler_errors(str(error), running_files) or _triton_error(error, running_files):
        return described
    location = f" at {_place(frames[-1].filename, frames[-1].lineno)}" if frames else ""
    message = next(iter(str(error).strip().splitlines()), "")
    if isinstance(error, SyntaxError) and error.filename and _is_users(error.filename):
        location = f" at {_place(error.filename, error.lineno)}"
        message = error.msg
    elif isinstance(error, TypeError) and "incompatible function arguments" in message:  # pybind11 lists them below
        message = " ".join(str(error).partition("Invoked with")[0].split())
    elif isinstance(error, ModuleNotFoundError):
        message += "; install it"
    return f"{type(error).__name__}{location}: {message[:_MAX_MESSAGE_LENGTH]}"


def _is_users(path: str) -> bool:
    return path == sys.argv[0] or path in _user_files


def _place(path: str, line: int | None) -> str:
    return f"line {line}" if path == sys.argv[0] else f"{_user_files.get(path, Path(path).name)}:{line}"


def _compiler_errors(output: str, running_files: list[str]) -> str:
    errors = [
        f"{_source_place(path, int(line), running_files)}: error: {message.strip()[:_MAX_MESSAGE_LENGTH]}"
        for path, line, message in _COMPILER_ERROR.findall(output)
    ]
    distinct = list(dict.fromkeys(errors or (line[:_MAX_MESSAGE_LENGTH] for line in _TOOL_ERROR.findall(output))))
    if len(distinct) > _MAX_COMPILER_ERRORS:
        distinct[_MAX_COMPILER_ERRORS:] = [f"and {len(distinct) - _MAX_COMPILER_ERRORS} more"]
    return " | ".join(distinct)


def _source_place(path: str, line: int, running_files: list[str]) -> str:
    """`load_inline` compiles generated files, whose lines come from strings in the user's Python file."""
    is_generated = not _is_users(path) and Path(path).name in ("main.cpp", "cuda.cu")
    return (is_generated and _find(lines_of(path), line, running_files)) or _place(path, line)


def _triton_error(error: BaseException, running_files: list[str]) -> str | None:
    """Triton's CompilationError counts lines from the kernel's `def`, and has one cause for each nested call."""
    chain = list(_causes(error))
    located = [cause for cause in chain if getattr(cause, "src", None) and hasattr(getattr(cause, "node", 0), "lineno")]
    for cause in reversed(located):
        source, node = vars(cause)["src"], vars(cause)["node"]
        if place := _find(source.split("\n"), node.lineno, running_files):
            message = getattr(chain[-1], "error_message", None) or str(chain[-1])
            return f"{type(error).__name__} at {place}: {' '.join(message.split())[:_MAX_MESSAGE_LENGTH]}"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def lines_of(path: str) -> list[str]:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace").split("\n")
    except OSError:
        return []


def _find(excerpt: list[str], line: int, running_files: list[str]) -> str | None:
    found = locate(excerpt, line, dict.fromkeys([*running_files, *reversed(_user_files)]))
    return _place(*found) if found else None


def locate(excerpt: list[str], line: int, paths: Iterable[str]) -> tuple[str, int] | None:
    """Returns the file and line that a line of the excerpt came from. Among equal lines, its neighbours decide."""
    wanted = [text.strip() for text in excerpt]
    if not (0 < line <= len(wanted) and wanted[line - 1]):
        return None
    matches = []
    for path in paths:
        lines = [text.strip() for text in lines_of(path)]
        for index, text in enumerate(lines):
            if wanted[line - 1] in text:
                shift = index - (line - 1)
                overlap = range(max(-shift, 0), min(len(wanted), len(lines) - shift))
                matches.append((sum(wanted[other] in lines[other + shift] for other in overlap), path, index + 1))
    if not matches:
        return None
    _, path, number = max(matches, key=lambda match: match[0])
    return path, number
