"""Reads a file of site rules."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from kperf.errors import InputError, KperfError
from kperf.parsing import toml_schema
from kperf.parsing.toml_layout import Place
from kperf.parsing.toml_schema import Schema, Text, described
from kperf.records import shapes


class Pattern(NamedTuple):
    kernel: str
    grid: str | None = None
    bytes: int | None = None


@dataclass(frozen=True)
class Rule:
    label: str
    shape: str
    launches: tuple[Pattern, ...]
    preceded_by: tuple[Pattern, ...] = ()
    followed_by: tuple[Pattern, ...] = ()
    regime: str | None = None

    @property
    def priority(self) -> tuple[int, bool]:
        """Returns the rule's sort key: a longer sequence wins, and then a rule with a condition beats one without."""
        return len(self.launches), bool(self.preceded_by or self.followed_by or self.regime is not None)


class _Launch(Schema):
    kernel: Text
    grid: Any = None
    bytes: Annotated[int, described("a whole number, without quotes")] | None = None


_Launches = list[Text | _Launch] | Text | _Launch


class _Site(Schema):
    label: Text = ""
    launches: _Launches = []
    preceded_by: _Launches = []
    followed_by: _Launches = []
    regime: Annotated[str | int, described("text in quotes")] | None = None
    shape: Text = ""
    rest: dict[str, Any] = {}  # the op and its keys


class _File(Schema):
    site: list[_Site] | None = None


def read_rules(path: Path) -> list[Rule]:
    document = toml_schema.load(path, _File)
    if document.content.site is None:
        raise InputError.at(path, None, "holds no site rules; each starts with [[site]], and `kperf sites` prints some")
    rules = []
    faults: list[tuple[Place, str]] = []
    for index, site in enumerate(document.content.site):
        try:
            if not any(key.lower() == "op" and value == "" for key, value in site.rest.items()):  # skip a blank entry
                rules.append(_rule(site))
        except KperfError as error:
            faults.append((("site", index), f"site {index + 1}: {error}"))
    if faults:
        raise document.faults(faults)
    return rules


def _rule(site: _Site) -> Rule:
    if not site.label.strip() or not site.launches:
        raise KperfError('needs a label and launches, such as launches = [{ kernel = "gemm*", grid = "2x64x1" }]')
    shape = f"{site.shape} {shapes.render(site.rest)}".strip()
    regime = None if site.regime is None else str(site.regime)
    return Rule(
        label=site.label,
        shape=shape,
        launches=_patterns(site.launches),
        preceded_by=_patterns(site.preceded_by),
        followed_by=_patterns(site.followed_by),
        regime=regime,
    )


def _patterns(items: _Launches) -> tuple[Pattern, ...]:
    listed = items if isinstance(items, list) else [items]
    return tuple(
        Pattern(item) if isinstance(item, str) else Pattern(item.kernel, _grid(item.grid), item.bytes)
        for item in listed
    )


def _grid(written: Any) -> str | None:
    if written is None:
        return None
    axes = re.findall(r"[\d*?]+", str(written))
    if not 1 <= len(axes) <= 3:
        raise KperfError(f'a grid is written "2x64x1", not {written!r}')
    return "x".join(axes + ["*" if axes[-1] == "*" else "1"] * (3 - len(axes)))
