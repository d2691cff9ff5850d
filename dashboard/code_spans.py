"""Finds the code in kperf's sentences, for the dashboard and the published site."""

import re

_CODE_SPAN = re.compile(r"`([^`\n]+)`")


def split_code(text: str) -> list[tuple[str, bool]]:
    """Returns the parts of the text, each with whether it is code. A backtick without a partner stays in the text."""
    return [(part, index % 2 == 1) for index, part in enumerate(_CODE_SPAN.split(text)) if part]
