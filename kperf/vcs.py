"""Asks git about a commit or a file. Without git, or outside a repository, the answer is unknown."""

import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

_REMOTE = re.compile(r"(?:\w+://)?(?:[^@/]+@)?(github\.com|gitlab\.com)[:/]([\w./-]+?)(?:\.git)?/?")


def _git(*arguments: str, folder: Path | None = None) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]  # or `git status` would rewrite the user's index
    try:
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return process.stdout.strip()


def head() -> str | None:
    """Returns the checked-out commit, with `-dirty` if tracked files differ from it."""
    commit = _git("rev-parse", "HEAD")
    return commit and commit + ("-dirty" if _git("status", "--porcelain", "--untracked-files=no") else "")


class Commit(NamedTuple):
    name: str  # its full hash if git knows it, and otherwise the name as given
    time: datetime | None = None
    depth: int | None = None  # its number of ancestors, which orders commits made in the same second


def resolve(name: str) -> Commit:
    """Returns the commit that `HEAD~1`, a branch, a tag or a short hash names, with or without `-dirty`."""
    bare = name.removesuffix("-dirty")
    sha = _git("rev-parse", "--verify", "--quiet", f"{bare}^{{commit}}") if bare[:1] not in "-^" else None
    seconds = sha and _git("show", "--no-patch", "--no-show-signature", "--format=%ct", sha)
    if not sha or not seconds:
        return Commit(name)
    time = datetime.fromtimestamp(int(seconds), UTC).replace(tzinfo=None)
    return Commit(sha + name.removeprefix(bare), time, int(_git("rev-list", "--count", sha) or 0))


def link_template(path: Path) -> str | None:
    """Returns a link template for the lines of a committed, unchanged file on GitHub or GitLab, without credentials."""
    folder = path.absolute().parent
    remote = _REMOTE.fullmatch(_git("remote", "get-url", "origin", folder=folder) or "")
    tracked = remote and _git("ls-files", "--full-name", "--", path.name, folder=folder)
    if not remote or not tracked or _git("status", "--porcelain", "--", path.name, folder=folder):
        return None
    lines = "#L{line_start}-L{line_end}" if remote[1] == "github.com" else "#L{line_start}-{line_end}"
    return f"https://{remote[1]}/{remote[2]}/blob/{_git('rev-parse', 'HEAD', folder=folder)}/{quote(tracked)}{lines}"
