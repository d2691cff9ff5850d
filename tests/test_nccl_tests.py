"""The output of nccl-tests, as measurements and as the ceiling of a job's collectives."""

from pathlib import Path

import pytest

from kperf.records import ReadOptions
from kperf.workflows.reading import read
from tests.job_builder import Job, training
from tests.support import CORPUS, ROOT, needs_corpus, write


def output(rows, hosts="aaaa", program="all_reduce_perf", redop="sum", factor=1.5):
    lines = [f"# Collective test starting: {program}"] if program else []
    lines += [
        f"#  Rank  {rank} Group  0 Pid  77 on {host} device  {rank} [0000:18:00] NVIDIA H100 80GB HBM3"
        for rank, host in enumerate(hosts)
    ]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong")
    for size, time_us in rows.items():
        figures = f"{time_us} {size / time_us / 1e3:.2f} {factor * size / time_us / 1e3:.2f} 0"
        lines.append(f"  {size} {size // 4} float {redop} -1 {figures} {figures}")
    return "\n".join(lines) + "\n"


TIMES = {1024: 20, 1 << 20: 30, 1 << 23: 100, 1 << 25: 220, 1 << 28: 1500}


def ceilings(cli):
    return {row["bytes"]: (row["floor_us"], row["ceiling"]) for row in cli.rows("collectives")}


@needs_corpus
def test_the_public_logs(cli):
    cli("ingest", CORPUS / "public/nccl-tests")
    largest = cli.sql(
        "SELECT k.run, k.label, k.time_us, x.number FROM kernels k JOIN measurement_key x ON x.measurement_id = k.id "
        "WHERE bytes = 8589934592 AND key = 'busbw_gbs' ORDER BY run"
    )
    assert [tuple(row.values()) for row in largest] == [
        ("4xh100-allreduce", "allreduce", 35187.6, 366.18),
        ("8xa100-allgather", "allgather", 33646, 223.39),
        ("8xa100-allreduce", "allreduce", 63896, 235.26),
        ("8xa100-broadcast", "broadcast", 36896, 232.81),
    ]


def test_it_becomes_the_ceiling_by_kind_size_and_ranks_and_can_be_removed(either):
    job = Job()
    for _ in range(3):
        job.compute(100).collective(25, 64).collective(200, 1 << 24).collective(4000, 1 << 29)
        job.collective(90, 1 << 22, "broadcast").collective(80, 1 << 21, group=[0, 1]).step()
    either("ingest", job.save("job"))
    by_data_sheet = ceilings(either)
    assert by_data_sheet[1 << 24] == (pytest.approx(1.5 * 2**24 / 450e3), "data sheet (450 GB/s)")
    either("ingest", write(Path("links.log"), output(TIMES)))
    measured = {
        size: (pytest.approx(time), "nccl-tests (links)") for size, time in ((64, 20), (1 << 24, 140), (1 << 29, 3000))
    }
    assert ceilings(either) == by_data_sheet | measured
    either("rm", "links")
    assert ceilings(either) == by_data_sheet


def test_a_group_across_machines_has_no_floor_until_their_link_is_measured(cli):
    cli("ingest", training().save("job", hosts="aabb"), write(Path("one.log"), output(TIMES)))
    assert ceilings(cli) == {1 << 24: (None, "the group spans machines, and their link is unknown")}
    cli("ingest", write(Path("two.log"), output({1 << 24: 150}, hosts="aabb")))
    assert ceilings(cli) == {1 << 24: (150, "nccl-tests (two)")}


def test_unnamed_machines_are_not_assumed(cli):
    cli("ingest", training(steps=2).save("job", hosts="", gpus=2), write(Path("one.log"), output(TIMES)))
    assert ceilings(cli) == {1 << 24: (None, "the traces do not name the group's machines")}
    assert 'add_metadata("host_name"' in cli("collectives").stdout
    assert cli.value("SELECT count(floor_us) FROM kernels WHERE run LIKE 'rank%'") == 0


@pytest.mark.parametrize(("devices", "machines"), [([0, 1, 2, 3], 1), ([0, 1, 0, 1], 2), ([0, 0, 1, 1], None)])
def test_the_ranks_devices_may_show_their_machines(cli, devices, machines):
    cli("ingest", training(steps=2).save("job", hosts="", devices=devices))
    assert cli.value("SELECT machines FROM collectives") == machines


def test_a_machine_may_hold_more_than_eight_ranks(cli):
    cli("ingest", training(size=9, steps=2).save("job", gpus=16))
    assert ceilings(cli)[1 << 24][1] == "data sheet (450 GB/s)"
    assert cli.value("SELECT count(floor_us) FROM kernels WHERE kind = 'collective'") == 9


def test_an_unnamed_test_is_identified_from_its_results_or_refused(cli):
    [row] = cli.load(write(Path("a.txt"), output({1 << 28: 1500}, program="")))
    assert row["label"] == "allreduce"
    unnamed = output({1 << 28: 1500}, program="", redop="none", factor=0.75)
    assert "line 5" in (error := cli.refuses("ingest", write(Path("b.txt"), unnamed))).replace(":5:", "line 5")
    assert "allgather or alltoall" in error
    assert cli.load(write(Path("alltoall.txt"), unnamed))[-1]["label"] == "alltoall"


def test_line_prefixes_log_noise_several_tests_and_a_truncated_line(cli):
    text = (
        output(TIMES) + "node:7:7 [0] NCCL INFO Connected\n" + output({4096: 9, 8192: 1234}, program="broadcast_perf")
    )
    text = "".join(f"0: {line}\r\n" for line in text[: text.rindex(" -1 1234") + 6].splitlines())
    write(Path("logs/slurm-1.out"), text)
    write(Path("logs/train.log"), "loss 0.1")
    result = cli("ingest", "logs")
    assert "1 rejected" in result.stderr
    assert "train.log" not in result.stderr
    assert [row["time_us"] for row in cli.sql("SELECT time_us FROM kernels ORDER BY id")] == [*TIMES.values(), 9]


def test_a_log_without_its_closing_lines_may_be_truncated(cli):
    whole = (ROOT / "tests/fixtures/faults/nccl-tests-binary-named-perf-mpi.log").read_text()
    assert "cut short" not in cli("ingest", write(Path("whole.log"), whole)).stderr
    assert "may be cut short" in cli("ingest", write(Path("cut.log"), whole[: whole.index("   268435456  ")])).stderr


@pytest.mark.parametrize(
    "tag",
    [
        "[1,0]<stdout>:",
        "[mpirun-node-4001@1,0][node:700]<stdout>: ",
        "[Sun Jan  3 04:00:00 2027][0]<stdout>: ",
        "Sun Jan  3 04:00:00 2027<stdout>:",
        " 0: ",
        "[0] ",
        "[default0]:",
        "node-a.example.org: 0: ",
        "node-a 0: ",
        "(worker1, rank=0, pid=700) ",
        "2027-01-03T04:00:00.123456789Z stdout F ",
        "[pod/test-0/main] ",
        "test-1  | ",
    ],
)
def test_each_launchers_line_tags(tag):
    text = "".join(f"{tag}{line}\n" for line in output(TIMES, hosts="aabb").splitlines())
    rows = read(write(Path("t.log"), text), ReadOptions()).measurements
    assert [row.times.time_us for row in rows] == list(TIMES.values())
    assert (rows[0].subject.gpu, rows[0].subject.shape[-23:]) == ("NVIDIA H100 80GB HBM3", "group_size=4 machines=2")
