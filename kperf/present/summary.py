"""`--format summary`: a command's whole answer as one small JSON object, for CI jobs and coding agents."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kperf.present.document import plain
from kperf.redaction import redact

SCHEMA = 1
MAX_BYTES = 8000
_MAX_TEXT_BYTES = 700  # of one text, so that no long name crowds out the rest
_MAX_WARNINGS = 5
_MAX_COMMANDS = 3
_DIGITS = 6  # significant ones


class Summary(NamedTuple):
    verdict: str
    headline: str
    items: Sequence[Mapping[str, Any]] = ()  # the most important first, failures included
    warnings: Sequence[str] = ()
    next: Sequence[str] = ()  # the commands worth running next


def of_error(message: str) -> Summary:
    headline, *details = message.strip().split("\n")
    return Summary("error", headline, warnings=details[-_MAX_WARNINGS:])


def as_json(command: str, summary: Summary) -> str:
    """Returns at most MAX_BYTES. Items that do not fit are counted in `omitted`."""
    warnings = list(dict.fromkeys(summary.warnings))
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS - 1 :] = [f"… and {len(warnings) - _MAX_WARNINGS + 1:,} more warnings."]
    items: list[Any] = []
    document = {
        "schema": SCHEMA,
        "command": command,
        "verdict": summary.verdict,
        "headline": _compact(summary.headline),
        "items": items,
        "omitted": len(summary.items),
        "warnings": [_compact(warning) for warning in warnings],
        "next": [redact(line) for line in summary.next[:_MAX_COMMANDS] if _size(line) <= _MAX_TEXT_BYTES],
    }
    for item in summary.items:
        items.append({key: value for key, given in item.items() if (value := _compact(given)) not in (None, "")})
        if _size(document) >= MAX_BYTES:
            items.pop()
            break
    return _dumps(document | {"omitted": len(summary.items) - len(items)}) + "\n"


def _compact(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}")
    if not isinstance(value, str):
        return value
    text = redact(value)
    if _size(text) <= _MAX_TEXT_BYTES:
        return text
    text = text[:_MAX_TEXT_BYTES]
    while _size(f"{text}…") > _MAX_TEXT_BYTES:
        text = text[:-10]
    return f"{text}…"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _size(value: Any) -> int:
    return len(_dumps(value).encode(errors="replace"))
