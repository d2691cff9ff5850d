"""What leads a reader through the dashboard, without a browser: the demo's cases, links, segments, patches and axes."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from dash import dcc

from kperf.dashboard import address, app, ui
from kperf.dashboard.figures import labels, paired, ratios, style
from kperf.dashboard.pages import demo as demo_page
from kperf.dashboard.pages import experiments, overview
from kperf.db.store import Store
from kperf.present import step
from kperf.queries import advised
from kperf.queries.selection import current_runs
from kperf.site import svg
from kperf.site.axes import Axis
from tests.browser import on_one_engine
from tests.support import DEMO, h200, write
from tests.test_dashboard_steps import asked, parts

FINETUNE = Path(__file__).parents[1] / "benchmarks/programs/scripts/finetune.py"


def words(content):
    return "".join(part for part in parts(content) if isinstance(part, str))


def links(content):
    return [part for part in parts(content) if isinstance(part, dcc.Link)]


def served(cli, **options):
    return app.create_app(Store(cli.db), **options).server


@on_one_engine
def test_each_case_of_the_demo_shows_what_it_promises(demo):
    promised = [
        "Use CUDA graphs",
        "Segments of the capture",
        "atomicAdd",
        "Rank 2 is the straggler",
        "git apply",
        "Measured gain",
        "slower at norm-1-warp",
        "tileops against the best alternative",
    ]
    for case, text in zip(links(asked(demo, demo_page.layout, {}).content), promised, strict=True):
        path, _, search = case.href.partition("?")
        page = asked(demo, app._LAYOUTS[path], address.parse(search))
        assert text in words(page.content), case.href


def test_only_the_demo_starts_at_its_cases(cli):
    client = served(cli, is_demo=True).test_client()
    assert client.get("/").location == "./demo"
    assert client.get("/?run=legacy").status_code == 200
    assert served(cli).test_client().get("/").status_code == 200


def test_a_command_becomes_a_link_or_finds_the_temporary_database(cli):
    cli("ingest", h200("legacy.sqlite"))
    row_id = cli.value("SELECT min(id) FROM kernels")
    with served(cli, is_temporary=True).test_request_context():
        asked(cli, overview.layout, {})
        sentence = ui.prose(f"`kperf explain {row_id}` shows its floor; `kperf ranks` says why.")
        command = words(ui.prose("`kperf sites legacy`"))
    assert words(sentence) == "Its measurement shows its floor; the Ranks page says why."
    measurement, ranks = links(sentence)
    assert re.fullmatch(rf"/measurement\?id={row_id}&run=legacy&row=\w+", measurement.href)
    assert ranks.href == "/ranks"
    assert shlex.split(command) == ["kperf", "--db", str(Path(cli.db).absolute()), "sites", "legacy"]
    with served(cli).test_request_context():
        assert words(ui.prose("`kperf sites legacy`")) == "kperf sites legacy"
        assert words(ui.quoted("`kperf explain 1`")) == "kperf explain 1"


@on_one_engine
def test_a_whole_capture_is_shown_by_segment(demo):
    def segments(connection):
        [run] = [run for run in current_runs(connection) if run.name == "llama-cpp"]
        return step.segments(advised.run(connection, run.id).regimes[0])

    assert [(segment.title, segment.summary) for segment in asked(demo, segments)] == [
        ("decode", "75.44 ms: 15 steps of 4.38 ms, 9 % idle; 1 left out"),
        ("prefill", "1 step of 50.37 ms on the GPU"),
        ("start-up and the rest", "busy for 766.5 ms, not ranked"),
    ]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_git_applies_the_downloaded_patch(cli, line_end):
    record = json.loads((DEMO / "finetune-tried.json").read_text())
    *header, hunk = record["patch"].split("\n", 3)
    record["patch"] = "\n".join([*header, hunk.replace("\n", line_end)])
    cli("ingest", write(Path("tried.json"), json.dumps(record)))
    Path("finetune.py").write_bytes(FINETUNE.read_text().replace("\n", line_end).encode())
    patch = served(cli).test_client().get("/download/kperf.patch?name=tried").data
    subprocess.run([shutil.which("git"), "apply", "--whitespace=nowarn"], input=patch, check=True)
    assert "gradient_checkpointing=False" in Path("finetune.py").read_text()


def test_a_secret_in_a_patch_stays_masked_and_the_page_says_so(cli):
    secret = "hf_" + "aB3dE6" * 6
    record = json.loads((DEMO / "finetune-tried.json").read_text())
    record["patch"] = record["patch"].replace('"checkpoints"', f'hub_token="{secret}"')
    cli("ingest", write(Path("tried.json"), json.dumps(record)))
    download = served(cli).test_client().get("/download/kperf.patch?name=tried").text
    page = words(asked(cli, experiments.layout, {}).content)
    assert 'hub_token="***"' in download
    assert secret not in page
    assert "it may not apply" in page


def test_the_chosen_experiment_comes_first_and_shared_warnings_are_given_once(cli):
    times = {"old": {"k": 10}, "new": {"k": 8}}
    record = {
        "arms": {"old": "a", "new": "b"},
        "failures": ["new in round 4 crashed"],
        "notes": [f"{arm}: note {number}" for arm in times for number in range(6)],
        "screens": [{"name": "", "reference": "old", "processes": [{"order": list(times), "median_us": times}] * 3}],
    }
    cli("ingest", *(write(Path(f"{name}.json"), json.dumps(record | {"change": name})) for name in ("one", "two")))
    _, verdict_card, *_, list_card = asked(cli, experiments.layout, {"name": "one"}).content
    text = words(verdict_card)
    assert text.startswith("one")
    assert "new in round 4 crashed!old, new: note 05 more warnings" in text
    assert text.count("note") == 6
    [table] = [part for part in parts(list_card) if hasattr(part, "rowData")]
    assert [row["t"][:2] for row in table.rowData] == [["two", "1 faster"], ["one", "1 faster"]]


def test_long_settings_are_named_by_what_differs():
    settings = [f"fused_attention_forward batch=4 heads=32 head_dim=128 seq={size} triton" for size in (512, 1024)]
    cells = [{"params": setting, "arm": "a", "times": [20, 200], "median_us": 110} for setting in settings]
    assert paired.figure(cells, [])["layout"]["yaxis"]["ticktext"] == ["seq=512 ", "seq=1024 "]
    alike = [f"{'x' * 40}{number}{'y' * 40}" for number in range(2)]
    assert style.short_names(alike, 30) == alike


def labels_of(axis):
    return [label for _, label in Axis(axis, []).ticks()]


def test_log_axes_have_a_scale_of_real_values():
    assert labels_of(style.log_axis("µs", [20, 2000])) == ["20", "50", "100", "200", "500", "1,000", "2,000"]
    assert labels_of(style.log_axis("bytes", [1e5, 1e8], has_si_prefixes=True)) == ["100k", "1M", "10M", "100M"]
    row = {"id": 1, "op": "k", "workload": "w", "dtype": "f16", "best_other": "torch", "ratio_band": "ahead"}
    figure = ratios.figure([row | {"ratio": 1.1}, row | {"ratio": 1.6}])
    assert labels_of(figure["layout"]["yaxis"]) == ["0.8", "1", "1.2", "1.4", "1.6"]


def test_more_ops_than_names_fit_are_sorted_by_their_ratio():
    row = {"id": 1, "workload": "w", "dtype": "f16", "best_other": "torch", "ratio_band": "ahead"}
    figure = ratios.figure([row | {"op": f"op{number}", "ratio": 200 - number} for number in range(190)])
    axis = figure["layout"]["xaxis"]
    assert (axis["ticktext"], figure["data"][0]["y"][:2]) == ([], [11, 12])
    assert "190 ops" in str(axis["title"])
    assert "190 ops" in svg.draw(figure)


def test_a_label_that_makes_way_stays_on_its_rising_line():
    plot = labels.Labels([0, 4], [0, 4], 500)
    for x in range(2000, 10_000, 100):
        plot.keep_clear(x, x, 60)
    plot.label_line(9000, 9000, "memory floor", is_rising=True)
    [label] = plot.annotations
    assert label["x"] == pytest.approx(label["y"])
    assert label["x"] < 3.3
