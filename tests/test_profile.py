"""`kperf profile` on programs that fork or never exit, and with counters. Scripts play nsys and ncu."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import kperf
from kperf.gpu import fork_flush
from kperf.ingest import formats
from kperf.ingest.counters import ncu_collection
from kperf.records import ReadOptions, names
from kperf.runner.profile import ncu, ncu_launches, nsys_export
from kperf.trace.order import ordered
from kperf.workflows import file_analysis
from tests.support import DEMO, unavailable, write
from tests.test_gpu_tools import profile, program

# As nsys 2025.3 does, it refuses an option that is given twice, and `stop` writes the report but leaves the program running.
NSYS = f"""#!{sys.executable}
import os, pathlib, shutil, subprocess, sys
arguments = sys.argv[1:]
if "--help" in arguments:
    sys.exit(print("--discard-environment= --gpu-metrics-devices="))
options = [argument.split("=") for argument in arguments if argument.startswith("--")]
values = {{option[0]: option[-1] for option in options}}
if len(values) < len(options) or (os.environ.get("DENIED") and "--gpu-metrics-devices" in values):
    sys.exit(1)
if arguments[0] == "stop":
    sys.exit(pathlib.Path(pathlib.Path(values["--session"]).read_text()).touch())
output = arguments[arguments.index("--output") + 1]
if arguments[0] == "export":
    shutil.copyfile("{DEMO}/forge.sqlite", output)
    sys.exit()
if "--session-new" in values:
    pathlib.Path("nsys-flags").write_text(" ".join(arguments))
    pathlib.Path(values["--session-new"]).write_text(output + ".nsys-rep")
status = subprocess.call(arguments[arguments.index("--output") + 2 :])
pathlib.Path(output + ".nsys-rep").touch()
sys.exit(status)
"""
# As ncu 2025.3 does, it writes its report as it goes. NCU_DOES selects a fault.
NCU = f"""#!{sys.executable}
import gzip, os, pathlib, sys, time
arguments = sys.argv[1:]
does = os.environ.get("NCU_DOES", "")
if "--import" in arguments:
    page = arguments[arguments.index("--page") + 1]
    lines = gzip.open(f"{DEMO}/forge.ncu-{{page}}.csv.gz", "rt").readlines()
    if page == "source" and does == "lack lines":
        lines = ["==WARNING== No lineinfo available to show CUDA-C source related to 'total'."]
    sys.exit(print("".join(lines[:5] if page == "raw" and does == "wait" else lines)))
pathlib.Path("ncu-flags").write_text(" ".join(arguments))
log = pathlib.Path(arguments[arguments.index("--log-file") + 1])
if os.environ.get("DENIED") or (does == "lack a metric" and "--metrics" in arguments):
    log.write_text("==ERROR== " + ("Failed to find metric regex:^x" if does else "ERR_NVGPUCTRPERM"))
    sys.exit(1)
pathlib.Path(arguments[arguments.index("--export") + 1]).touch()
print("an unfinished line", end="", flush=True)
if does == "wait":
    pathlib.Path("ncu-waits").touch()
    time.sleep(100)
"""
SERVER = ["sh", "-c", "trap '' INT TERM; echo $$ > pid; mv pid began; sleep 100"]
COVERED = "Counters cover 100 % of the kernel time that is worth examining."


def install_profilers(folder, monkeypatch):
    program(folder / "bin/nsys", NSYS)
    program(folder / "bin/ncu", NCU)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=":")


@pytest.fixture
def profilers(tmp_path, monkeypatch):
    install_profilers(tmp_path, monkeypatch)


def press_ctrl_c_at(process, marker):
    while not Path(marker).exists():
        assert process.poll() is None
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does


def server_has_ended():
    try:
        return psutil.Process(int(Path("began").read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_time_limit_keeps_each_repeat_of_a_server(cli, profilers):
    code, _, errors = profile(cli, "--timeout", 1, "--repeat", 2, "--run", "server", "--", *SERVER)
    assert code == 0, errors
    assert [run["run"] for run in cli.rows("runs")] == ["server-1", "server-2"]
    assert server_has_ended()


def test_ctrl_c_keeps_the_trace_ends_the_repeats_and_still_collects_counters(cli, profilers):
    process = cli.process("profile", "--counters", "--repeat", 3, "--run", "s", "--", *SERVER, start_new_session=True)
    press_ctrl_c_at(process, "began")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert [run["run"] for run in cli.rows("runs")] == ["s-1"]
    assert "If it is a server, send it the same requests again.\n" in errors
    assert COVERED in errors.splitlines()
    assert server_has_ended()


def test_ctrl_c_under_ncu_keeps_the_launches_profiled_so_far(cli, profilers, monkeypatch):
    monkeypatch.setenv("NCU_DOES", "wait")
    process = cli.process("profile", "--counters", "--", "true", start_new_session=True)
    press_ctrl_c_at(process, "ncu-waits")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert re.search(r"was stopped after 3 of 9 profiled launches", errors)
    assert COVERED not in errors
    assert cli.value("SELECT count(*) FROM measurement WHERE counters IS NOT NULL") == 3


def test_ncu_is_stopped_if_a_server_never_launches_the_rest(cli, profilers, monkeypatch, capfd):
    monkeypatch.setenv("NCU_DOES", "wait")
    monkeypatch.setattr(ncu, "_BASE_PATIENCE_S", 0)
    assert kperf.Database(cli.db).profile(SERVER, timeout_s=0.5, counters=True) == ["sh"]
    assert "Stopped ncu, which profiled no launch for " in capfd.readouterr().err


def test_a_flag_overrides_kperfs_own(cli, profilers):
    flags = ["--trace-fork-before-exec=false", "--gpu-metrics-frequency=1000", "--session-new=mine"]
    code, _, errors = profile(cli, "--counters", *(f"--nsys-flag={flag}" for flag in flags), "--timeout", 1, *SERVER)
    assert code == 0, errors
    assert set(flags) <= set(Path("nsys-flags").read_text().split())


def test_counters_give_the_cause_and_its_source_line(cli, profilers):
    code, output, errors = profile(cli, "--counters", "--", "true")
    assert code == 0, errors
    assert "First finding: Kernel `total` is limited by atomic contention." in output
    assert cli.value("SELECT site FROM findings WHERE remedy = 'fewer-atomics'").endswith("kernels.cu:63")
    assert errors.splitlines()[2:4] == ["an unfinished line", COVERED]
    assert {"--gpu-metrics-devices=all", "--cuda-memory-usage=true"} <= set(Path("nsys-flags").read_text().split())
    slow = "gelu|invert|reverse_tiles|row_sum|scale|standardize|total|transpose|window_max"
    flags = Path("ncu-flags").read_text()
    assert flags.startswith(
        f"--kernel-id ::regex:^({slow})$:^(1)$ --launch-skip-before-match 0 --launch-count 9 --kill on "
        "--profile-from-start on --clock-control none "
    )
    assert f" --metrics {','.join(ncu_collection.metrics('9.0'))} " in flags


def test_without_line_information_it_says_how_to_get_it(cli, profilers, monkeypatch, tmp_path):
    monkeypatch.setenv("NCU_DOES", "lack lines")
    code, _, errors = profile(cli, "--counters", "--", "true")
    assert (code, "compile your own with nvcc -lineinfo." in errors, COVERED in errors) == (0, True, True)
    assert not list(tmp_path.rglob("*.ncu-source.csv"))


def test_an_ncu_that_refuses_a_metric_collects_the_full_set(cli, profilers, monkeypatch):
    monkeypatch.setenv("NCU_DOES", "lack a metric")
    code, _, errors = profile(cli, "--counters", "--", "true")
    assert (code, COVERED in errors, " --set full " in Path("ncu-flags").read_text()) == (0, True, True)


def test_without_permission_the_program_is_traced_once(cli, profilers, monkeypatch):
    monkeypatch.setenv("DENIED", "yes")
    code, _, errors = profile(cli, "--counters", "--", "sh", "-c", "echo ran >> runs")
    assert (code, errors.count(ncu.PERMISSION), Path("runs").read_text()) == (0, 2, "ran\n")
    assert [run["run"] for run in cli.rows("runs")] == ["sh"]


def test_a_program_that_fails_with_counters_is_not_run_again(cli, profilers):
    code, _, errors = profile(cli, "--counters", "--", "sh", "-c", "echo ran >> runs; exit 3")
    assert (code, "failed with status 3" in errors, Path("runs").read_text()) == (2, True, "ran\n")


DRIVER = """
#include <stdio.h>
static int has_context;
void cuInit(void) { has_context = 1; }
int cuCtxGetCurrent(void **context) { *context = has_context ? &has_context : 0; return 0; }
int cuProfilerStop(void) { puts("flushed"); return fflush(stdout); }
"""
FORKS = """
import builtins, ctypes, multiprocessing, sys
def work(use):
    if use != "nothing":
        driver = ctypes.CDLL("libcuda.so.1")
    if use == "a context":
        driver.cuInit()
    print("uses", use, flush=True)
    sys.exit(3)
for use in ("nothing", "the library", "a context"):
    worker = multiprocessing.get_context("fork").Process(target=work, args=(use,))
    worker.start()
    worker.join()
    assert worker.exitcode == 3
print(builtins.customized, [folder for folder in sys.path if "fork_flush" in folder])
"""


def test_a_forked_python_worker_flushes_its_cuda_events(cli, profilers, tmp_path, monkeypatch):
    compiler = shutil.which("cc") or unavailable("a C compiler")
    driver = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*driver, write(tmp_path / "driver.c", DRIVER)], check=True)
    write(tmp_path / "site/sitecustomize.py", "import builtins; builtins.customized = 'customized'")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    code, _, errors = profile(cli, "--", sys.executable, write(tmp_path / "forks.py", FORKS))
    assert code == 0, errors
    assert errors.splitlines()[1:6] == [
        "uses nothing",
        "uses the library",
        "uses a context",
        "flushed",
        "customized []",
    ]
    assert "--trace-fork-before-exec=true" in Path("nsys-flags").read_text().split()


def test_no_worker_may_end_a_capture_range(cli, profilers):
    code, _, errors = profile(cli, "--api-range", "--", "sh", "-c", "echo path $PYTHONPATH")
    assert (code, "\npath" in errors, str(Path(fork_flush.__file__).parent) in errors) == (0, True, False)


def profiled_by_ncu(kernels, flags):
    """Returns the positions that ncu profiles among the kernels, which are pairs of a process and a function name."""
    options = dict(zip(flags[::2], flags[1::2], strict=True))
    *_, name_pattern, number_pattern = options["--kernel-id"].split(":")
    counts = Counter()
    profiled = []
    for position in range(int(options["--launch-skip-before-match"]), len(kernels)):
        counts[kernels[position]] += 1
        if re.search(name_pattern, kernels[position][1]) and re.search(number_pattern, str(counts[kernels[position]])):
            profiled.append(position)
    return profiled[: int(options["--launch-count"])]


def test_that_model_of_ncu_matches_a_real_run():
    """ncu 2025.3 profiled these of 30 launches of `k`, which had 2 template arguments, 7 configurations and a graph."""
    flags = ["--kernel-id", "::regex:k:^(2|7|23|26)$", "--launch-skip-before-match", "3", "--launch-count", "4"]
    assert profiled_by_ncu([(0, "k")] * 30, flags) == [4, 9, 25, 28]


def planned(cli, path):
    [run] = file_analysis.runs([path], ReadOptions(), kperf.Database(cli.db)._store.profiles(), lambda message: None)
    trace = ncu_launches.in_launch_order(ordered(formats.parse(path)).trace)
    return trace, ncu_launches.subjects(trace, run)


def launches_profiled(trace, wanted):
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols])
    rows = np.flatnonzero(is_kernel)
    function = [names.short_name(symbol.name) for symbol in trace.symbols]
    kernels = [(trace.launches.process[row], function[trace.launches.symbol[row]]) for row in rows]
    return rows[profiled_by_ncu(kernels, wanted.flags())]


@pytest.mark.parametrize("name", ["llama-cpp", "legacy", "graph-prebuilt", "forge"])
def test_the_filter_covers_most_of_the_time_with_few_launches(cli, name):
    trace, subjects = planned(cli, DEMO / f"{name}.sqlite")
    wanted = ncu_launches.narrowest_filter(trace, subjects)
    profiled = launches_profiled(trace, wanted)
    assert profiled.tolist() == wanted.launches.tolist()
    served = [subject for subject in subjects if np.isin(subject.launches, profiled).any()]
    assert sum(subject.time_us for subject in served) >= 0.9 * sum(subject.time_us for subject in subjects)
    assert len(profiled) <= 1.75 * sum(subject.is_chosen for subject in subjects)


def test_with_several_processes_nothing_is_skipped_and_each_counts_for_itself(cli):
    trace, subjects = planned(cli, DEMO / "legacy.sqlite")
    process = (np.arange(len(trace.launches)) // 100) % 2
    trace = replace(trace, launches=replace(trace.launches, process=process))
    wanted = ncu_launches.narrowest_filter(trace, subjects)
    profiled = launches_profiled(trace, wanted)
    assert (wanted.skip, profiled.tolist()) == (0, wanted.launches.tolist())
    assert all(np.isin(subject.launches, profiled).any() for subject in subjects if subject.is_chosen)


def test_processes_that_run_different_kernels_are_all_examined(cli, tmp_path):
    export = write(tmp_path / "two.sqlite", (DEMO / "forge.sqlite").read_bytes())
    with closing(sqlite3.connect(export)) as db, db:
        db.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET globalPid = globalPid + (1 << 24) WHERE rowid > 45")
        db.execute("DELETE FROM NVTX_EVENTS")
    wanted = ncu_launches.narrowest_filter(*planned(cli, export))
    assert (len(wanted.names), len(wanted.launches)) == (11, 11)


def cleaned(raw):
    nsys_export.copy_clean(raw, raw.with_name("clean.sqlite"), {}, [])
    return raw.with_name("clean.sqlite")


@pytest.mark.parametrize("name", ["sampled", "llama-cpp"])
def test_thinned_samples_give_the_same_traffic(cli, tmp_path, name):
    raw = write(tmp_path / "raw.sqlite", (DEMO / f"{name}.sqlite").read_bytes())
    cli("ingest", DEMO / f"{name}.sqlite", cleaned(raw))
    query = "SELECT counted_bytes FROM kernels WHERE run = '{}' AND counted_bytes IS NOT NULL ORDER BY id"
    whole, thinned = ([row["counted_bytes"] for row in cli.sql(query.format(run))] for run in (name, "clean"))
    assert len(whole) >= 2
    assert thinned == pytest.approx(whole, rel=0.005)


def test_long_kernels_and_an_idle_gpu_leave_few_samples(tmp_path):
    period = 50_000
    raw = write(tmp_path / "raw.sqlite", (DEMO / "sampled.sqlite").read_bytes())
    with closing(sqlite3.connect(raw)) as db, db:
        # Four kernels of 275 ms follow a second of start-up. They use 40 % of the bandwidth.
        db.execute("DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE rowid > 4")
        db.execute(
            'UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = 700000000 + rowid * 300000000, "end" = 975000000 + rowid * 300000000'
        )
        db.execute("DELETE FROM CUPTI_ACTIVITY_KIND_MEMSET")
        db.execute("DELETE FROM GPU_METRICS")
        [(source,)] = db.execute("SELECT DISTINCT typeId FROM TARGET_INFO_GPU_METRICS")
        db.execute("DELETE FROM TARGET_INFO_GPU_METRICS")
        metrics = [(source, 0, "DRAM Read Bandwidth [Throughput %]"), (source, 1, "PCIe RX Throughput [Throughput %]")]
        db.executemany("INSERT INTO TARGET_INFO_GPU_METRICS VALUES (?, 0, '', ?, ?)", metrics)
        samples = (
            (stamp, stamp, source, metric, 40 * (stamp >= 1e9 and (stamp - 1e9) % 3e8 < 2.75e8))
            for stamp in range(0, 2_200_000_000, period)
            for metric in (0, 1)
        )
        db.executemany("INSERT INTO GPU_METRICS VALUES (?, ?, ?, ?, ?)", samples)
    clean = cleaned(raw)
    with closing(sqlite3.connect(clean)) as db:
        [(count, metrics_left)] = db.execute("SELECT count(*), count(DISTINCT metricId) FROM GPU_METRICS")
    assert (count < 800, metrics_left) == (True, 1)  # of 88,000
    [kept] = formats.parse(clean).metrics.values()
    assert kept.period == period
    busy_ns = np.sum(kept.figures["dram_pct"][1:] * np.diff(kept.time)) / 40
    assert busy_ns == pytest.approx(4 * 275e6, rel=0.001)
