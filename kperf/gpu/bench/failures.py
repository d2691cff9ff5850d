"""Describes the exception of an implementation that failed to build or to run."""

import sys
import traceback

from kperf.errors import KperfError

_MAX_MESSAGE_LENGTH = 300


def log_and_describe(error: BaseException) -> str:
    """Prints the traceback, and returns a one-line description that names the line in the user's file."""
    traceback.print_exception(error)
    if isinstance(error, KperfError):
        return str(error)
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == sys.argv[0]]
    location = f" at line {user_frames[-1].lineno}" if user_frames else ""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}{location}: {first_line[:_MAX_MESSAGE_LENGTH]}"
