"""Jobs of several ranks: matching, blame, findings, and which runs are one job."""

import json
import re
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import kperf
from kperf.cli import main
from kperf.gpu import naming
from kperf.records import launcher, messages
from kperf.wording import listed_ranks
from kperf.workflows import reading
from tests.job_builder import KERNEL, Job, training, two_ranks_in_one_export
from tests.support import CORPUS, DEMO, Cli, Export, PyTorch, needs_corpus, write

RANKS = CORPUS / "public/ranks"


def column(cli, name, *options):
    return [row[name] for row in cli.rows("ranks", *options)]


def sizes(cli):
    return {row["job"]: row["ranks"] for row in cli.rows("jobs")}


@needs_corpus
@pytest.mark.parametrize(("name", "stragglers"), [("amd-ddp4", [3]), ("megatron-tp8", [0, 6])])
def test_the_public_jobs_agree_with_an_independent_reading(cli, name, stragglers):
    expected = json.loads((RANKS / "expected.json").read_text())[name]
    cli("ingest", RANKS / name)
    rows = {(row["kind"], row["bytes"]): row for row in cli.rows("collectives", "--job", name)}
    assert len(rows) == len(expected["collectives"])
    for collective in expected["collectives"]:
        row = rows[collective["kind"], collective["bytes"]]
        figures = (
            collective["count"],
            collective["min_dur_median_us"],
            collective["algbw_GBs"],
            collective["busbw_GBs"],
        )
        assert (row["calls"], row["time_us"], row["algbw_gbs"], row["busbw_gbs"]) == pytest.approx(figures, abs=1e-3)
    ranks = cli.rows("ranks")
    assert [row["last_arrivals"] for row in ranks] == expected["last_to_arrive"]
    assert [row["rank"] for row in ranks if row["is_straggler"]] == stragglers
    assert ranks[0]["total_wait_us"] * expected["steps"] == pytest.approx(expected["wait_by_duration_us"][0])
    assert [row["run"] for row in cli.rows("steps") if row["is_slowest"] and row["steps"]] == [f"rank{stragglers[0]}"]
    assert "straggler" in {row["kind"] for row in cli.rows("advise")}


@needs_corpus
def test_a_lone_rank_gets_sizes_and_is_told_that_its_times_include_waiting(cli):
    assert "include waiting" in cli("ingest", RANKS / "ddp8-rank0.json.gz").stdout
    rows = cli.rows("collectives")
    assert sum(row["calls"] for row in rows) == 12
    assert {(row["group_size"], row["busbw_gbs"], row["includes_waiting"]) for row in rows} == {(8, None, True)}
    assert cli.value("SELECT count(DISTINCT bytes) FROM kernels WHERE kind = 'collective'") == 4


def test_a_real_job_with_groups_sends_and_a_sleeping_rank(cli):
    """Checks a trace of benchmarks/programs/job.py, whose step took 146.8 ms with the delay and 73.0 ms without."""
    cli("ingest", DEMO / "late-loader")
    assert {(row["kind"], row["bytes"], row["group_size"], row["calls"]) for row in cli.rows("collectives")} == {
        ("allreduce", 262144, 2, 8),
        ("allreduce", 131072, 4, 4),
        ("allgather", 131072, 2, 8),
        ("reducescatter", 131072, 2, 8),
        ("alltoall", 65536, 4, 4),
        ("broadcast", 512, 4, 4),
        ("sendrecv", 65536, 2, 16),
    }
    first = cli.rows("advise")[0]
    assert (first["kind"], first["site"]) == ("straggler", "rank 2, load_batch")
    assert first["gain_low_us"] < 73_800 < first["gain_high_us"]


def test_ranks_splits_the_step_and_names_the_straggler(either):
    either("ingest", training({2: 1500}).save("job"))
    assert column(either, "compute_us") == pytest.approx([3000, 3000, 4500, 3000])
    assert column(either, "wait_us") == pytest.approx([1500, 1500, 0, 1500])
    assert column(either, "last_arrivals") == [0, 0, 15, 0]
    for row in either.rows("ranks"):
        parts = ("compute_us", "exposed_comm_us", "wait_us", "host_wait_us", "other_idle_us")
        assert sum(row[part] for part in parts) == pytest.approx(row["step_us"])
    page = either("ranks").stdout
    assert "Rank 2 is the straggler: it arrives last in 15 of 15 collectives. The others wait 1.50 ms per step" in page
    assert "It runs the same calls more slowly." in page
    assert "Shown: rank 2, which the others wait for" in either("top").stdout
    first = either.rows("advise")[0]
    assert (first["run"], first["kind"], first["gain_us"]) == ("rank2", "straggler", pytest.approx(1500, rel=0.01))
    assert either.rows("what-if", "--finding", 1)[0]["gain_us"] == pytest.approx(first["gain_us"])
    assert list(kperf.Database(either.db).ranks()["rank"]) == [0, 1, 2, 3]


def test_a_late_host_is_named_with_its_site(cli):
    job = Job()
    for _ in range(4):
        job.load({0: 100, 1: 5100, 2: 100, 3: 100}).compute(2000).collective(300).step()
    cli("ingest", job.save("job"))
    assert "Of the difference, 5.00 ms is in read_shard." in cli("ranks").stdout
    [finding] = [row for row in cli.rows("advise") if row["kind"] == "straggler"]
    assert (finding["site"], finding["gain_us"]) == ("rank 1, read_shard", pytest.approx(5000, rel=0.01))


def test_no_straggler_is_named_if_the_late_rank_keeps_changing(cli):
    cli("ingest", training(lambda step: {(0, 1, 2, 3, 1)[step]: 2000}).save("job"))
    assert "There is no single straggler" in cli("ranks").stdout
    assert "straggler" not in {row["kind"] for row in cli.rows("advise")}


def test_a_rank_that_is_late_because_it_waited_is_not_blamed(cli):
    job = Job(8)
    for _ in range(4):
        job.compute(1000, {5: 3000})
        for group in ([0, 1, 2, 3], [4, 5, 6, 7], [0, 4], [1, 5], [2, 6], [3, 7]):
            job.collective(100 * len(group), 1 << 18 + len(group), group=group)
        job.step()
    cli("ingest", job.save("job"))
    assert [row["rank"] for row in cli.rows("ranks") if row["is_straggler"]] == [5]
    assert column(cli, "wait_us") == pytest.approx([2000] * 5 + [0] + [2000] * 2, abs=5)
    assert {(row["group_size"], row["time_us"], row["calls"]) for row in cli.rows("collectives")} == {
        (4, 400, 8),
        (2, 200, 16),
    }


def test_sends_are_matched_with_their_receives(cli):
    job = Job(3)
    for _ in range(4):
        job.compute(1000, {0: 4000}).send(0, 1, 50).send(1, 2, 50).collective(100).step()
    cli("ingest", job.save("job", ahead={1: 3e6}))
    assert column(cli, "total_wait_us") == pytest.approx([50, 3000, 3050], abs=10)
    assert [(row["calls"], row["time_us"]) for row in cli.rows("collectives") if row["kind"] == "sendrecv"] == [(8, 50)]


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize(
    "untidy",
    [{"ahead": {1: 7.3e6, 2: -2.1e6}}, {"since": {3: 6800}}, {"since": {2: 6800, 0: 3000}, "ahead": {2: 4e6, 3: 900}}],
)
def test_waits_stay_right_across_clocks_and_late_starts(cli, numbered, untidy):
    cli("ingest", training({2: 1500}, steps=8).save("job", numbered=numbered, **untidy))
    assert column(cli, "wait_us") == pytest.approx([1500, 1500, 0, 1500], abs=60)
    assert [bool(arrivals) for arrivals in column(cli, "last_arrivals")] == [False, False, True, False]


def test_a_lost_collective_does_not_shift_the_rest(cli):
    job = training({2: 1500}, steps=8)
    lost = [event for event in job.traces[1].events if event["name"] == KERNEL][10]
    job.traces[1].events.remove(lost)
    cli("ingest", job.save("job", numbered=False, ahead={1: 5e6}))
    assert column(cli, "last_arrivals") == [0, 0, 23, 0]
    assert column(cli, "wait_us") == pytest.approx([1500, 1500, 0, 1500], abs=20)


def test_a_group_that_lacks_a_rank_is_not_judged(cli):
    job = Job()
    for _ in range(4):
        job.compute(1000, {1: 1500, 2: 3000}).collective(400).collective(100, group=[0, 1]).step()
    cli("ingest", job.save("job", only=[0, 1, 3]))
    page = cli("ranks").stdout
    assert "the job lacks rank 2" in page
    assert "kperf cannot say whether there is a straggler: up to 2.40 ms per step may be transfer or waiting" in page
    assert column(cli, "unmatched_us") == pytest.approx([2400, 1900, 2400], abs=100)
    assert column(cli, "wait_us") == [0, 0, None]
    whole, pair = cli.rows("collectives")
    assert [whole[name] for name in ("includes_waiting", "wait_us", "busbw_gbs", "sol_pct")] == [True, None, None, None]
    assert (whole["calls"], pair["includes_waiting"], pair["time_us"]) == (4, False, 100)
    assert not {"straggler", "overlap"} & {row["kind"] for row in cli.rows("advise")}


def test_a_rank_that_waited_for_a_missing_one_is_not_blamed(cli):
    job = Job()
    for _ in range(4):
        job.compute(1000, {3: 4000}).collective(100, group=[0, 2]).collective(100, group=[1, 3])
        job.collective(200, 1 << 20, group=[0, 1]).collective(200, 1 << 20, group=[2, 3]).step()
    cli("ingest", job.save("job", only=[0, 1]))
    assert column(cli, "is_straggler") == [False, False]


def test_waiting_behind_other_work_is_not_exposed(cli):
    job = Job(2)
    for _ in range(3):
        job.compute(100, {1: 1100}).collective(400)
        job.traces[0].kernel("beside", job.gpu[0] - 1400, job.gpu[0] - 700, job.host[0] - 1, stream=9)
        job.step()
    cli("ingest", job.save("job"))
    row = cli.rows("ranks")[0]
    assert (row["exposed_comm_us"], row["wait_us"], row["total_wait_us"]) == pytest.approx((400, 300, 1000))


def test_exposed_transfers_get_the_finding_overlap(cli):
    job = Job()
    for _ in range(4):
        job.compute(8000).collective(2000).step()
    cli("ingest", job.save("job"))
    [finding] = cli.rows("advise")
    assert (finding["kind"], finding["gain_us"]) == ("overlap", pytest.approx(0.7 * 2000))
    assert "hardly wait for each other" in cli("ranks").stdout


def test_two_jobs_in_one_folder_and_two_captures_of_a_rank_are_not_merged(cli):
    training({2: 1500}).save("all", "base_rank{}", only=[1, 2, 3])
    training({1: 1400}).save("all", "new_rank{}")
    training({1: 1600}).save("all", "new_rank{}_again", only=[1], ahead={1: 1e9})
    cli("ingest", "all")
    assert sizes(cli) == {"base": 3, "new": 4, "new_rank1_again": 1}
    assert "Of those that are here, rank 2 arrives last in 15 of 15" in cli("ranks", "--job", "base").stdout
    cli("ingest", "all/new_rank0.json")
    assert sizes(cli) == {"base": 3, "new": 4, "new_rank1_again": 1}


def test_ranks_named_by_process_are_told_apart_by_time(cli):
    for number, ahead in enumerate((0, 30e6)):
        for rank in range(4):
            name = f"node_{4711 + 13 * rank + 97 * number}.pt.trace"
            training({number: 1500}).save("all", name, only=[rank], ahead={rank: ahead + 1e3 * rank})
    cli("ingest", "all")
    stragglers = cli.sql("SELECT job, rank FROM ranks WHERE is_straggler ORDER BY rank")
    assert ([row["rank"] for row in stragglers], sorted(sizes(cli).values())) == ([0, 1], [4, 4])


def test_as_job_gathers_parts_from_many_processes(either):
    job = training({5: 1500}, size=8)
    whole = Cli("whole.db")
    whole("ingest", job.save("job"))
    parts = [
        either.process("ingest", f"job/rank{n}.json", f"job/rank{n + 4}.json", "--as-job", "job") for n in range(4)
    ]
    assert [part.communicate() and part.returncode for part in parts] == [0] * 4
    for query in (
        "SELECT rank, wait_us, last_arrivals, sets_pace FROM ranks ORDER BY rank",
        "SELECT kind, calls, time_us, wait_us FROM collectives",
        "SELECT run, kind, gain_us FROM findings ORDER BY run, position",
    ):
        assert either.sql(query) == whole.sql(query)
    again = either("ingest", training({5: 1600}, size=8).save("again", only=[5]), "--as-job", "job")
    assert "stored separately from job" in again.stdout
    assert sizes(either) == {"job": 8, "job-2": 1}


def test_a_job_follows_its_runs(cli):
    cli("ingest", training({2: 1500}).save("job"))
    cli("ingest", "job/rank1.json", "--model", "other")
    assert sizes(cli) == {"job": 4}
    cli("rm", "rank2")
    assert cli.value("SELECT count(*) FROM findings WHERE kind = 'straggler'") == 0
    assert "lacks rank 2" in cli("ranks").stdout
    cli("rm", "rank*")
    assert "there is no job" in cli.refuses("ranks")


def test_one_export_shows_the_slow_rank_and_not_the_one_that_waits(cli):
    cli("ingest", two_ranks_in_one_export())
    assert column(cli, "wait_us") == pytest.approx([700, 0])
    page = cli("top").stdout
    assert "Shown: rank 1, which the others wait for" in page
    assert "800.00" in page
    assert "--include-blobs=true" in cli("collectives").stdout


def test_nccls_payloads_give_sizes_and_groups(cli):
    """The layout is that of an export of nsys 2025.3."""
    path = two_ranks_in_one_export()
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(
            """alter table NVTX_EVENTS add textId; alter table NVTX_EVENTS add binaryData;
            insert into StringIds values (900, 'ncclAllGather');
            create table NVTX_PAYLOAD_SCHEMA_ENTRIES(schemaId, name, offset);
            insert into NVTX_PAYLOAD_SCHEMA_ENTRIES
                values (7, 'NCCL communicator ID', null), (7, 'Message size [bytes]', 8);"""
        )
        blob = struct.pack("<6Q", 1, 7, 16, 32, 0xABC, 4_500_000)
        rows = [(1_000_000 * n + 4000, 1_000_000 * n + 8000, pid << 24 | 1, blob) for n in range(4) for pid in (1, 2)]
        db.executemany("insert into NVTX_EVENTS values (?, ?, 59, null, ?, 1, 900, ?)", rows)
    cli("ingest", path)
    [row] = cli.rows("collectives")
    assert (row["kind"], row["bytes"], row["group_size"], row["busbw_gbs"]) == ("allgather", 9_000_000, 2, 50)


def test_an_old_trace_has_its_sizes_on_the_range(cli):
    trace = PyTorch().event(
        "user_annotation", "nccl:all_reduce", 0, 9, **{"Input Dims": [[4, 8]], "Input type": ["c10::Half"]}
    )
    [row] = cli.load(trace.kernel(KERNEL, 10, 30, 2).save("old"))
    assert (row["shape"], row["bytes"], row["floor_us"]) == ("collective=allreduce bytes=64", 64, None)


def test_a_collectives_row_has_a_link_floor_and_nothing_to_recover(cli):
    [row] = [row for row in cli.load(training().save("job", only=[0])) if row["kind"] == "collective"]
    assert (row["roof"], row["recoverable_us"]) == ("link", None)
    assert row["floor_us"] == pytest.approx(1.5 * 2**24 / 450e3)
    assert "includes waiting" in cli("explain", row["id"]).stdout


def test_compare_history_and_check_take_a_job_as_one_run(cli):
    cli("ingest", training().save("base-1"), "--commit", "old")
    cli("ingest", training(time_us=1200).save("new-1"), "--commit", "next")
    assert {
        (row["base_runs"], row["verdict"]) for row in cli.rows("compare", "--base", "base-*", "--new", "new-*")
    } == {(1, "unknown")}
    assert {row["base_runs"] for row in cli.rows("check", code=1)} == {1}
    for number in (2, 3):
        cli("ingest", training(time_us=1000 + number).save(f"base-{number}"), "--commit", "old")
        cli("ingest", training(time_us=1200 + number).save(f"new-{number}"), "--commit", "next")
    assert "sm90_xmma_gemm in ProfilerStep is 20.0 % slower" in cli("check", code=1).stdout
    assert [row["runs"] for row in cli.rows("history", "sm90_xmma_gemm")] == [3, 3]


@pytest.mark.parametrize(
    "args",
    [
        {"Collective name": "allreduce", "In msg nelems": -4, "dtype": 7, "Group size": "x", "Process Group Ranks": 3},
        {"Collective name": "send", "In msg nelems": 2**70, "Dst Rank": [1], "Group size": 2**40},
        {"Collective name": ["allreduce"], "Concrete Inputs": {"a": 1}, "Input Dims": "x"},
    ],
)
def test_odd_arguments_cost_only_the_size(cli, args):
    path = PyTorch().op("record_param_comms", 0, 9, **args).kernel(KERNEL, 10, 30, 2).save("odd")
    write(path, json.dumps(json.loads(path.read_text()) | {"distributedInfo": {"rank": "x", "world_size": 2**50}}))
    cli("ingest", path)
    assert [(row["bytes"], row["time_us"]) for row in cli.rows("collectives")] == [(None, 20)]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL", "reducescatter"),
        ("ncclKernel_Reduce_RING_LL_Sum_float", "reduce"),
        ("nccl:_all_gather_base", "allgather"),
        ("nccl:recv 1<-0", "recv"),
        ("cross_device_reduce_1stage", "allreduce"),
        ("ncclDevKernel_Generic", ""),
    ],
)
def test_kinds_of_collectives_by_name(name, kind):
    assert messages.kind_of(name) == kind


@given(st.sets(st.integers(0, 11), min_size=1))
def test_a_list_of_ranks_names_each_once(numbers):
    words = listed_ranks(numbers).replace(",", "").split()
    named = {int(word) for word in words if word.isdigit()}
    named |= {n for at, word in enumerate(words) if word == "to" for n in range(int(words[at - 1]), int(words[at + 1]))}
    assert named == numbers


def test_ranks_of_a_launcher_name_their_runs_apart(monkeypatch):
    assert launcher.rank_in({"RANK": "0", "WORLD_SIZE": "1", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}) is None
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert naming.named("base", naming.rank_of_this_process(), None) == {"run": "base.rank3", "as_job": "base"}


def test_in_a_large_job_only_the_rank_that_sets_the_pace_has_findings(cli):
    cli("ingest", training({11: 1500}, size=17, steps=2).save("job"))
    assert {row["run"] for row in cli.sql("SELECT run FROM findings")} == {"rank11"}
    assert "Only the rank that sets the job's pace has findings" in cli("advise", "--run", "rank3").stdout
    assert len(cli("ranks").stdout.splitlines()) < 30


def test_groups_that_run_in_lockstep_are_told_apart_by_their_ends(cli):
    """Ranks 0 and 1 need 100 µs after the later of them arrives, and ranks 2 and 3 need 400."""
    export = Export("NVIDIA H100 80GB HBM3")
    for start in range(0, 6000, 1000):
        for rank, (arrives, ends) in enumerate(((100, 400), (300, 400), (100, 500), (100, 500))):
            on = {"pid": rank + 1, "device": rank}
            export.range("step", start, start + 990, pid=rank + 1).kernel(
                "k", start + 10, start + arrives, start + 1, **on
            )
            export.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", start + arrives, start + ends, start + 5, **on)
    cli("ingest", export.save(Path("four.sqlite")))
    assert [(row["wait_us"], row["exposed_comm_us"]) for row in cli.sql("SELECT * FROM ranks ORDER BY rank")] == [
        (200, 100),
        (0, 100),
        (0, 400),
        (0, 400),
    ]
    assert {row["group_size"] for row in cli.rows("collectives")} == {2}


def test_a_job_is_removed_and_verified_by_its_name(cli):
    cli("ingest", training().save("job"), "--as-job", "train")
    assert [row["ok"] for row in cli.rows("verify", "train")] == [True] * 4
    cli("rm", "train")
    assert cli.rows("runs") == []


def test_an_interrupted_refresh_leaves_a_whole_job(cli, monkeypatch):
    cli("ingest", training({2: 2000}).save("job"))
    before = cli.sql("SELECT rank, wait_us, is_straggler FROM ranks ORDER BY rank")
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute("UPDATE run SET read_by = '1'")
    attempt = reading.attempt

    def interrupted(path, options):
        if path.name == "rank2.json":
            raise KeyboardInterrupt
        return attempt(path, options)

    with monkeypatch.context() as patched:
        patched.setattr(reading, "attempt", interrupted)
        CliRunner().invoke(main, ["--db", cli.db, "refresh"])
    assert cli.sql("SELECT rank, wait_us, is_straggler FROM ranks ORDER BY rank") == before
    assert "Runs read again: 4." in cli("refresh").stdout
    assert cli.sql("SELECT rank, wait_us, is_straggler FROM ranks ORDER BY rank") == before


def test_ranks_names_the_steady_step_beside_the_mean_with_an_outlier(cli):
    cli("ingest", training(lambda step: dict.fromkeys(range(4), 9000) if step == 2 else {}).save("job"))
    assert re.search(
        r"5 steps of 8\.2\d ms, outliers included\. The steady step takes 3\.4\d ms\.", cli("ranks").stdout
    )
    assert "p50 and p99 include outliers and stalls." in cli("steps").stdout
