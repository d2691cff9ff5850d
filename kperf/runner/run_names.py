"""Names the runs that a measured command is stored as."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from kperf.errors import KperfError
from kperf.redaction import redact


def of_command(command: Sequence[str]) -> str:
    """Returns the name of the command's script, or else of its program."""
    words = [word.strip("'\"") for word in redact(shlex.join(command)).split()]
    if not words:
        raise KperfError("there is no command to run")
    scripts = [word for word in words if word.endswith((".py", ".sh"))]
    return Path(scripts[0] if scripts else words[0]).stem


def repeated(name: str, repeat: int) -> list[str]:
    """Returns NAME-1, NAME-2, …, or just the name for a single run."""
    if repeat < 1:
        raise KperfError("repeat must be at least 1")
    return [f"{name}-{number}" for number in range(1, repeat + 1)] if repeat > 1 else [name]
