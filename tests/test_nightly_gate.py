"""The gate with one run a commit: each row's baseline and noise come from its history."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import gate as simulation
from kperf.stats import from_history
from kperf.stats.difference import Rules
from tests.support import record, write

OPS = 12
IMPLS = ("mine", "torch", "cudnn")
QUIET = [100, 100.4, 99.7, 100.2, 99.8, 100.1]


def verdict(history, *new):
    [judged] = from_history.judge([history], [new], Rules())
    return judged.difference.verdict, round(judged.difference.base_us)


@pytest.mark.parametrize(
    ("history", "new", "expected"),
    [
        (QUIET, 100.3, ("same", 100)),
        (QUIET, 110, ("slower", 100)),
        (QUIET, 90, ("faster", 100)),
        ([100], 200, ("slower", 100)),
        ([100], 101, ("same", 100)),
        ([100], 107, ("unknown", 100)),
        ([*QUIET, 50, 50.1], 70, ("slower", 50)),
        ([*QUIET, 50], 70, ("slower", 50)),
        ([100, 50], 70, ("slower", 50)),
        ([*QUIET, 150], 120, ("slower", 100)),
        ([150, *QUIET], 120, ("slower", 100)),
        ([150, 100], 120, ("slower", 100)),
        ([*QUIET, 150], 100, ("same", 100)),
        ([*QUIET, 120], 120.2, ("same", 120)),
        ([*QUIET, 120, 120.1], 100, ("faster", 120)),
        ([100, 112, 91, 108, 95, 104, 88], 110, ("unknown", 99)),
    ],
)
def test_the_baseline_is_the_newest_level(history, new, expected):
    assert verdict(history, new) == expected


def test_a_doubling_among_thousands_of_rows_needs_only_one_earlier_run():
    judged = from_history.judge([[100]] * 3000, [[200]] + [[100.5]] * 2999, Rules())
    assert [row.difference.verdict for row in judged] == ["slower"] + ["same"] * 2999


TIMES = st.lists(st.sampled_from([1e-3, 1, 1.01, 1.5, 1e9]) | st.floats(0.9, 1.1), min_size=1, max_size=8)


@given(st.lists(st.tuples(TIMES, TIMES), min_size=1, max_size=5), st.sampled_from([0, 2]))
def test_any_history_gives_a_baseline_from_its_own_times(rows, min_change_pct):
    histories, new_times = zip(*rows, strict=True)
    all_judged = from_history.judge(histories, new_times, Rules(min_change_pct))
    for history, (difference, baseline, _) in zip(histories, all_judged, strict=True):
        assert baseline and min(history) * 0.999 <= difference.base_us <= max(history) * 1.001
        assert difference.low_pct <= difference.change_pct <= difference.high_pct


def test_the_simulated_gate_is_quiet_and_catches_regressions():
    false_alarms, (_, ten, twenty) = simulation.simulate("normal", nights=8)
    assert (false_alarms, ten >= 0.85, twenty >= 0.99) == (0, True, True)


def test_a_verdict_does_not_depend_on_the_unit_or_on_missing_nights():
    times_us = 100 * simulation.times_us(np.random.default_rng(1), "normal", rows=60)
    times_us[:5, -1] *= 1.3
    ragged = [row[index % 4 : -1].tolist() for index, row in enumerate(1000 * times_us)]
    for judged in (
        from_history.judge(times_us[:, :-1], times_us[:, -1:], Rules()),
        from_history.judge(ragged, 1000 * times_us[:, -1:], Rules()),
    ):
        assert [index for index, row in enumerate(judged) if row.difference.verdict == "slower"] == [0, 1, 2, 3, 4]


class Nights:
    """A kernel library's nightly benchmark, as JUnit files."""

    def __init__(self, cli, quiet=6, noise=0.004, ops=OPS, name="Op"):
        self.cli, self.noise, self.ops, self.name = cli, noise, ops, name
        self.rng = random.Random(0)
        self.count = 0
        for _ in range(quiet):
            self.add()

    def case(self, op, factor, has_crashed):
        body = '<failure message="illegal memory access"/>'
        if not has_crashed:
            values = {"op": f"{self.name}{op}"}
            for impl in IMPLS:
                values[f"{impl}_latency_ms"] = (op + 1) * factor(op, impl) * self.rng.gauss(1, self.noise)
            body = "".join(f'<property name="{name}" value="{value}"/>' for name, value in values.items())
            body = f"<properties>{body}</properties>"
        return f'<testcase classname="bench" name="test_op{op}[small]">{body}</testcase>'

    def add(self, factor=lambda op, impl: 1, crashed=(), commit=None, gpu="NVIDIA H200"):
        self.count += 1
        folder = Path(f"n{self.count}")
        cases = "".join(self.case(op, factor, op in crashed) for op in range(self.ops))
        write(folder / "bench.xml", f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
        meta = {"commit": commit or f"c{self.count}", "date": f"2026-03-{self.count:02}", "gpu": gpu}
        write(folder / "meta.json", json.dumps(meta))
        self.cli("ingest", folder)
        return self


def slower(*keys, by=1.15):
    """A key is an implementation, or that with the number of an op."""
    return lambda op, impl: by if impl in keys or (impl, op) in keys else 1


def lead(cli, code):
    return cli("check", code=code).stdout.partition("\n\n")[0].splitlines()[2:]


def test_a_night_fails_on_just_the_rows_that_are_slower(either):
    nights = Nights(either)
    assert lead(either, 0) == ["No row is slower than its noise explains."]
    nights.add(slower(("mine", 3)))
    [failure] = lead(either, 1)
    assert failure.startswith("Op3 (mine, small) is 1") and failure.endswith("% slower.")
    assert [row["step"] for row in either.rows("history", "Op3") if row["step"]] == ["unconfirmed"]
    assert "That is unconfirmed" in either("history", "Op3").stdout
    nights.add(slower(("mine", 3)))
    _, note = lead(either, 0)
    assert note.startswith("Op3 (mine, small) is still 1")
    assert [(row["commit_sha"], row["step"]) for row in either.rows("history", "Op3") if row["step"]] == [
        ("c7", "unconfirmed")
    ]
    nights.add(slower(("mine", 3)))
    assert [(row["commit_sha"], row["step"]) for row in either.rows("history", "Op3") if row["step"]] == [
        ("c7", "slower")
    ]


@pytest.mark.parametrize(
    ("factor", "code", "said"),
    [
        (slower("torch"), 0, "The rival torch is slower in 12 rows"),
        (slower("torch", "cudnn"), 0, "Nearly all rivals are slower"),
        (slower(*IMPLS), 3, "That points at the machine"),
        (slower("mine"), 1, "(mine, small) is 1"),
        (lambda op, impl: 1.6 if (op, impl) == (2, "mine") else 1.15, 1, "Op2 (mine, small) is "),
    ],
    ids=["one rival", "all rivals", "the machine", "the whole subject", "more than the machine"],
)
def test_only_the_subject_is_gated(cli, factor, code, said):
    Nights(cli).add(factor)
    assert said in "\n".join(lead(cli, code))


@pytest.mark.parametrize("crashed", [[0], range(OPS)], ids=["one op", "every op"])
def test_a_crash_fails_the_gate(cli, crashed):
    Nights(cli, quiet=2).add(crashed=crashed)
    assert lead(cli, 1)[0] == "Op0 crashed in 1 benchmark: test_op0[small] (illegal memory access)."
    assert json.loads(cli("check", "--format", "summary", code=1).stdout)["verdict"] == "fail"


def test_mostly_undecided_rows_do_not_pass(cli):
    Nights(cli, quiet=8, noise=0.08)
    assert "12 of 12 rows could not be judged" in lead(cli, 3)[-1]


def test_two_nights_of_one_commit_are_two_nights(cli):
    Nights(cli).add(slower(("mine", 0)), commit="c6")
    assert len(lead(cli, 1)) == 1
    assert {row["new_runs"] for row in cli.rows("compare", "--base", "c5", "--new", "c6")} == {2}


def test_each_gpu_of_a_commit_is_judged_apart(cli):
    for commit, times_us in (("a", (10, 30)), ("b", (10.1, 60))):
        for gpu, time_us in zip(("h200", "a100-80gb-pcie"), times_us, strict=True):
            table = write(Path(f"{commit}-{gpu}.csv"), f"op,shape,impl,time_us\nsum,8x8,mine,{time_us}\n")
            cli("ingest", table, "--commit", commit, "--hardware", gpu)
    [failure] = lead(cli, 1)
    assert "in a100" in failure and failure.endswith("100.0 % slower.")


@pytest.mark.parametrize(("time_us", "code"), [(200, 1), (100.5, 0), (106, 3)])
def test_a_record_with_one_value_a_kernel_gets_a_verdict(cli, time_us, code):
    for commit, value in (("a", 100), ("b", time_us)):
        cli("ingest", write(Path("measurements.toml"), record(time_us=value)), "--commit", commit)
    budgets = write(Path("budgets.toml"), '[[budget]]\nlabel = "k"\nmax_time_us = 500\n')
    assert cli("check", "--budgets", budgets, code=code).exit_code == code


@pytest.mark.parametrize(
    "commits",
    [[[100] * 5, [50] * 5, [70] * 5], [[160, 100, 100, 100, 100], [120] * 5], [[100, 100, 160], [120] * 3]],
    ids=["after a speed-up", "a cold first run", "a cold last run"],
)
def test_repeats_are_compared_with_one_level(cli, commits):
    for commit, times_us in enumerate(commits):
        for run, time_us in enumerate(times_us):
            path = write(Path(f"c{commit}-{run}.toml"), record(time_us=time_us + run / 20))
            cli("ingest", path, "--commit", f"commit{commit}")
    [row] = cli.rows("check", code=1)
    assert row["base_us"] == pytest.approx(min(commits[-2]), rel=0.01)


@pytest.mark.parametrize("name", ["Op", "Op" * 1500])
def test_the_comment_fits_on_github(cli, name):
    Nights(cli, quiet=1, ops=150, name=name).add(slower("mine", by=3))
    cli("check", "--markdown", "comment.md", code=1)
    comment = Path("comment.md").read_text()
    assert len(comment) < 65_000
    assert "more failures" in comment and "150 slower" in comment
