from pathlib import Path

import pytest

from kperf.dashboard.figures import sweep
from kperf.db.store import Store
from kperf.present.implementations import sweep_title
from kperf.queries import implementations
from tests.support import CORPUS, DEMO, needs_corpus, read_csv, record, write

HEADER = "op,workload,shape,params,dtype,impl,time_ms\n"
TABLE = (
    HEADER
    + 'SumFwd,big,4096x4096,"dim=[0,1]",f32,ours,0.02\nSumFwd,big,4096x4096,"dim=[0,1]",f32,torch,1.5\nSumFwd,big,4096x4096,"dim=[0,1]",f32,other,0.021\n'
)


def spread(time_us):
    """Half the last printed digit: four decimals of a millisecond, or three significant digits below 0.01."""
    return 0.05 if time_us >= 10 else 0.005 if time_us >= 1 else 0.0005


@needs_corpus
def test_all_176_published_rows_are_reproduced_within_rounding(either):
    either("ingest", CORPUS / "tables/h200-reduction.csv", "--hardware", "h200", "--subject", "tileops")
    ours = {(row["op"], row["workload"], row["dtype"]): row for row in either.rows("impls")}
    expected = read_csv(CORPUS / "tables/h200-reduction.expected.csv")
    assert (len(ours), len(expected), either.value("SELECT count(*) FROM kernels")) == (176, 176, 710)
    for page in expected:
        row = ours[page["op"], page["workload"], page["dtype"]]
        own, rival = spread(row["time_us"]) / row["time_us"], spread(row["best_other_us"]) / row["best_other_us"]
        assert abs(row["ratio"] - float(page["ratio"])) <= 0.005 + 1.01 * row["ratio"] * (own + rival)
        assert abs(row["sol_pct"] - float(page["sol_pct"])) <= 0.5 + 1.01 * row["sol_pct"] * own
        assert row["tflops"] == pytest.approx(float(page["tflops"]), rel=0.005 + own)
        assert row["bound"].startswith(page["bound"])


@needs_corpus
def test_the_nightly_excerpt(cli):
    cli("ingest", CORPUS / "tables/h200-nightly-excerpt.xml", "--hardware", "h200")
    rows = cli.rows("impls")
    assert (len(rows), rows[0]["op"], rows[0]["subject"], rows[0]["ratio_band"]) == (
        5,
        "ArgmaxFwd",
        "tileops",
        "behind",
    )
    assert rows[0]["alternatives"] == pytest.approx({"flaggems": 3.84, "torch": 11.2, "torch-compile": 3.904})
    assert (rows[0]["ratio"], rows[0]["tflops"]) == pytest.approx((0.6818, 0.372364), abs=1e-4)


def test_bands_and_the_summary(cli, tmp_path):
    times = {"a": (0.02, "x", 0.021), "b": (0.016, "x", 0.0152), "c": (0.1, "x", 0.09), "d": (0.01, "x-ref", 9)}
    lines = [
        f"sum,{name},4096x4096,,f32,{impl},{time}\n"
        for name, (own, rival, other) in times.items()
        for impl, time in (("ours", own), (rival, other))
    ]
    cli("ingest", write(tmp_path / "t.csv", HEADER + "".join(lines)), "--hardware", "h200", "--subject", "OURS")
    assert [(row["ratio_band"], row["sol_band"]) for row in cli.rows("impls")] == [
        ("ahead", "below"),
        ("level", "at ceiling"),
        ("behind", "below"),
        ("not rated", "suspect"),
    ]
    [summary] = cli.rows("impls", "--summary")
    assert summary["geomean_ratio"] == pytest.approx((1.05 * 0.95 * 0.9) ** (1 / 3))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE + "Total,,,,,,1.541\n",
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "Nightly, 3 May\n\n" + TABLE.replace("\nSum", "\n,,,,,,\nSum"),
        TABLE.replace(HEADER, "Op, Workload, Shape, Params, DType, Impl, Time (ms)\n"),
        TABLE.replace(",", ";").replace("0;1", "0,1").replace(".", ","),
        TABLE.replace(",", "\t").replace("0\t1", "0,1"),
        TABLE.replace("time_ms", "time_us").replace("0.021", "21").replace("0.02", "20").replace("1.5", '"1,500.0"'),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(cli, tmp_path, text):
    rows = cli.load(write(tmp_path / "t.csv", text), "--hardware", "h200")
    assert [(row["impl"], row["time_us"], row["bytes"]) for row in rows] == [
        (impl, us, 4 * 4096**2 + 4) for impl, us in (("ours", 20), ("torch", 1500), ("other", 21))
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "op;impl;time_us\nsum;a;1,500\n",
            "t.csv:2: time_us is '1,500', where the mark may be for decimals or for thousands",
        ),
        ("op,impl,time\nsum,a,1\n", "t.csv:2: the file does not state the unit of time; pass --unit"),
        ("op,impl,took\nsum,a,1\n", "t.csv:1: no column names a time with its unit"),
        ("op,impl,time_us\nsum,a,1,5\n", "t.csv:2: has 4 fields, but the header has 3"),
        ("op,impl,time_us\nsum,a,1\nsum,b", "t.csv:3: has 2 fields, but the header has 3; is the file truncated?"),
        ("op,impl,time_us\nsum,a,fast\n", "t.csv:2: time_us is 'fast', which is not a number"),
        ("op,impl,time_us\nsum,a,0\n", "holds no usable times"),
        ("op,impl,time_us\nsum,a,1\n".replace("sum", "é").encode("latin-1"), "save it as UTF-8"),
        ("just some notes\n", "is in no format that kperf reads"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_safely_names_its_cause(cli, tmp_path, text, message):
    assert message in cli.refuses("ingest", write(tmp_path / "t.csv", text))


@pytest.mark.parametrize("time", ["0e-20", "-1", "NaN", "inf", ""])
def test_an_unsound_time_is_never_the_best(cli, tmp_path, time):
    assert "1 rejected" in cli("ingest", write(tmp_path / "t.csv", TABLE.replace("0.021", time))).stderr
    assert [(row["best_other"], row["ratio"]) for row in cli.rows("impls")] == [("torch", 75)]


def test_junit_rules(cli, tmp_path):
    def case(name, child="", **properties):
        listed = "".join(f'<property name="{key}" value="{value}"/>' for key, value in properties.items())
        return f'<testcase name="test[{name}-float16]"><properties>{listed}</properties>{child}</testcase>'

    ours = {"op": "NewOp", "a_device_busy_ms": 0.01, "a_bytes": 45024000, "a_timing": "cupti"}
    rivals = {
        "b_device_busy_ms": 0.02,
        "baseline_tag": "b",
        "baseline_device_busy_ms": 0.02,
        "c_device_busy_ms": 0.001,
        "c_no_ratio": "true",
    }
    cases = (
        case("x", **ours, **rivals, a_uncounted_copy_ms=0.03)
        + case("y", **ours | {"a_timing": "events"})
        + case("z", "<failure/>", **ours)
    )
    cli("ingest", write(tmp_path / "r.xml", f"<testsuites>{cases}</testsuites>"), "--hardware", "h200")
    assert [
        (r["op"], r["workload"], r["ratio"], r["sol_pct"], sorted(r["alternatives"])) for r in cli.rows("impls")
    ] == [
        ("New", "x", 2, 25, ["b", "c"]),
        ("New", "y", None, None, []),
    ]
    assert (
        cli.value("SELECT raw_text FROM measurement WHERE workload = 'y'")
        == case("y", **ours | {"a_timing": "events"}) + "\n"
    )


def test_letter_case_and_type_spelling_do_not_part_a_workloads_rivals(cli, tmp_path):
    text = 'op,workload,dtype,impl,time_us,bytes\nSum,Big\xa0one,f32,a,2.5,"1,024"\nSUM,big one,float32,b,5,1024\n'
    assert [row["bytes"] for row in cli.load(write(tmp_path / "t.csv", text))] == [1024, 1024]
    assert [row["ratio"] for row in cli.rows("impls")] == [2]


def test_the_workloads_that_a_subject_lacks_are_listed_and_a_report_gives_its_ratios(cli):
    cli("ingest", DEMO / "h200-reductions.csv", "--hardware", "h200", "--subject", "flaggems")
    missing = [row for row in cli.rows("impls") if row["ratio_band"] == "missing"]
    assert len(missing) == 36 and all(row["time_us"] is None and row["alternatives"] for row in missing)
    assert sum(row["workloads"] for row in cli.rows("impls", "--summary")) == 140
    assert "no time for 5 workloads: 5 of AminFwd." in cli("impls", "--op", "AminFwd").stdout
    report = cli("report", "--format", "markdown").stdout
    assert (
        report.index("flaggems is level in 10, behind in 130")
        < report.index("no time for 36")
        < report.index("geomean ratio")
    )
    assert "Most to recover" not in report


def sweeps_of(cli, run):
    with Store(cli.db).reading() as connection:
        return {sweep_title(each): each for each in implementations.sweeps(connection, run)}


def test_a_sweep_has_a_line_for_each_implementation_and_the_floor(demo):
    title, found = next(iter(sweeps_of(demo, "h200-reductions").items()))
    assert title == "SoftmaxFwd f16 against shape[1], at shape[0]=32768 dim=-1"
    lines = {(each["name"], each.get("yaxis")): each for each in sweep.figure(found)["data"]}
    assert [name for name, axis in lines if not axis] == [
        "tileops",
        "flaggems",
        "quack",
        "torch",
        "torch-compile",
        "floor",
    ]
    own, floor = lines["tileops", None], lines["floor", None]
    assert own["x"] == floor["x"] == [2**n for n in range(8, 17)]
    assert (own["y"][0], floor["y"][0]) == pytest.approx((9.92, 2 * 2 * 32768 * 256 / 4502.4e3), rel=1e-3)
    assert lines["tileops", "y2"]["y"][0] == pytest.approx(100 * floor["y"][0] / 9.92)


def test_a_sweep_follows_a_benchmarks_own_key_or_else_the_bytes(cli):
    def rows(label, workload, shape):
        return "".join(
            record(
                label=label,
                workload=workload.format(n=n),
                shape=shape.format(n=n),
                impl=impl,
                time_us=n,
                correct=impl != "bad",
            )
            for n in (512, 64)
            for impl in ("mine", "bad", "torch")
        )

    square = "op=gemm M={n} N={n} K={n} dtype=bf16"
    text = rows("own", "n={n}", square) + rows("named", "size-{n}", square) + rows("bare", "n={n}", "n={n}")
    cli("ingest", write(Path("b.toml"), text + rows("flat", "size-{n}", "")))
    found = sweeps_of(cli, "b")
    assert {title: sorted({row["size"] for row in each.rows}) for title, each in found.items()} == {
        "own against n": [64, 512],
        "bare against n": [64, 512],
        "named against bytes": [6 * 64**2, 6 * 512**2],
    }
    assert [each["name"] for each in sweep.figure(found["bare against n"])["data"]] == ["mine", "torch"]


def test_an_implementation_keeps_its_colour_and_variants_are_not_joined(cli):
    lines = [
        f"sum,w{n}{dim},{n}x4096,dim={dim},f16,{impl},{n / 1000}"
        for n in (64, 512)
        for dim in (0, -1)
        for impl in ("mine", "z")
    ]
    lines += [f"max,w{n},{n}x4096,dim=-1,f16,{impl},{n / 1000}" for n in (64, 512) for impl in ("mine", "a", "z")]
    table = write(Path("t.csv"), HEADER + "\n".join(lines).replace("sum,", "SumFwd,").replace("max,", "AmaxFwd,"))
    cli("ingest", table, "--hardware", "h200", "--subject", "mine")
    figures = {found.op: sweep.figure(found)["data"] for found in sweeps_of(cli, "t").values()}
    rivals = {
        op: [trace for trace in traces if trace["name"] == "z" and "xaxis" not in trace]
        for op, traces in figures.items()
    }
    assert len({trace["marker"]["color"] for traces in rivals.values() for trace in traces}) == 1
    assert [(trace["mode"], trace["y"]) for trace in rivals["SumFwd"]] == [("lines+markers", [64, 512])] * 2
