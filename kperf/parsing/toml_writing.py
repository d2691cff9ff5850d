"""Writes TOML a table at a time."""

from typing import Any

import tomli_w

from kperf.redaction import redact_setting


def known(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def toml_table(name: str | None, values: dict[str, Any]) -> str:
    """Returns the table as text, without secrets."""
    table = redact_setting("", known(values))
    if name is None:
        return tomli_w.dumps(table)
    # tomli_w would write a short array of tables on one line, where a record has no lines of its own.
    return tomli_w.dumps({name: table}).replace(f"[{name}]", f"[[{name}]]", 1)
