"""Keeps local paths, host names and command lines out of the pages.

Fields that exist to hold those, such as a patch, are never put on a page. This is the net under all other text.
"""

import re
from collections.abc import Iterable
from typing import Any

from kperf.present.document import Table
from kperf.redaction import redact
from kperf.site.pages import Link, Page, Plot

COMMAND = "[command]"
_HOST = "[host]"
_MIN_HOST_CHARS = 3  # a shorter name would match ordinary words
_FIGURE_TEXTS = ("text", "hovertext", "ticktext", "name")

_CODE = re.compile(r"```.*?(?:```|\Z)|^(?:diff --git |--- a/|@@ -\d|#include ?[<\"]|Traceback \(most).*", re.S | re.M)
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,15}://[^\s<>`\"')]+")
_PUBLIC_URL = re.compile(r"https://(?:github\.com|gitlab\.com|arxiv\.org|huggingface\.co|docs\.nvidia\.com)/")
_LAUNCHER = r"(?:python[\d.]*|torchrun|deepspeed|srun|sbatch|mpirun|mpiexec|pytest|bash|sh|nvcc|cmake|make|ssh)"
_SUBCOMMAND = r"(?:docker (?:run|exec)|kubectl \w+|accelerate launch|uv run|cargo (?:run|bench)|vllm (?:serve|bench))"
_SCRIPT = r"[\w./~-]{1,200}\.(?:py|sh|cu)\b"
_COMMAND = re.compile(
    r"(?<![\w./~-])(?:[A-Z_][A-Z0-9_]*+=\S{0,300}+ +){0,20}"
    rf"(?:(?:[\w./~-]{{0,200}}/)?{_LAUNCHER} +(?:--?\w|{_SCRIPT})|{_SUBCOMMAND} "
    rf"|(?:\.{{0,2}}/[\w./-]+|{_SCRIPT}) +--?[a-z])"
    r"(?:(?!\. |\.$|; )[^`<\n])*"
)
_SEGMENT = r"[^\s/\\<>`\"'(),;:=|]+"
_FILE_TYPES = (
    "py|pyx|sh|cu|cuh|c|cc|cpp|h|hpp|rs|so|json|toml|ya?ml|xml|csv|txt|log|gz|sqlite|db|gguf|pt|bin|[a-z]+-rep"
)
_PATH = re.compile(
    rf"(?<![\w.%)\]…*/-])(?:~\w*|\.\.?|\$\w+|/+{_SEGMENT})(?:/+{_SEGMENT})+/?"
    rf"|(?<!\w)(?:[A-Za-z]:[\\/]|\\\\){_SEGMENT}(?:[\\/]+{_SEGMENT})*"
    rf"|(?<![\w./…-])(?:[\w.-]{{1,100}}/){{1,30}}[\w.-]{{1,200}}\.(?:{_FILE_TYPES})\b"
)
_HOST_SHAPES = (
    r"[\w.-]{1,100}_\d+(?=\.\d+\.pt\.trace)",  # how PyTorch's trace handler names its files
    r"(?:[\w.-]{1,64}@)?(?:[a-z0-9-]{1,63}\.){1,8}(?:internal|lan|corp|intranet|localdomain|com|edu|org|gov)(?![\w(])",
    r"(?:[a-z0-9-]{1,63}\.){1,8}local(?![\w.(])",
    r"[a-z_][\w.-]{0,63}@[a-z][\w.-]{0,100}(?:(?=:[/~… ])|(?<=\d)(?!\w))",  # as in a prompt, or for ssh
    r"(?:10\.\d{1,3}|192\.168|172\.(?:1[6-9]|2\d|3[01]))\.\d{1,3}\.\d{1,3}(?![\w.]\w)",
    r"ip(?:-\d{1,3}){4}",
    r"(?:[a-z0-9]{1,30}-){0,5}(?:node|host|dgx|pod)-?\d+(?!\w)",
)


def has_command(text: str) -> bool:
    """Returns whether a short description, such as an arm's, is or holds a command line."""
    looks_like_shell = rf"(?:^|\s)--?[a-z]|[|&$<>]|\./|{_SCRIPT}|^(?:\w+=\S* +)*(?:{_LAUNCHER}|{_SUBCOMMAND})\b"
    return re.search(looks_like_shell, text) is not None


def _last_part(match: re.Match[str]) -> str:
    """Returns a path's last part, which says what the file is and not where, unless it names a user."""
    *folders, last = re.split(r"[\\/]+", match[0].rstrip("/"))
    return "[path]" if folders[-1:] in (["home"], ["Users"], ["users"]) else f"…/{last}"


class Scrubber:
    """Masks what is private in text, and remembers which texts it changed."""

    def __init__(self, hosts: Iterable[str], public_texts: Iterable[str] = ()) -> None:
        names = {name for host in hosts for name in (host, host.partition(".")[0]) if len(name) >= _MIN_HOST_CHARS}
        known = [rf"{re.escape(name)}(?![^\W_])" for name in sorted(names, key=len, reverse=True) if not name.isdigit()]
        self._hosts = re.compile(rf"(?<![^\W_])(?:{'|'.join([*_HOST_SHAPES, *known])})", re.I)
        self._scrubbed = {text: text for text in public_texts}

    @property
    def masked_texts(self) -> int:
        return sum(text != scrubbed for text, scrubbed in self._scrubbed.items())

    def text(self, text: str) -> str:
        if text not in self._scrubbed:
            self._scrubbed[text] = self._scrub(text)
        return type(text)(self._scrubbed[text])  # a subclass says how to render it

    def _scrub(self, text: str) -> str:
        text = _COMMAND.sub(COMMAND, _CODE.sub("[code]", redact(text)))
        parts = []
        position = 0
        for url in _URL.finditer(text):
            parts += [self._places(text[position : url.start()]), url[0] if _PUBLIC_URL.match(url[0]) else "[link]"]
            position = url.end()
        return "".join([*parts, self._places(text[position:])])

    def _places(self, text: str) -> str:
        return self._hosts.sub(_HOST, _PATH.sub(_last_part, text))

    def page(self, page: Page) -> Page:
        # A version such as 10.3.0.26 would pass for an address, and the query lets only version numbers through.
        stamp = self._all(page.stamp)._replace(versions=page.stamp.versions)
        blocks = [self._all(block) for block in page.blocks]
        return page._replace(title=self.text(page.title), summary=self.text(page.summary), stamp=stamp, blocks=blocks)

    def _all(self, value: Any) -> Any:
        """Scrubs every text in a block, so that a new kind of block is covered without a word here."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Table):
            cells = [
                [cell if is_number else self.text(cell) for cell, is_number in zip(row, value.numeric, strict=True)]
                for row in value.cells
            ]
            return value._replace(titles=self._all(value.titles), cells=cells)
        if isinstance(value, Plot):
            return Plot(self.text(value.title), self._figure(value.figure), self.text(value.caption))
        if isinstance(value, Link):
            return value._replace(text=self.text(value.text))
        if isinstance(value, list | tuple):
            parts = [self._all(part) for part in value]
            return value._make(parts) if hasattr(value, "_make") else parts
        return value

    def _figure(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._all(part) if key in _FIGURE_TEXTS else self._figure(part) for key, part in value.items()}
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [self._figure(part) for part in value]
        return value
