"""Input past a limit is refused by a process that has little memory and little processor time."""

import gzip
import os
import resource
import sqlite3

import pytest

from kperf import limits
from tests.support import Export, record, write


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def too_large(path):
    with write(path, record() + "# padding\n" * 200_000).open("ab") as file:
        file.truncate(limits.DOCUMENT_BYTES + 1)


def bomb(start):
    return lambda path: write(path, gzip.compress(start) + gzip.compress(b" " * (1 << 24)) * 600)


def deep_ranges(path):
    export = Export().range("outer bytes=1", 0, 10**6).kernel("k", 10**5, 10**5 + 1, 10**5)
    for depth in range(1, 2 * limits.RANGE_DEPTH):
        export.range("inner bytes=2", depth, 10**4 - depth)
    export.save(path)


def too_many_launches(path):
    with sqlite3.connect(Export().sequence("k").save(path)) as db:
        db.execute(f"update CUPTI_ACTIVITY_KIND_KERNEL set rowid = {limits.LAUNCHES + 1}")


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
CASES = {
    "size": (too_large, "larger than the limit of 256 MiB"),
    "compressed trace": (bomb(b'{"traceEvents": ['), "expands more than the limit"),
    "compressed text": (bomb(b"[[m]]\n"), "expands more than the limit"),
    "nested JSON": (lambda path: write(path, '{"change": ' + "[" * 100_000 + "]" * 100_000 + "}"), "nests deeper"),
    "nested event": (
        lambda path: write(path, '{"traceEvents": [{"a": ' + "[" * 100_000 + "]" * 100_000 + "}]}"),
        "recursion",
    ),
    "nested TOML": (lambda path: write(path, record() + "x = " + "[" * 100_000 + "]" * 100_000), "nests deeper"),
    "nested XML": (lambda path: write(path, "<a>" * 100_000), "nests deeper"),
    "XML entities": (
        lambda path: write(path, f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><a>&e9;</a>'),
        "declares XML entities",
    ),
    "nested ranges": (deep_ranges, "nest deeper than the limit"),
    "launches": (too_many_launches, "past the limit of 50,000,000"),
}


@pytest.mark.parametrize("name", CASES)
def test_refusals_need_little_memory_or_time(cli, tmp_path, name):
    make, message = CASES[name]
    make(tmp_path / "input")
    process = cli.process("ingest", "input", preexec_fn=cap, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    errors = process.communicate()[1]
    assert (process.returncode, message in errors, "Traceback" in errors) == (2, True, False), errors
