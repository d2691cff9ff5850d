"""rocprofv3's JSON and database, and files of a capture that are cut short."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import CORPUS, ROOT, by_label, needs_corpus, read_csv, write

FAULTS = ROOT / "tests/fixtures/faults"


def span(start_us, end_us, correlation, **more):
    times = {"start_timestamp": 1000 * start_us, "end_timestamp": 1000 * end_us}
    return times | {"thread_id": 7, "correlation_id": {"internal": correlation}} | more


def test_json_with_markers_calls_and_copies(cli):
    gpu, cpu = {"handle": 11}, {"handle": 10}
    sizes = {"workgroup_size": {"x": 256, "y": 1, "z": 1}, "grid_size": {"x": 1024, "y": 2, "z": 1}}
    process = {
        "agents": [
            {"id": cpu, "type": 1},
            {"id": gpu, "type": 2, "product_name": "AMD Instinct MI300X", "logical_node_id": 2},
        ],
        "kernel_symbols": [{"kernel_id": 3, "formatted_kernel_name": "scale(float*)"}],
        "strings": {
            "buffer_records": [
                {"operations": ["hipLaunchKernel", "hipMemcpyAsync"]},
                {"operations": ["MEMORY_COPY_HOST_TO_DEVICE"]},
            ],
            "marker_api": [{"key": 1, "value": "decode"}],
        },
        "buffer_records": {
            "marker_api": [span(0, 100, 1)],
            "hip_api": [span(1, 3, 2), span(4, 6, 3, operation=1)],
            "kernel_dispatch": [span(5, 45, 2, dispatch_info={"agent_id": gpu, "kernel_id": 3, **sizes})],
            "memory_copy": [span(50, 70, 3, kind=1, src_agent_id=cpu, dst_agent_id=gpu, bytes=640_000)],
        },
    }
    text = json.dumps({"rocprofiler-sdk-tool": [process]})
    rows = by_label(cli.load(write(Path("1_results.json"), text)))
    rows_by_key = {
        label: (row["regime"], row["shape"], row["time_us"], row["device"], row["hardware"])
        for label, row in rows.items()
    }
    assert rows_by_key == {
        "scale": ("decode", "grid=4x2x1", 40, 2, "mi300x"),
        "[memcpy HtoD]": ("decode", "bytes=640000", 20, 2, "mi300x"),
    }
    assert "is truncated" in cli.refuses("ingest", write(Path("cut.json"), text[:-40]))


@needs_corpus
def test_a_real_rocprofv3_json_file(cli):
    rows = cli.load(CORPUS / "public/rocprof/mi350x_results.json.gz")
    assert {row["hardware"] for row in rows} == {"mi350x"}
    assert sum(row["launches"] for row in rows) == 43_915
    assert sum(row["total_us"] for row in rows) == pytest.approx(4_441_741.378)


def test_the_database_is_converted_by_rocpd(cli, monkeypatch, tmp_path):
    source = FAULTS / "rocpd-two-processes"
    script = f'#!/bin/sh\nfor kind in kernel regions; do cp "{source}_${{kind}}_trace.csv" "$7/$9_${{kind}}_trace.csv"; done\n'
    write(tmp_path / "bin/rocpd", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    cli("ingest", FAULTS / "rocpd_results.db")
    assert cli.sql("SELECT process, steps FROM regimes ORDER BY process") == [
        {"process": 0, "steps": 4},
        {"process": 1, "steps": 4},
    ]


def test_markers_that_are_cut_short_are_noticed(cli):
    kernels = shutil.copyfile(FAULTS / "rocpd-two-processes_kernel_trace.csv", "c_kernel_trace.csv")
    regions = (FAULTS / "rocpd-two-processes_regions_trace.csv").read_text().splitlines(keepends=True)
    write(Path("c_regions_trace.csv"), "".join(regions[:2] + [line for line in regions if "HIP_" in line]))
    assert "its markers are cut short" in cli("ingest", kernels).stderr
    write(Path("c_regions_trace.csv"), "".join(regions)[:-4])
    assert "may be cut short" in cli.refuses("ingest", kernels)


def test_an_older_database_has_its_markers_texts_in_extdata(cli, monkeypatch, tmp_path):
    kernels = shutil.copyfile(FAULTS / "rocpd-two-processes_kernel_trace.csv", tmp_path / "c_kernel_trace.csv")
    source = FAULTS / "rocpd-two-processes_regions_trace.csv"
    regions = write(tmp_path / "c_regions_trace.csv", source.read_text().replace(",step,", ",roctxThreadRangeA,"))
    assert "Left out 8 markers" in (warning := cli("ingest", kernels).stderr)
    assert "beside this file, as c_results.db" in warning

    with closing(sqlite3.connect("c_results.db")) as database, database:
        database.execute("CREATE TABLE rocpd_metadata (tag)")
        database.execute('CREATE TABLE regions (category, tid, start, "end", extdata)')
        for row in read_csv(source):
            times = int(row["Thread_Id"]), int(row["Start_Timestamp"]), int(row["End_Timestamp"])
            extdata = json.dumps({"message": row["Function"]})
            database.execute("INSERT INTO regions VALUES (?, ?, ?, ?, ?)", (row["Domain"], *times, extdata))
    assert "Left out" not in cli("ingest", kernels).stderr

    script = f'#!/bin/sh\ncp "{kernels}" "$7/$9_kernel_trace.csv"\ncp "{regions}" "$7/$9_regions_trace.csv"\n'
    write(tmp_path / "bin/rocpd", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    cli("ingest", "c_results.db")
    assert cli.sql("SELECT regime, steps FROM regimes") == 4 * [{"regime": "step", "steps": 4}]
