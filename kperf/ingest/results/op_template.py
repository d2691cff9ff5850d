"""Parses the value of --op: an op and its keys, where `{N}` or `{B * T}` is filled in from each row."""

import re
from collections.abc import Callable

from kperf.errors import KperfError
from kperf.parsing.expr import ARITHMETIC, Expression
from kperf.records import dtypes, shapes

_FIELD = re.compile(r"\{([^{}]*)\}")
_WORD = re.compile(r"(?:\{[^{}]*\}|\[[^\[\]]*\]|[^\s{}])+")
_EXAMPLE = "write it as 'rms_norm rows=2048 N={N} dtype=bf16'"


class OpTemplate:
    def __init__(self, text: str) -> None:
        text = re.sub(r"\{(\d+)\}", r"{arg\1}", re.sub(r"\s*=\s*", "=", text))
        if re.search("[{}]", _FIELD.sub("", text)):
            raise KperfError(f"--op has an unmatched brace; {_EXAMPLE}")
        name, *words = [word.rstrip(",;") for word in _WORD.findall(text)] or [""]
        self.keys = {"op": name.removeprefix("op=")}
        if not name or "=" in self.keys["op"]:
            raise KperfError(f"--op begins with the op's name; {_EXAMPLE}")
        for word in words:
            key, _, value = word.partition("=")
            if not (key.isidentifier() and value) or key in self.keys:
                raise KperfError(f"--op has {word!r}, which is not key=value or repeats a key; {_EXAMPLE}")
            self.keys[key] = value
        inside = _FIELD.findall(text)
        self._formulas = {
            placeholder: _formula(placeholder) for placeholder in inside if re.search(r"[-+*/%(]", placeholder)
        }
        self.copied = [placeholder.strip() for placeholder in inside if placeholder not in self._formulas]
        self.fields = [*self.copied, *(name for formula in self._formulas.values() for name in sorted(formula.names))]

    def is_fixed(self, key: str) -> bool:
        return "{" not in self.keys[key]

    def filled(self, field: Callable[[str], str]) -> dict[str, str]:
        def figure(name: str) -> float:
            try:
                return float(field(name))
            except ValueError:
                raise KperfError(f"--op computes with {name}, which is {field(name)!r:.40} and not a number") from None

        def value(match: re.Match[str]) -> str:
            if formula := self._formulas.get(match[1]):
                return shapes.spell(formula.evaluate(figure, ARITHMETIC))
            return "".join(field(match[1].strip()).split())

        keys = {key: _FIELD.sub(value, text) for key, text in self.keys.items()}
        return {key: (key.endswith("dtype") and dtypes.find(text)) or text for key, text in keys.items()}


def _formula(text: str) -> Expression:
    try:
        formula = Expression(text, ARITHMETIC)
    except KperfError as error:
        raise KperfError(f"--op: {error}") from error
    if not formula.names:
        raise KperfError(f"--op has {{{text}}}, which names no field; arguments by position are arg0, arg1 and so on")
    return formula
