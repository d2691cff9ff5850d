"""The catalog of remedies, which data/remedies.toml defines, and the text of a finding."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import jinja2
import msgspec

from kperf import wording
from kperf.advice import backends
from kperf.parsing import files
from kperf.records import names
from kperf.records.runs import Row
from kperf.records.steps import ENGINES, LLAMA_CPP, PYTORCH_STACKS

_EVERY_STEP = 0.9  # a finding in a smaller share of the steps says so
_BUILT_ON = dict.fromkeys(PYTORCH_STACKS, "pytorch")  # whose remedies a stack inherits


class Trial(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How `kperf try` applies a remedy. kperf/gpu/inside/remedies.py has the patch, under the same id."""

    order: int  # among the remedies, where there is no trace to rank them
    on_cpu: bool = False  # it is worth a try on a program without a GPU
    is_slow: bool = False  # its first trial compiles for a long time
    without_finding: bool = False  # it is tried wherever it would change something, since no trace shows its gain
    is_partial: bool = False  # the user can apply it to more of the step, so no trial settles its finding
    includes: tuple[str, ...] = ()  # the remedies that need no trial once it is kept
    flags: str = ""  # a pattern for the names of a program's own options that apply it
    flag_values: tuple[str, ...] = ()  # the values that apply it, if such an option has choices


class Remedy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of change. The texts are Jinja templates over a finding's figures."""

    id: str
    kind: str
    summary: tuple[str, str]  # what the trace shows, and the fix, for the manual
    title: str  # names the problem
    action: str  # names the change, in a few words
    evidence: str
    caveat: str
    change: dict[str, str]  # the instructions, by the stacks that can follow them
    edit: dict[str, tuple[str, str]] = msgspec.field(default_factory=dict)  # by stack: which line, and what to write
    trial: Trial | None = None
    replaces: tuple[str, ...] = ()  # milder remedies, which are listed as its alternatives
    changes_numerics: bool = False
    is_general: bool = False  # it helps whatever the cause is, so a specific fix for the same time comes first
    removes_work: bool = False  # which was seen to speed up the rest of the step too


class Text(NamedTuple):
    kind: str
    title: str
    action: str
    change: str
    evidence: str
    caveat: str


@cache
def _document() -> dict[str, Any]:
    return files.read_toml(files.DATA / "remedies.toml")


@cache
def catalog() -> dict[str, Remedy]:
    """Returns every remedy by its id."""
    entries = ({"id": name, **entry} for name, entry in _document().items() if name != "macros")
    return {entry["id"]: msgspec.convert(entry, Remedy) for entry in entries}


def for_trials() -> dict[str, Trial]:
    """Returns the remedies that `kperf try` can apply, in their order."""
    trials = {remedy.id: remedy.trial for remedy in catalog().values() if remedy.trial}
    return dict(sorted(trials.items(), key=lambda item: item[1].order))


@cache
def offered(stack: str) -> dict[str, str]:
    """Returns the remedies that a stack's user can follow, each with the template of its instructions."""
    general_then_specific = (_BUILT_ON.get(stack, stack), stack)
    return {
        remedy.id: template
        for name in general_then_specific
        for remedy in catalog().values()
        for stacks, template in remedy.change.items()
        if name in stacks.split()
    }


def definition(remedy_id: str, figures: Mapping[str, Any]) -> Remedy:
    """One id may answer two kinds of cause. The detector then names the other entry in the figure `wording`."""
    return catalog()[figures.get("wording", remedy_id)]


def text(remedy_id: str, figures: Mapping[str, Any]) -> Text:
    """The figure `companion` holds the id and the figures of a second cause that the same rewrite fixes."""
    result = _text(remedy_id, figures)
    if "companion" in figures:
        result = _with_companion(result, figures)
    if result.kind == "kernel":
        result = _in_an_engine(result, figures)
    if "line" in figures:
        result = result._replace(evidence=f"{result.evidence} {_rendered('{{ source_line() }}', figures)}".strip())
    return result


def _in_an_engine(cause: Text, figures: Mapping[str, Any]) -> Text:
    """Words the fix for a slow kernel's cause, whichever that is. A server's user replaces the kernel."""
    if figures["stack"] in ENGINES:
        action, caveat = (_rendered(f"{{{{ backend_{part}() }}}}", figures) for part in ("action", "caveat"))
        return cause._replace(action=action, caveat=caveat)
    if figures["stack"] == LLAMA_CPP and not figures["is_library_kernel"]:
        return cause._replace(change=f"{_rendered('{{ in_llama_cpp() }}', figures)} {cause.change}")
    return cause


def _rendered(template: str, figures: Mapping[str, Any]) -> str:
    return " ".join(_template(template).render(figures).split())


def _with_companion(main: Text, figures: Mapping[str, Any]) -> Text:
    companion_id, companion_figures = figures["companion"]
    companion = _text(companion_id, {**figures, **companion_figures, "is_companion": True, "share": 1.0})
    change = f"{main.change} In the same rewrite, {companion.change[0].lower()}{companion.change[1:]}"
    return main._replace(
        title=f"{main.title}, {companion.title}",
        change=main.change if figures["is_library_kernel"] else change,
        evidence=f"{main.evidence} {companion.evidence}",
        caveat=f"{main.caveat} {companion.caveat} The gain is that of both changes.",
    )


def _text(remedy_id: str, figures: Mapping[str, Any]) -> Text:
    remedy = definition(remedy_id, figures)

    def render(template: str) -> str:
        return _rendered(template, figures)

    evidence = render(remedy.evidence)
    if figures["share"] < _EVERY_STEP:
        share = wording.percent(100 * figures["share"])
        evidence += f" This happens in {share} of the steps, and the figures are means over all steps."
    return Text(
        kind=remedy.kind,
        title=render(remedy.title),
        action=render(remedy.action),
        change=render(offered(figures["stack"])[remedy.id]),
        evidence=evidence,
        caveat=render(remedy.caveat),
    )


def edit(remedy_id: str, stack: str, figures: Mapping[str, Any]) -> tuple[str, str]:
    """Returns which of the program's lines a change of `kperf try` concerns, and what to write there."""
    edits = catalog()[remedy_id].edit
    place, template = edits.get(stack, edits["pytorch"])
    return place, " ".join(_environment().from_string(template).render(figures).split())


def _times(number: float) -> str:
    if number < 0.75:
        return f"once in {1 / number:.2g} steps"
    return "once a step" if round(number) == 1 else f"{number:,.0f} times a step"


def _chain(labels: list[str]) -> str:
    """A bare kernel says what it does in the brackets of its label."""
    short = [label.removeprefix("aten::").rpartition("[")[2].removesuffix("]").split(" ")[0] for label in labels]
    return ", ".join(short[:8]) + (" and more" if len(short) > 8 else "")


def _named(row: Row) -> str:
    shape = wording.short_shape(row.shape)
    return f"{row.label} ({shape})" if shape else row.label


@cache
def _template(source: str) -> jinja2.Template:
    # A macro's own variables must not be imported, since they would hide the figures of the same names.
    outermost = re.sub(r"(?s)({% macro \w+).*?{% endmacro %}", r"\1 ", _document()["macros"])
    used = ", ".join(re.findall(r"{% (?:macro|set) (\w+)", outermost))
    return _environment().from_string(f'{{% from "macros" import {used} with context %}}{source}')


@cache
def _environment() -> jinja2.Environment:
    """Only kperf's own file holds templates. Names from a trace are values in them, and so stay text."""
    loader = jinja2.DictLoader({"macros": _document()["macros"]})
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, loader=loader)
    environment.filters |= {
        "duration": wording.duration,
        "size": wording.size,
        "listed_ranks": wording.listed_ranks,
        "count": lambda number, noun: wording.count(max(round(number), 1), noun),
        "whole": "{:,.0f}".format,
        "figure": "{:g}".format,
        "at_speed": lambda pct: f", at {pct:.0f} % of its speed of light" if (pct or 0) >= 0.5 else "",
        "times": _times,
        "chain": _chain,
        "named": _named,
        "short_name": lambda kernel: names.short_name(kernel or ""),
    }
    environment.globals["backend_instructions"] = backends.instructions
    return environment
