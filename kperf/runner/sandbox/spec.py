"""What kperf tells the launcher about one trial."""

from enum import StrEnum
from pathlib import Path

import msgspec

from kperf.runner.scratch import remove_tree

SHARED_MEMORY = "/dev/shm"


class Tier(StrEnum):
    OVERLAY = "overlay mounts"
    LANDLOCK = "Landlock"
    NONE = "no sandbox"


class Scratch(msgspec.Struct, frozen=True):
    """A private folder that takes the program's writes."""

    root: str

    @property
    def layer(self) -> str:
        """The folder for this trial's writes."""
        return f"{self.root}/layer"

    @property
    def previous_layer(self) -> str:
        """The last trial's writes, of which the launcher keeps the caches."""
        return f"{self.root}/previous"

    @property
    def shared(self) -> Path:
        """The one folder that both kperf and the program write to."""
        return Path(self.root, "shared")


class Spec(msgspec.Struct, frozen=True):
    tier: Tier
    runner_pid: int
    disk: Scratch
    memory: Scratch  # for /dev/shm, since a DataLoader's batches must not go through a disk
    caches: list[str]  # folders whose changes the next trial sees
    extra_files: dict[str, str]  # text by path; they exist only inside the sandbox
    environment: dict[str, str]  # what kperf adds
    reserve_bytes: int  # disk space that must stay free
    landlock_abi: int

    @property
    def problem_file(self) -> Path:
        """Where the launcher says why it could not start the program, or had to stop it."""
        return Path(self.disk.root, "problem")

    def scratch_for(self, path: str) -> Scratch:
        return self.memory if is_under(path, SHARED_MEMORY) else self.disk

    def remove_previous_layers(self) -> None:
        """Call this once the caches have been carried over."""
        remove_tree(self.disk.previous_layer)
        remove_tree(self.memory.previous_layer)


def is_under(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies in it. Both are absolute and normalized."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
