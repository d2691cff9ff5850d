"""Creates the folders for captures. They are kept next to the database, since `verify` and `sites` re-read them."""

import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from kperf.redaction import redact

if TYPE_CHECKING:
    from kperf.db.store import Store


def new_folder(store: "Store", name: str, parent: Path | None = None) -> Path:
    """Returns a new folder that is private and ignored by git, since captures contain paths and program output."""
    parent = parent or (store.path.parent if store.path else Path()) / "kperf-traces"
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{file_name(name)}-{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=parent))
    (folder / ".gitignore").write_text("*\n")
    return folder


def file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+|^[.-]+", "_", redact(name))[:80] or "run"
