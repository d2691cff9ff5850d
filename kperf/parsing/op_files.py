"""The schema of a file of ops: formulas under [op.NAME], and the signatures of PyTorch's ops under [[aten]]."""

from typing import Annotated

from kperf.parsing.toml_schema import Schema, Text, described

Formula = Annotated[str | int | float | bool, described("a formula in quotes, or a number")]


class OpEntry(Schema):
    like: Text | None = None
    aliases: list[Text] | None = None
    keys: list[Text] | None = None
    optional: dict[str, Formula] | None = None
    let: dict[str, Formula] | None = None
    bytes: Formula | None = None
    shared_bytes: Formula | None = None
    expected: dict[str, Formula] | None = None
    expected_if: Text | None = None
    flops: Formula | None = None
    matrix: Annotated[bool, described("true or false")] | None = None
    no_floor: Text | None = None


class AtenEntry(Schema):
    names: Text
    like: Text | None = None
    op: Text | None = None
    when: Formula | None = None
    let: dict[str, Formula] | None = None
    keys: dict[str, Formula] | None = None
    assumes: Text | None = None
    assumes_if: Formula | None = None


class OpFile(Schema):
    op: dict[str, OpEntry] = {}
    aten: list[AtenEntry] = []
