"""Where captures are kept: beside the database, since `verify` and `sites` read them again."""

import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from kperf.db.store import Store
from kperf.redaction import redact


def new_folder(store: Store, name: str, parent: Path | None = None) -> Path:
    """Only its owner can read it, and git ignores it: a capture holds paths and the program's output."""
    parent = parent or (store.path.parent if store.path else Path()) / "kperf-traces"
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{file_name(name)}-{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=parent))
    (folder / ".gitignore").write_text("*\n")
    return folder


def file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+|^[.-]+", "_", redact(name))[:80] or "run"
