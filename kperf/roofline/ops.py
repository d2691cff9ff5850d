"""The op library, which turns a declaration such as `op=gemm M=2 …` into the op's minimum bytes and FLOPs."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from kperf import limits
from kperf.errors import InputError, KperfError, closest_match, suggest
from kperf.parsing import files, toml_schema
from kperf.parsing.expr import Expression, number
from kperf.parsing.op_files import OpFile
from kperf.records import Work, dtypes, shapes
from kperf.roofline import values

_NAME = re.compile(r"(?<!')\b[A-Za-z_]\w*\b(?![('])")
_OVERRIDES = ("bytes", "flops", "peak_class")  # any declaration may state these
_RESULTS = ("bytes", "shared_bytes", "flops")
_ROUNDING = 1  # by which two formulas for the same count may differ
_EXPANDED = "expanded_bytes"  # bytes that a formula counts, but that an input with stride 0 does not hold


@dataclass(frozen=True)
class Op:
    name: str
    keys: tuple[str, ...]  # every key that a declaration may give
    formulas: dict[str, Expression]  # defaults, intermediate values, bytes and flops
    steps: tuple[str, ...]  # the intermediate values, which an explanation shows
    matrix: bool
    no_floor: str | None
    expected: dict[str, Expression]  # the intermediate values that differ between the least and the expected work
    expected_if: str | None


class _Scope(dict[str, Any]):
    """Resolves names on demand, so that a key is required only where the formula reaches it."""

    def __init__(self, op: Op, given: dict[str, Any]) -> None:
        super().__init__(given)
        self.op = op
        self._open: set[str] = set()

    def __missing__(self, name: str) -> Any:
        # Keys may default to each other, as `rows` and `shape` do. If neither is given, the lookup is circular.
        if name not in self.op.formulas or (name in self._open and name in self.op.keys):
            raise KperfError(f"op {self.op.name} needs the key {name!r}")
        if name in self._open:
            raise KperfError(f"in op {self.op.name}, {name!r} is defined by itself")
        self._open.add(name)
        value = self[name] = self.op.formulas[name].evaluate(self.__getitem__, values.FUNCTIONS)
        return value

    def explain(self, names: list[str]) -> str:
        shown = {name: str(value) if type(value) in (int, str) else _shown(name, value) for name, value in self.items()}
        lines = []
        for name in (*self.op.steps, *names):
            if name in shown:
                text = self.op.formulas[name].text
                template, words = _template(text)
                filled = template.format(*map(shown.get, words, words))
                lines.append(" = ".join(dict.fromkeys((name, text, filled, shown[name]))))
        return "\n".join(lines)


def _shown(name: str, value: Any) -> str:
    has_tensors = type(value) is list and any(isinstance(item, values.Tensor) for item in value)
    return name if has_tensors else shapes.spell(value)


@cache
def _template(formula: str) -> tuple[str, list[str]]:
    """Returns the formula with `{}` for each name, and those names. A conditional is shown unchanged."""
    escaped = formula.replace("{", "{{").replace("}", "}}")
    return (escaped, []) if " if " in formula else (_NAME.sub("{}", escaped), _NAME.findall(escaped))


class OpLibrary:
    def __init__(self, *extensions: Path) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self.ops: dict[str, Op] = {}
        self._by_spelling: dict[str, str] = {}
        for path in (files.DATA / "ops.toml", files.DATA / "libraries.toml", *extensions):
            self._load(path)

    def _load(self, path: Path) -> None:
        document = toml_schema.load(path, OpFile)
        if not document.content.op and not document.content.aten:
            raise InputError.at(path, None, "holds no ops; start each with a line such as [op.my_op]")
        for name, entry in document.content.op.items():
            try:
                self._add(name, msgspec.to_builtins(entry))
            except KperfError as error:
                raise document.faults([(("op", name), f"[op.{name}]: {error}")]) from error

    def _add(self, name: str, entry: dict[str, Any]) -> None:
        like = entry.get("like")
        if like is not None and like not in self._entries:
            raise KperfError(f"like names no earlier op: {like!r}{suggest(like, self._entries)}")
        base = self._entries.get(like or "", {})
        if "bytes" in entry:  # the other formula for bytes would no longer agree with it
            base = {field: value for field, value in base.items() if field != "shared_bytes"}
        tables = {part: base.get(part, {}) | entry.get(part, {}) for part in ("optional", "let", "expected")}
        merged = base | entry | tables
        texts = merged["optional"] | merged["let"] | {key: merged[key] for key in _RESULTS if key in merged}
        formulas = {key: Expression(str(text), values.FUNCTIONS) for key, text in ({"flops": 0} | texts).items()}
        keys = tuple(key.strip() for key in merged.get("keys", []) + list(merged["optional"]))
        if "bytes" not in formulas and "no_floor" not in merged:
            raise KperfError("give a formula for bytes")
        expected = {key: Expression(str(text), values.FUNCTIONS) for key, text in merged["expected"].items()}
        for unknown in expected.keys() - merged["let"].keys():
            raise KperfError(f"expected replaces values of let, which has no {unknown!r}")
        if expected and "expected_if" not in merged:
            raise KperfError("say in expected_if what the expected values assume")
        used = {name for formula in (*formulas.values(), *expected.values()) for name in formula.names}
        for unknown in used - {*keys, *formulas}:
            raise KperfError(f"a formula uses {unknown!r}, which is not a key{suggest(unknown, keys)}")
        self._entries[name] = merged
        self.ops[name] = Op(
            name=name,
            keys=keys,
            formulas=formulas,
            steps=tuple(merged["let"]),
            matrix=bool(merged.get("matrix")),
            no_floor=merged.get("no_floor"),
            expected=expected,
            expected_if=merged.get("expected_if"),
        )
        self._by_spelling |= {_spelling(word): name for word in [name] + entry.get("aliases", [])}  # noqa: RUF005

    def find(self, name: str) -> Op:
        if canonical := self._by_spelling.get(_spelling(name)):
            return self.ops[canonical]
        raise KperfError(f"unknown op {name!r}{suggest(name, self.ops)}; define it in a file for --ops")

    def work(self, keys: Mapping[str, str]) -> Work:
        """Returns the work of a declaration. If the declaration is faulty, raises a `KperfError` that names the key."""
        rest = dict(keys)
        stated = {key.lower(): rest.pop(key) for key in keys if key.lower() in ("op", *_OVERRIDES)}
        counts: dict[str, int] = {
            key: _count(key, values.parse(key, stated[key])) for key in ("bytes", "flops") if key in stated
        }
        peak_class = peak_class_named(stated["peak_class"]) if "peak_class" in stated else None
        if "op" not in stated or ("bytes" in counts and _spelling(stated["op"]) not in self._by_spelling):
            _unused_keys(rest, _OVERRIDES, "a declaration")
            return Work(stated.get("op"), counts.get("bytes"), counts.get("flops", 0), peak_class)
        op = self.find(stated["op"])
        if op.no_floor:
            return Work(op.name, counts.get("bytes"), no_floor=op.no_floor)
        expanded = _count(_EXPANDED, values.parse(_EXPANDED, rest.pop(_EXPANDED))) if _EXPANDED in rest else 0
        names, unused = _matched_keys(tuple(rest), op.name, op.keys)
        given = {name: values.parse(name, rest[key]) for key, name in names.items()}
        try:
            least = _solve(op, given, counts, peak_class, expanded)._replace(unused=unused)
            if not op.expected:
                return least
            expected = _solve(replace(op, formulas=op.formulas | op.expected), given, counts, peak_class, expanded)
        except KperfError as error:
            raise KperfError(f"{error}; it has no key {unused[0]!r}" if unused else str(error)) from error
        return _with_expected(least, expected, op)


def _solve(op: Op, given: dict[str, Any], stated: dict[str, int], peak_class: str | None, expanded: int) -> Work:
    """Returns the op's work. The formulas give those of `bytes` and `flops` that are not `stated`."""
    scope = _Scope(op, given)
    computed: list[str] = [key for key in ("bytes", "flops") if key not in stated]
    counts = stated | {key: _count(key, scope[key]) for key in computed}
    peak_class = peak_class or (dtypes.DTYPES[scope["dtype"]].peak_class if op.matrix else "fp32")
    shared = scope["shared_bytes"] if "shared_bytes" in op.formulas and "bytes" in computed else None
    formula = scope.explain(computed)
    if expanded and "bytes" in computed:
        counts["bytes"] = _count("bytes", counts["bytes"] - expanded)
        formula += f"\nbytes = {counts['bytes']}, without the {expanded} that expanded inputs repeat"
    if op.matrix and "flops" in computed and given.get("dtype") in dtypes.COMPLEX:
        counts["flops"] = _count("flops", 4 * counts["flops"])
        formula += f"\nflops = {counts['flops']}, since a complex multiplication takes four real ones"
    work = Work(op.name, counts["bytes"], counts["flops"], peak_class, formula)
    if shared is not None and _count("shared_bytes", shared) < counts["bytes"]:
        return work._replace(shared_bytes=round(shared))
    return work


def _with_expected(least: Work, expected: Work, op: Op) -> Work:
    excesses = ((expected.bytes or 0) - (least.bytes or 0), (expected.flops or 0) - (least.flops or 0))
    if max(map(abs, excesses)) <= _ROUNDING:
        return least
    if min(excesses) < -_ROUNDING:
        raise KperfError(f"the expected work of op {op.name} is less than its least work; check its keys")
    lines = (least.formula or "").splitlines()
    changed = [line for line in (expected.formula or "").splitlines() if line not in lines]
    return least._replace(
        formula="\n".join([*lines, "", f"Expected, if {op.expected_if}:", *changed]),
        expected_bytes=expected.bytes,
        expected_flops=expected.flops,
        expected_if=op.expected_if,
    )


def peak_class_named(text: str) -> str:
    dtype = dtypes.find(text)
    return dtypes.DTYPES[dtype].peak_class if dtype else text.strip().lower()


@lru_cache(maxsize=1024)
def _spelling(name: str) -> str:
    """Returns a normalised op name, under which `VarMeanFwdOp` and `var_mean` are the same op."""
    return re.sub(r"(?<=.)fwd(op)?$", "", re.sub(r"[\s_-]", "", name.lower()))


@lru_cache(maxsize=1024)
def _matched_keys(keys: tuple[str, ...], op: str, known: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the op's own spelling of each given key that it has, and the given keys that it does not have."""
    by_lower_case = {key.lower(): key for key in known}
    names = {key: key if key in known else by_lower_case[key.lower()] for key in keys if key.lower() in by_lower_case}
    expected = (*(key for key in known if key not in names.values()), *_OVERRIDES)
    return names, _unused_keys([key for key in keys if key not in names], expected, f"op {op}")


def _unused_keys(keys: Collection[str], expected: tuple[str, ...], owner: str) -> tuple[str, ...]:
    """Returns the unused keys, but refuses a near miss: a typo in an optional key would silently change the floor."""
    for key in keys:
        if match := closest_match(key, expected, cutoff=0.66 if len(key) < 3 else 0.75):
            raise KperfError(f"{owner} has no key {key!r} (did you mean {match!r}?)")
    return tuple(keys)


def _count(name: str, value: float) -> int:
    if not 0 <= number(value) <= limits.COUNT:
        raise KperfError(f"{name} comes to {value:g}, outside 0 to 2^63")
    return round(value)


@cache
def bundled() -> OpLibrary:
    return OpLibrary()
