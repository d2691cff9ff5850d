"""Checks out a commit with its submodules in a temporary worktree, so that the user's own checkout is never touched."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kperf.errors import KperfError
from kperf.runner import scratch
from kperf.workflows.folders import file_name

_SUBMODULE_MODE = "160000"
# Git sets these for a hook, and they would point every command below at the user's checkout.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


@dataclass
class Worktree:
    name: str  # of the commit, as the user gave it
    checkout: Path
    root: Path
    absent_submodules: list[Path] = field(default_factory=list)  # of which there is no local clone
    notes: list[str] = field(default_factory=list)

    def own(self, path: Path) -> Path:
        """Returns the place in this worktree of a path in the checkout."""
        return self.root / path.relative_to(self.checkout)


def git(folder: Path, *arguments: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    line = ["git", "-c", f"core.hooksPath={os.devnull}", "-c", "submodule.recurse=false", *map(str, arguments)]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, check=False)
    if done.returncode:
        raise KperfError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()[-400:]}")
    return os.fsdecode(done.stdout).strip()


def git_succeeds(folder: Path, *arguments: str | Path) -> bool:
    try:
        git(folder, *arguments)
    except KperfError:
        return False
    return True


@contextmanager
def checked_out(name: str, commit: str) -> Iterator[Worktree]:
    """Yields a worktree of `commit`, which is a full hash."""
    checkout = Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    try:
        with scratch.folder() as parent:
            _unregister_removed(checkout)
            # A plain name needs no quotes where it replaces the checkout's in a line for the shell.
            tree = Worktree(name, checkout, parent / file_name(checkout.name))
            git(checkout, "worktree", "add", "--detach", tree.root, commit)
            _add_submodules(tree, Path(), _git_folder(checkout))
            yield tree
    finally:
        _unregister_removed(checkout)


def _unregister_removed(checkout: Path) -> None:
    """Makes git forget kperf's worktrees that are gone. `git worktree prune` would also drop the user's own."""
    for line in git(checkout, "worktree", "list", "--porcelain").splitlines():
        path = Path(line.removeprefix("worktree "))
        if line.startswith("worktree ") and path.parent.name.startswith(scratch.PREFIX) and not path.exists():
            with suppress(KperfError):  # another kperf was first
                git(checkout, "worktree", "remove", "--force", "--force", path)


def _git_folder(repository: Path) -> Path:
    return (repository / git(repository, "rev-parse", "--git-common-dir")).resolve()


def _add_submodules(tree: Worktree, parent: Path, parent_git_folder: Path) -> None:
    """Checks out the submodules of the repository at `parent`, borrowing the objects of the user's clones."""
    for entry in git(tree.root / parent, "ls-files", "--stage", "-z").split("\0"):
        if not entry.startswith(_SUBMODULE_MODE):
            continue
        details, _, name = entry.partition("\t")
        revision = details.split()[1]
        path = parent / name
        clones = [parent_git_folder / "modules" / _submodule_name(tree.root / parent, name)]
        if (tree.checkout / path / ".git").exists():
            clones.insert(0, _git_folder(tree.checkout / path))
        clones = [clone for clone in clones if (clone / "objects").is_dir()]
        if not clones:
            tree.absent_submodules.append(path)
            tree.notes.append(f"The submodule {path} is empty, since your checkout has no clone of it.")
            continue
        _borrow(tree.root / path, clones)
        if not git_succeeds(tree.root / path, "cat-file", "-e", f"{revision}^{{commit}}"):
            raise KperfError(
                f"{tree.name} needs commit {revision[:12]} of the submodule {path}, which your clone lacks; "
                f"run `git -C {path} fetch origin {revision}`"
            )
        git(tree.root / path, "checkout", "--quiet", "--detach", revision)
        _add_submodules(tree, path, clones[0])


def _submodule_name(repository: Path, path: str) -> str:
    """Returns the name under which git keeps the clone, which stays the same when a submodule is moved."""
    with suppress(KperfError):
        for setting in git(repository, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"\.path$").split("\0"):
            key, _, value = setting.partition("\n")
            if value == path:
                return key.removeprefix("submodule.").removesuffix(".path")
    return path


def _borrow(folder: Path, clones: list[Path]) -> None:
    """Makes a repository that reads the clones' objects. It has no remote, so nothing can be fetched."""
    git(folder, "init", "--quiet")
    (folder / ".git/objects/info/alternates").write_text("".join(f"{clone / 'objects'}\n" for clone in clones))
    if (clones[0] / "shallow").exists():
        shutil.copy(clones[0] / "shallow", folder / ".git")
