"""Turns PyTorch's recorded ops into declarations for the op library, using the tables in data/aten*.toml."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from kperf.errors import suggest
from kperf.parsing import files, toml_schema
from kperf.parsing.expr import Expression, ExpressionError
from kperf.parsing.op_files import OpFile
from kperf.records import shapes
from kperf.trace.ops.arguments import NO_TYPES, Unknown
from kperf.trace.ops.calls import Site
from kperf.trace.ops.context import Context, OpCall
from kperf.trace.tables import FrameworkOp

__all__ = ["NO_FORMULA", "NO_SHAPES", "NO_TYPES", "AtenTable", "is_op"]

NO_SHAPES = "no shapes were recorded; profile with record_shapes=True"
NO_FORMULA = "no formula is known for this op; add one with --ops, or declare its work"
MISFIT = "its recorded arguments do not fit any known signature of the op"
_NO_CONTEXT = Context()


def is_op(name: str) -> bool:
    """Returns whether the name is a dispatcher op.

    Those have a namespace; autograd nodes and compiled regions don't.
    """
    return "::" in name and " " not in name and "autograd::" not in name and not name.startswith("FSDP::")


_formula = cache(Expression)  # each trace gets a table of its own, and parsing the formulas is most of that


@dataclass(frozen=True)
class _Form:
    """One signature of an op, and the declaration that it gives."""

    op: str
    keys: dict[str, Expression] = field(default_factory=dict)
    let: dict[str, Expression] = field(default_factory=dict)
    when: Expression | None = None
    assumes: str | None = None
    assumes_if: Expression | None = None

    def updated(self, entry: dict[str, Any], functions: frozenset[str]) -> "_Form":
        changes: dict[str, Any] = {name: str(entry[name]) for name in ("op", "assumes") if name in entry}
        changes |= {name: _formula(str(entry[name]), functions) for name in ("when", "assumes_if") if name in entry}
        for name, known in (("keys", self.keys), ("let", self.let)):
            changes[name] = known | {key: _formula(str(text), functions) for key, text in entry.get(name, {}).items()}
        return replace(self, **changes)

    @property
    def needs_context(self) -> bool:
        formulas = filter(None, (*self.keys.values(), *self.let.values(), self.when, self.assumes_if))
        return any(formula.calls.intersection(OpCall.CONTEXTUAL) for formula in formulas)

    def site(self, call: OpCall) -> Site | None:
        """Returns the call's site, or None if the call has another signature."""
        functions = call.functions()

        def lookup(name: str) -> Any:
            if name not in self.let:
                raise ExpressionError(f"unknown name {name!r}")
            return self.let[name].evaluate(lookup, functions)

        if self.when and not self.when.evaluate(lookup, functions):
            return None
        keys = {key: formula.evaluate(lookup, functions) for key, formula in self.keys.items()}
        shape = shapes.render({"op": self.op} | {key: value for key, value in keys.items() if value is not None})
        assumes = self.assumes if not self.assumes_if or self.assumes_if.evaluate(lookup, functions) else None
        assumption = ", and ".join(filter(None, (call.assumption, assumes)))
        return replace(Site.declared(call.name, shape), assumption=assumption or None)


def _qualified(name: str) -> str:
    """Returns the name with its namespace. An autograd function has none, and is listed as `::MyFunction`."""
    return name.removeprefix("::") if "::" in name else f"aten::{name}"


def _is_aten(name: str) -> bool:
    return name.startswith("aten::")


class AtenTable:
    def __init__(self, extension: Path | None = None) -> None:
        self.forms: dict[str, list[_Form]] = {}  # by op name; the entry defined last comes first
        self._declared: dict[FrameworkOp, Mapping[str, str]] = {}
        functions = frozenset(OpCall(FrameworkOp(""), None, _NO_CONTEXT, self._declaration).functions())
        for path in filter(None, (*sorted(files.DATA.glob("aten*.toml")), files.DATA / "libraries.toml", extension)):
            document = toml_schema.load(path, OpFile)
            for index, entry in enumerate(document.content.aten):
                try:
                    self._add(msgspec.to_builtins(entry), functions)
                except ExpressionError as error:
                    raise document.faults([(("aten", index), f"[[aten]]: {error}")]) from error
        self._contextual = {name for name, forms in self.forms.items() if any(form.needs_context for form in forms)}

    def _add(self, entry: dict[str, Any], functions: frozenset[str]) -> None:
        if "like" in entry and _qualified(entry["like"]) not in self.forms:
            raise ExpressionError(f"like names no earlier op: {entry['like']!r}{suggest(entry['like'], self.forms)}")
        if not entry.keys() & {"like", "op"}:
            raise ExpressionError("it needs an op, or like")
        base = self.forms[_qualified(entry["like"])][0] if "like" in entry else _Form(entry["op"])
        names = [_qualified(name) for name in entry["names"].split()]
        if _is_aten(_qualified(entry.get("like", "::"))) and not all(map(_is_aten, names)):
            base = replace(base, when=None)  # the condition tests for ATen's signature, which other ops lack
        form = base.updated(entry, functions)
        for name in names:
            self.forms[name] = [form, *self.forms.get(name, [])] if form.when else [form]

    def _listed_as(self, name: str) -> str:
        return name if name in self.forms else name.removesuffix("_")

    def knows(self, name: str) -> bool:
        return self._listed_as(name) in self.forms

    def needs_context(self, name: str) -> bool:
        return self._listed_as(name) in self._contextual

    def _declaration(self, op: FrameworkOp) -> Mapping[str, str]:
        """Returns the declaration of a nested op, as far as its arguments alone determine it."""
        if not self.knows(op.name) or self.needs_context(op.name):
            return {}
        if op not in self._declared:
            self._declared[op] = self.site(op, None).work or {"op": self.forms[self._listed_as(op.name)][0].op}
        return self._declared[op]

    def site(self, op: FrameworkOp, assumed_dtype: str | None, context: Context = _NO_CONTEXT) -> Site:
        if not op.dims:
            return Site(op.name, "", no_floor=NO_SHAPES)
        recorded = "inputs=" + "".join(op.dims.decode(errors="replace").split())
        if not self.knows(op.name):
            return Site(op.name, recorded, no_floor=NO_FORMULA)
        for form in self.forms[self._listed_as(op.name)]:
            try:
                if site := form.site(OpCall(op, assumed_dtype, context, self._declaration)):
                    return site
            except Unknown as error:
                return Site(op.name, recorded, no_floor=str(error))
            except (ExpressionError, ValueError, TypeError, RecursionError):
                continue
        return Site(op.name, recorded, no_floor=MISFIT)
