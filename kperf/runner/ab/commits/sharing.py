"""Decides what becomes of a file that the checkout has and a commit lacks: it is shared, copied or refused."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from kperf.errors import KperfError
from kperf.runner.ab.commits import file_kinds
from kperf.runner.ab.commits.file_kinds import exists
from kperf.runner.ab.commits.worktrees import Worktree, git_succeeds

_BUILD_IT = (
    "Add --build COMMAND to make it in each commit's worktree, "
    "or move it out of the checkout if both arms should share it"
)


class Sharing:
    """All paths that it takes are absolute and in the checkout."""

    def __init__(self, tree: Worktree, others: Sequence[Worktree]) -> None:
        self.tree = tree
        self._others = others
        self._supplied: set[Path] = set()

    def shown(self, path: Path) -> Path:
        return path.relative_to(self.tree.checkout)

    def has(self, path: Path) -> bool:
        """Returns whether the commit or its build provides the path."""
        return exists(self.tree.own(path)) and self._supplied.isdisjoint((path, *path.parents))

    def refusal(self, path: Path, reached: str = "") -> KperfError:
        """Returns the error for code that only the checkout has. `reached` says how the command gets to it."""
        subject = f"{self.shown(path)}{f', {reached},' if reached else ''}"
        return KperfError(f"{subject} is in your checkout but not in {self.tree.name} or its build. {_BUILD_IT}")

    def supply(self, path: Path, is_searched: bool = False) -> None:
        """Makes a path that the command names work in the worktree, or refuses it.

        A folder `is_searched` if programs or modules are looked up in it, so that any source file there is code.
        """
        if exists(self.tree.own(path)):
            return
        self._refuse_if_versioned(path)
        if not exists(path):
            return
        if environment := file_kinds.environment_of(path, self.tree.checkout):
            self.note_environment(environment)
            self._link(environment, environment)
        elif (real := path.resolve()) != path and real.is_relative_to(self.tree.checkout):
            self.supply(real, is_searched)
            self._link(path, self.tree.own(real))
        elif self.is_driver(path):
            self.copy_driver(path)
        elif code := self.code_in(path, is_searched):
            raise self.refusal(code)
        else:
            self.note_data(path)
            self._link(path, path)

    def code_in(self, path: Path, is_searched: bool = False) -> Path | None:
        """Returns the file if it is code, or the first code in a folder. A data set may come with a source file."""
        if not path.is_dir():
            return path if file_kinds.is_code(path) else None
        is_source_folder = is_searched or exists(path / "__init__.py") or exists(path / "__main__.py")
        return file_kinds.first_file(path, file_kinds.is_code if is_source_folder else file_kinds.is_program)

    def is_driver(self, path: Path) -> bool:
        """Returns whether it is a script that someone wrote. One that git ignores is taken for a build's output."""
        is_script = path.suffix in file_kinds.DRIVER_SUFFIXES and path.is_file()
        return is_script and not git_succeeds(path.parent, "check-ignore", "--quiet", "--", path.name)

    def copy_driver(self, path: Path) -> None:
        self._refuse_if_versioned(path)
        self._supplied.add(path)
        self.tree.own(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, self.tree.own(path))
        self.tree.notes.append(
            f"The script {self.shown(path)} is in neither commit, so it is copied from your checkout."
        )

    def note_data(self, path: Path) -> None:
        self.tree.notes.append(f"{self.shown(path)} is taken for data, and comes from your checkout.")

    def note_environment(self, environment: Path) -> None:
        self.tree.notes.append(
            f"The environment {self.shown(environment)} comes from your checkout, with its packages."
        )

    def _refuse_if_versioned(self, path: Path) -> None:
        """Refuses what belongs to a submodule that is not cloned, and code that only the other commit has."""
        shown = self.shown(path)
        for submodule in self.tree.absent_submodules:
            if shown.is_relative_to(submodule):
                fix = f"run `git submodule update --init --recursive {submodule}`"
                raise KperfError(f"{shown} is in the submodule {submodule}, of which you have no clone; {fix}")
        for other in self._others:
            theirs = other.own(path)
            if theirs.is_file() and file_kinds.is_code(theirs) and _is_tracked(theirs):
                raise KperfError(
                    f"{shown} is in {other.name} but not in {self.tree.name}. To run one version of it at both "
                    "commits, copy it to a name that git does not track, and give that"
                )

    def _link(self, path: Path, target: Path) -> None:
        own = self.tree.own(path)
        if not os.path.lexists(own):
            self._supplied.add(path)
            own.parent.mkdir(parents=True, exist_ok=True)
            own.symlink_to(target)


def _is_tracked(path: Path) -> bool:
    return git_succeeds(path.parent, "--literal-pathspecs", "ls-files", "--error-unmatch", "--", path.name)


def redirect_links(tree: Worktree) -> list[Path]:
    """Points the worktree's links into the checkout at the worktree itself, and returns their former targets."""
    targets = []
    for folder, folders, files in os.walk(tree.root):
        for link in (path for name in (*folders, *files) if (path := Path(folder, name)).is_symlink()):
            if file_kinds.normalised(link.parent / link.readlink()).is_relative_to(tree.root):
                continue
            # A relative link that leaves the repository means what it would mean in the checkout.
            target = file_kinds.normalised(tree.checkout / link.parent.relative_to(tree.root) / link.readlink())
            inside = file_kinds.within(target, tree.checkout)
            link.unlink()
            if not inside:
                link.symlink_to(target)
                continue
            if tree.own(inside) != link:  # a build's link to its namesake in the checkout is supplied anew
                link.symlink_to(tree.own(inside))
            targets.append(inside)
    return targets
