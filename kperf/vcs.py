"""What git knows about a commit or a file. Without git, or outside a repository, it knows nothing."""

import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

_REMOTE = re.compile(r"(?:\w+://)?(?:[^@/]+@)?(github\.com|gitlab\.com)[:/]([\w./-]+?)(?:\.git)?/?")


def _git(*arguments: str, folder: Path | None = None) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def head() -> str | None:
    """The checked-out commit, with `-dirty` if tracked files differ from it."""
    commit = _git("rev-parse", "HEAD")
    return commit and commit + ("-dirty" if _git("status", "--porcelain", "--untracked-files=no") else "")


def commit_time(commit: str) -> datetime | None:
    sha = commit.removesuffix("-dirty")
    seconds = _git("show", "-s", "--format=%ct", f"{sha}^{{commit}}") if re.fullmatch(r"[0-9a-f]{7,64}", sha) else None
    return datetime.fromtimestamp(int(seconds), UTC).replace(tzinfo=None) if seconds else None


def link_template(path: Path) -> str | None:
    """For a committed, unchanged file on GitHub or GitLab: a link to its lines. No credential is kept."""
    folder = path.absolute().parent
    remote = _REMOTE.fullmatch(_git("remote", "get-url", "origin", folder=folder) or "")
    tracked = remote and _git("ls-files", "--full-name", "--", path.name, folder=folder)
    if not remote or not tracked or _git("status", "--porcelain", "--", path.name, folder=folder):
        return None
    lines = "#L{line_start}-L{line_end}" if remote[1] == "github.com" else "#L{line_start}-{line_end}"
    return f"https://{remote[1]}/{remote[2]}/blob/{_git('rev-parse', 'HEAD', folder=folder)}/{quote(tracked)}{lines}"
