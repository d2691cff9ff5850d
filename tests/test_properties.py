"""Seeded property tests, and fuzzing of the readers and the expression evaluator."""

import gzip
import itertools
import json
import random
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kperf.errors import KperfError
from kperf.ingest.plans import read_plan
from kperf.parsing.expr import Expression
from kperf.records import ReadOptions
from kperf.roofline import ops, values
from kperf.trace import arrays
from kperf.workflows.reading import read
from tests import test_benchmark_formats as benchmarks
from tests import test_llama_bench as llama_bench
from tests import test_tool_tables as tool_tables
from tests.support import DEMO, H200, Cli, Export, record, write
from tests.test_implementations import TABLE
from tests.test_other_profilers import SUMMARY
from tests.test_plans import TEXT_PLAN

TEXTS = ["a", "b 1", "c bytes=8", "d bytes=16", "e=1"]
LAUNCHES = st.lists(
    st.tuples(
        st.sampled_from(["k", "j", "ncclKernel"]),
        st.integers(0, 60),
        st.integers(1, 20),
        st.integers(0, 40),
        st.integers(0, 1),
    ),
    min_size=1,
    max_size=20,
)
RANGES = st.lists(
    st.tuples(st.sampled_from(TEXTS), st.integers(0, 40), st.integers(1, 40)),
    max_size=8,
    unique_by=lambda item: item[1],
)
_numbers = itertools.count()


def export_of(tmp_path, launches, ranges):
    export = Export()
    for name, start, length, issued, device in launches:
        export.kernel(name, 100 + start, 100 + start + length, issued + 0.5, device=device)
    for text, start, length in ranges:
        export.range(text, start, start + length)
    return export.save(tmp_path / "t.sqlite")


def figures(reading):
    rows = [repr((row.subject, row.times)) for row in reading.measurements]
    return sorted(rows), sorted(repr(replace(line, samples=None)) for line in reading.timelines)


@given(launches=LAUNCHES, ranges=RANGES)
def test_own_times_add_up_to_the_busy_time_and_idle_is_never_negative(tmp_path, launches, ranges):
    reading = read(export_of(tmp_path, launches, ranges), ReadOptions())
    busy = {(device, tick) for _, start, length, _, device in launches for tick in range(start, start + length)}
    assert sum(row.times.total_own_us for row in reading.measurements) == len(busy)
    assert all(line.busy_us + line.other_us <= line.span_us for line in reading.timelines)


@given(launches=LAUNCHES, ranges=RANGES)
def test_each_launch_gets_the_op_that_a_plain_search_finds(tmp_path, launches, ranges):
    expected = {}
    for name, _, _, issued, _ in launches:
        around = [
            (start, text[0]) for text, start, length in ranges if "bytes" in text and start <= issued < start + length
        ]
        label = max(around)[1] if around else name
        expected[label] = expected.get(label, 0) + 1
    labels_by_launch = {}
    for row in read(export_of(tmp_path, launches, ranges), ReadOptions()).measurements:
        labels_by_launch[row.subject.label] = labels_by_launch.get(row.subject.label, 0) + row.times.launches
    assert labels_by_launch == expected


@given(launches=LAUNCHES, ranges=RANGES, shuffler=st.randoms())
def test_the_order_of_rows_does_not_matter(tmp_path, launches, ranges, shuffler):
    before = figures(read(export_of(tmp_path, launches, ranges), ReadOptions()))
    shuffler.shuffle(launches)
    shuffler.shuffle(ranges)
    assert figures(read(export_of(tmp_path, launches, ranges), ReadOptions())) == before


NAMES = st.text(st.characters(codec="utf-8", max_codepoint=0xFFFF), min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=15)
@given(
    keys=st.lists(
        st.fixed_dictionaries(
            {"label": NAMES, "regime": NAMES, "time_us": st.floats(1e-3, 1e9)},
            optional={
                "bytes": st.integers(0, 2**62),
                "flops": st.integers(0, 2**62),
                "own_us": st.floats(0, 1e9),
                "calls": st.integers(1, 10**9),
                "shape": NAMES,
                "extra": NAMES,
            },
        ),
        min_size=1,
        max_size=4,
    )
)
def test_export_then_ingest_changes_nothing(tmp_path, keys):
    cli = Cli(tmp_path / f"{next(_numbers)}.db")
    cli("ingest", write(tmp_path / "a.toml", "".join(record(**key) for key in keys)))
    cli("export", "a", "-o", "b.toml")
    rows = cli.load("b.toml")
    query = (
        "label",
        "regime",
        "shape",
        "time_us",
        "own_us",
        "calls",
        "bytes",
        "flops",
        "floor_us",
        "recoverable_us",
        "flags",
    )
    assert [[row[key] for key in query] for row in rows[len(keys) :]] == [
        [row[key] for key in query] for row in rows[: len(keys)]
    ]


ATOMS = st.sampled_from(["x", "0", "2", "1e308", "-1", "'fp8'", "[2, 3]", "None", "1j", "b'a'", "..."])
FORMS = [
    "({} + {})",
    "({} ** {})",
    "({} // {})",
    "({} * {})",
    "({} < {})",
    "({} if {} else 1)",
    "{}[{}]",
    "{}[{}:]",
    "kept({}, {})",
    "max({}, {})",
    "prod([{}, {}])",
    "width({}) or {}",
    "{}.real + {}",
]


@settings(max_examples=400)
@given(
    st.recursive(ATOMS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner))
    | st.text("x1+-*/()[],:' ", max_size=12)
)
def test_an_expression_gives_a_small_value_or_a_clear_error(text):
    try:
        result = Expression(text, values.FUNCTIONS).evaluate(lambda name: 3, values.FUNCTIONS)
    except KperfError as error:
        result = str(error)
    assert len(repr(result)) < 3000


@settings(max_examples=300)
@given(st.sampled_from(sorted(ops.bundled().ops)), st.data())
def test_any_keys_give_sound_work_or_a_clear_error(name, data):
    given = st.sampled_from(["0", "1", "3", "0.5", "2x3", "[0]", "[]", "bf16", "4:fp32", "1e29", "inf", "x"])
    keys = {
        key: "bf16" if key.endswith("dtype") else data.draw(st.just("2") | given)
        for key in ops.bundled().ops[name].keys
    }
    with suppress(KperfError):
        work = ops.bundled().work({"op": name, **keys})
        assert work.no_floor or (0 <= work.bytes < 2**63 and 0 <= work.flops < 2**63)


def _kineto():
    events = json.loads(gzip.decompress((H200 / "aten-zoo.kineto.json.gz").read_bytes()))["traceEvents"]
    kept = [
        e
        for e in events
        if e.get("cat") in ("kernel", "cuda_runtime", "cpu_op") and e["args"].get("External id", 999) < 12
    ]
    return json.dumps({"deviceProperties": [{"id": 0, "name": "NVIDIA H200"}], "traceEvents": kept})


SAMPLES = {
    "records": record(bytes=5, op="gemm", M=1, notes="n=3 calls, 2% of regime; median solo 1 us")
    + record(kernels=["a"], calls=2),
    "timings": TABLE,
    "summary": SUMMARY,
    "launch list": "Start (ns),Duration (ns),GrdX,Bytes (MB),Device,Strm,Name\n1,20,2,,X (0),7,k\n30,5,,1.5,X (0),7,[CUDA memset]\n",
    "rocprof": "Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp,Workgroup_Size_X,Grid_Size_X\n1,k,10,20,2,8\n",
    "ncu": "".join((H200 / "decoder.ncu-details.csv").read_text().splitlines(keepends=True)[:10]),
    "kineto": _kineto(),
    "experiment": (DEMO / "per-block-counts.json").read_text(),
    "nvbench": '{"devices": [{"id": 0, "name": "X", "l2_cache_size": 4}], "benchmarks": [{"name": "b", "states": [{"name": "s", "device": 0, '
    '"summaries": [{"tag": "nv/cold/time/gpu/mean", "data": [{"name": "value", "value": "1e-5"}]}]}]}]}',
    "junit": '<testsuite><testcase name="t[a-f16]"><property name="a_device_busy_ms" value="0.5"/><property name="a_bytes" value="8"/></testcase></testsuite>',
    "plan": TEXT_PLAN,
    "triton": benchmarks.TRITON,
    "labelled triton": benchmarks.LABELLED,
    "long table": benchmarks.LONG,
    "json lines": benchmarks.LINES,
    "google": benchmarks.GOOGLE,
    "google csv": benchmarks.GOOGLE_CSV,
    "pytest": benchmarks.PYTEST,
    "nvbench axes": benchmarks.NVBENCH,
    "json array": tool_tables.ARRAY,
    "tritonbench": tool_tables.TRITONBENCH,
    "flashinfer": tool_tables.FLASHINFER,
    "trtexec": tool_tables.TRTEXEC,
    "trtexec log": tool_tables.TRTEXEC_LOG,
    "llama-bench": llama_bench.as_array(llama_bench.entry(8, 2, samples_ns=[5, 6], devices="CUDA0", n_ubatch=4)),
    "llama-bench table": llama_bench.MARKDOWN,
}
OPTIONS = {
    "llama-bench": {"model_config": llama_bench.GGUF},
    "triton": {"unit": "ms", "op": benchmarks.NORM},
    "long table": benchmarks.SPEED | {"op": "rms_norm rows={M * 2} N={H} dtype={dtype}"},
    "pytest": {"column": "impl=f", "op": benchmarks.NORM},
    "nvbench axes": {"column": "impl=Kind"},
}
JUNK = [
    "",
    "0",
    "-1",
    "1e999",
    "9" * 30,
    "nan",
    "null",
    "true",
    "[]",
    "{}",
    '""',
    '"x"',
    '"',
    ",",
    "\n",
    "\\",
    "²",
    "\\ud800",
    "\\u0000",
]


def mutated(text, chance):
    """Returns the text with a number or a word replaced, or truncated."""
    if chance.random() < 0.1:
        return text[: chance.randrange(len(text))]
    spans = [match.span() for match in re.finditer(r'"[^"\n]*"|[\w.]+|\[[^\[\]]*\]', text)]
    start, end = chance.choice(spans)
    return text[:start] + chance.choice(JUNK) + text[end:]


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_damaged_file_is_read_soundly_or_refused_by_name(tmp_path, kind):
    chance = random.Random(kind)
    path, options = tmp_path / "sample", ReadOptions.of(OPTIONS.get(kind, {}))

    def is_read(text):
        try:
            if kind == "plan":
                assert all(read_plan(write(path, text)).kernels)
            else:
                times = [row.times.time_us for row in read(write(path, text), options).measurements]
                assert all(0 < time_us < 1e13 for time_us in times)
        except KperfError as error:
            assert str(path) in str(error)
            return False
        return True

    assert is_read(SAMPLES[kind])
    assert 3 < sum(is_read(mutated(SAMPLES[kind], chance)) for _ in range(250)) < 250


def test_a_damaged_export_is_read_soundly_or_refused_by_name(tmp_path):
    chance, original = (
        random.Random(0),
        Export().sequence(("a bytes=1", "k", "j"), "k").copy(1, 4, 50, 60, 49).save(tmp_path / "t.sqlite").read_bytes(),
    )
    used = [index for index, byte in enumerate(original) if byte and index > 100]
    refused = 0
    for _ in range(200):
        data = bytearray(original)
        data[chance.choice(used)] = chance.randrange(256)
        try:
            assert all(
                row.times.time_us > 0
                for row in read(write(tmp_path / "t.sqlite", bytes(data)), ReadOptions()).measurements
            )
        except KperfError as error:
            assert "t.sqlite" in str(error)
            refused += 1
    assert 10 < refused < 190


@given(st.lists(st.tuples(st.integers(-2, 2), st.sampled_from([-1, 0, 2**40]), st.integers(1, 20)), max_size=12))
def test_rows_are_grouped_in_sorted_order_however_long_their_runs(runs):
    rows = [(first, second) for first, second, length in runs for _ in range(length)]
    codes, first = arrays.group(*np.array(rows, np.int64).reshape(-1, 2).T)
    distinct = sorted(set(rows))
    assert codes.tolist() == list(map(distinct.index, rows))
    assert first.tolist() == list(map(rows.index, distinct))


@given(st.lists(st.integers(-5, 9)), st.lists(st.integers(-9, 20)), st.sampled_from([1, 10**12]))
def test_lookup_finds_the_first_row_whether_the_keys_are_dense_or_not(keys, wanted, spacing):
    rows = arrays.lookup(spacing * np.array(keys, np.int64), spacing * np.array(wanted, np.int64))
    assert rows.tolist() == [keys.index(key) if key in keys else -1 for key in wanted]
    assert arrays.pick(np.array(keys, np.int64), rows, 99).tolist() == [key if key in keys else 99 for key in wanted]
