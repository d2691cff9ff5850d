"""What the pages about a step say and draw, without a browser."""

import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from dash import html
from dash.development.base_component import Component

from kperf.dashboard import cards, grid_filters, scope, ui
from kperf.dashboard.figures import labels, roofline
from kperf.dashboard.figures import timeline as figures
from kperf.dashboard.pages import kernels, measurement, overview, timeline, what_if
from kperf.dashboard.pages import roofline as roofline_page
from kperf.db.store import Store
from kperf.queries import answers, inventory
from kperf.queries.selection import Filter
from kperf.records import names, sample
from kperf.replay.edits import Edit
from kperf.replay.regime import RankSamples, Replay
from kperf.trace.builder import TraceBuilder
from kperf.trace.samples import series
from kperf.trace.tables import Symbol
from kperf.wording import duration
from tests.job_builder import training
from tests.nights import write_night
from tests.support import CORPUS, DEMO, PyTorch, h200, needs_corpus, record, steps, write


def asked(cli, question, *arguments):
    with Store(cli.db if "://" in cli.db else Path(cli.db)).reading() as connection:
        return question(connection, *arguments)


def parts(content):
    if isinstance(content, list | tuple):
        return [part for each in content for part in parts(each)]
    return [content, *parts(getattr(content, "children", None))] if isinstance(content, Component) else [content]


def text(cli, page, **params):
    return "".join(each for each in parts(asked(cli, page.layout, params).content) if isinstance(each, str))


def picture(cli, *positions, **where):
    return asked(cli, answers.timeline, Filter(**where), positions)


def slices(found, section, name=""):
    own = (track for track in found.tracks if track.section == section and track.name.startswith(name))
    return [each for track in own for each in track.slices]


def replayed_us(found):
    return max(each.start_us + each.time_us for each in slices(found, "replay")) - found.begin_us


def position(cli, remedy):
    return next(row["position"] for row in cli.rows("advise") if row["remedy"] == remedy)


def test_a_straggler_that_is_on_time_is_drawn_as_long_as_its_label(cli):
    cli("ingest", training({1: 1500}).save("job"))
    found = picture(cli, position(cli, "straggler"))
    assert found.replayed_us < found.end_us - found.begin_us - 1400
    assert 0.95 * found.replayed_us < replayed_us(found) <= found.replayed_us + 1e-6


@needs_corpus
@pytest.mark.parametrize(
    ("path", "remedy", "length_us"),
    [("ddp8-rank0.json.gz", "channels-last", 17_683), ("megatron-tp8", "straggler", 510_778)],
)
def test_public_steps_are_drawn_as_long_as_their_labels(cli, path, remedy, length_us):
    cli("ingest", CORPUS / "public/ranks" / path)
    found = picture(cli, position(cli, remedy))
    assert (found.replayed_us, replayed_us(found)) == pytest.approx((length_us, length_us), rel=0.002)


def test_a_removed_launch_leaves_its_streams_wait_behind(cli):

    def build(trace, now):
        trace.kernel("first", now + 10, now + 100, now + 1).call("cudaStreamWaitEvent", now + 4)
        trace.kernel("beside", now + 101, now + 600, now + 7, stream=8).call("cudaStreamWaitEvent", now + 10)
        trace.kernel("small", now + 601, now + 610, now + 13).kernel("last", now + 611, now + 998, now + 16)
        trace.call("cudaDeviceSynchronize", now + 20, now + 999)

    cli("ingest", steps(build, 1000))
    line = asked(cli, scope.resolve, {}).focus.regime.timeline
    replay = Replay([RankSamples(sample.unpack(line.samples), line.steps)])
    assert replay.mean_us([Edit({2: 0})], 0) == pytest.approx(990, abs=3)


def test_replayed_launches_have_their_new_time_and_colour(demo):
    tuned = picture(demo, 1, run="llama-cpp", regime="decode")
    looks = [look for look in figures.drawing(tuned)["looks"] if look["marked"]]
    assert {look["colour"] for look in looks} == {figures.SOL_BANDS[25][1], figures.SOL_BANDS[50][1]}
    assert any("A call would take 23." in look["lines"][1] and "SOL 72" in look["lines"][1] for look in looks)
    other_work = picture(demo, 1, run="bert-fp32")
    for each in (each for each in slices(other_work, "replay") if each.name.startswith("sm") and each.is_marked):
        assert other_work.rows[each.row].sol_pct is None
    assert figures.CHANGED[1] in {look["colour"] for look in figures.drawing(other_work)["looks"]}


def test_the_gpu_comes_first_and_a_gap_names_the_loader(cli):
    def build(trace, now):
        trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", now + 5, now + 700)
        trace.op("aten::stack", now + 50, now + 650).kernel("work", now + 712, now + 990, now + 705)

    cli("ingest", steps(build, 1000))
    found = picture(cli)
    assert found.tracks[0].section == "gpu"
    assert max(slices(found, "gpu", "idle"), key=lambda gap: gap.time_us).name.startswith("enumerate(DataLoader)")


def test_launches_are_named_by_what_tells_them_apart():
    kernels = [f"void cutlass::Kernel2<cutlass_80_gemm_{size}>(Params)" for size in (64, 128)]
    assert sorted(names.captions(kernels).values()) == ["cutlass_80_gemm_128", "cutlass_80_gemm_64"]


def test_a_launch_is_drawn_with_the_label_that_the_model_gave_it(demo):
    looks = figures.drawing(picture(demo, run="sampled"))["looks"]
    assert any(each["name"].startswith("nvjet") for each in looks if each.get("caption") == "lm_head")
    assert not any("caption" in each for each in figures.drawing(picture(demo, run="bert-fp32"))["looks"])


def test_sampled_bandwidth_adds_up_to_the_models_bytes_and_reaches_perfetto(demo):
    found = picture(demo, run="sampled").series["bandwidth"]
    assert np.diff(found.edges) @ found.values == pytest.approx(2.83e9, rel=0.03)
    events = json.loads(demo("timeline", "--run", "sampled").stdout)["traceEvents"]
    assert [each["args"]["GB/s"] for each in events if each["ph"] == "C"] == found.values


def test_the_memory_of_a_step_rises_to_its_peak(demo):
    found = picture(demo, run="memory").series["memory"]
    assert max(found.values) == pytest.approx(1_126_067_712, rel=1e-5)  # PyTorch's max_memory_allocated
    assert min(found.values) < 0.7e9


def test_memory_stays_in_use_until_it_is_released(cli):
    def build(trace, now):
        trace.kernel("work", now + 10, now + 990, now + 1)
        for at, total, change in ((100, 5000, 4000), (600, 1000, -4000)):
            memory = {"Total Allocated": total, "Bytes": change, "Device Type": 1, "Device Id": 0}
            trace.events.append({"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": now + at, "args": memory})

    cli("ingest", steps(build, 1000))
    found = picture(cli, run="made").series["memory"]
    assert dict(zip(np.diff(found.edges), found.values, strict=True))[500_000] == 5000


def test_a_long_series_is_reduced_and_keeps_its_peak():
    builder = TraceBuilder()
    builder.launch(Symbol("kernel", "one"), 0, 10, 1)
    time, size = np.append(np.arange(50_000), 900_000), np.full(50_001, 100)
    size[[777, 778]] = 9000  # an allocation, and its release
    found = series.memory(replace(builder.build("made"), allocated={0: (time, size)}), 0, 0, 10**6)
    assert (found.is_reduced, len(found.values), found.edges[-1]) == (True, series.MOST_POINTS, 10**6)
    assert [(place, value) for place, value in enumerate(found.values) if value != 100] == [(1, 9000)]


def test_the_overview_of_uneven_processes_says_what_advise_says(cli):
    cli("ingest", h200("two-process.sqlite"))
    said = text(cli, overview)
    assert "Step1.10 msmean of 22 steady steps; the median is 1.70 ms" in said
    assert "kernels and copies 913 µs 83 %" in said
    assert "22 steps of 1.10 ms, 17 % idle; 2 left out" in said
    assert "41 % like step" in said
    for line in cli("advise").stdout.splitlines():
        assert line in said or not line.startswith(("Left out", "2 ranks", "With no profiler"))


def test_a_regime_that_a_rank_lacks_gets_a_note_and_is_not_offered(cli):
    trace = PyTorch().kernel("left_over", 0, 5, 0)
    trace.events.pop(0)  # it was issued before the capture
    for now in (100, 200, 300):
        trace.range("ProfilerStep#1", now, now + 99).kernel("work", now + 10, now + 90, now + 2)
    cli("ingest", trace.save("one"))
    found = asked(cli, scope.resolve, {"regime": scope.NO_REGIME})
    assert found.selection.notes == ["Nothing here ran in (no regime), so ProfilerStep is shown."]
    [regimes] = [each.data for each in parts(found.pickers) if getattr(each, "label", "") == "Regime"]
    assert scope.NO_REGIME not in regimes


def test_most_to_recover_is_the_best_of_all_regimes_and_names_them(cli):
    places = [("a", "prefill", 9000, 10), ("b", "decode", 100, 60)]
    rows = [
        record(model=model, regime=regime, time_us=time_us, bytes=10**6, traced_share_pct=share)
        for model, regime, time_us, share in places
    ]
    cli("ingest", write(Path("m.toml"), "".join(rows)))
    page = asked(cli, kernels.layout, {"regime": "(all regimes)"})
    [table] = [each for each in parts(page.content) if getattr(each, "id", None) == {"grid": "top"}]
    assert [row["t"][:2] for row in table.rowData] == [["decode", "b"], ["prefill", "a"]]
    assert "largest part of the selection: a, prefill" in text(cli, overview, regime="(all regimes)")
    assert cli.value("SELECT max(record_hash) FROM kernels").upper() in "".join(row["s"] for row in table.rowData)


def test_an_address_says_what_it_has_lost(cli):
    cli("ingest", DEMO / "bert-fp32.json.gz")
    assert "names 1 row that the run no longer has" in text(cli, what_if, rows="r000000000")
    assert "The findings have changed" in text(cli, overview, findings="1", listed="none")
    assert "There is no plan gone" in text(cli, kernels, plan="gone")
    assert "no longer has this measurement" in text(cli, measurement, id="1", run="bert-fp32", row="r000000000")


@pytest.mark.parametrize(
    "params", [{"run": "legacy", "regime": "prefill"}, {"run": "gb10-glm"}, {"run": "memory"}, {"run": "forge"}]
)
def test_no_words_of_a_roofline_lie_on_others_or_on_points(demo, params):
    rows = asked(demo, scope.resolve, params).selection.rows
    for _, figure, _ in roofline.plots(rows, asked(demo, inventory.profiles_of, rows)):
        layout = figure["layout"]
        plot = labels.Labels(layout["xaxis"]["range"], layout["yaxis"]["range"], layout["height"])
        for trace in (trace for trace in figure["data"] if "marker" in trace):
            for point in zip(trace["x"], trace["y"], trace["marker"]["size"], strict=True):
                plot.keep_clear(*point)
        words = []
        for each in layout["annotations"]:
            x, y = plot.pixels(10 ** each["x"], 10 ** each["y"])
            words.append(labels.Box(x + each["xshift"], y + each["yshift"], 6.5 * len(each["text"]), 13))
        assert not any(one.touches(point) for one in words for point in plot.points)
        for trace in (trace for trace in figure["data"] if trace["mode"] == "markers+text"):
            named = zip(
                trace["x"], trace["y"], trace["marker"]["size"], trace["text"], trace["textposition"], strict=True
            )
            for x, y, size_px, text, position in named:
                x, y = plot.pixels(x, y)
                dx, dy = labels.text_offsets(size_px, 7 * len(text))[position]
                words.append(name := labels.Box(x + dx, y + dy, 7 * len(text), 13))
                nearest_px = min(name.distance_to(point.x, point.y) for point in plot.points)
                assert name.distance_to(x, y) <= nearest_px + 2, text
        for leader in (trace for trace in figure["data"] if trace["mode"] == "lines+text"):
            x, y = plot.pixels(leader["x"][1], leader["y"][1])
            dx, _ = labels.text_offsets(0, 7 * len(leader["text"][1]))[leader["textposition"][1]]
            words.append(labels.Box(x + dx, y, 7 * len(leader["text"][1]), 13))
        assert len(words) > 3
        assert not any(one.touches(other) for one, other in combinations(words, 2))


def test_a_roofline_sets_rivals_apart_and_says_if_it_leaves_them_out(cli, monkeypatch):
    cli("ingest", write_night(Path("night"), "2026-08-22"))

    def drawn():
        graphs = (each for each in parts(asked(cli, roofline_page.layout, {}).content) if hasattr(each, "figure"))
        traces = next(graphs).figure["data"]
        return {trace["name"]: len(trace["x"]) for trace in traces if "customdata" in trace}

    count = cli.value("SELECT count(*) FROM kernels WHERE impl = 'ours'")
    assert drawn() == {"rivals": count, "measurements": count}
    monkeypatch.setattr(roofline_page, "_MAX_RIVALS", 1)
    assert drawn() == {"measurements": count}
    assert f"Only ours is drawn, and not the {count} rows of its rivals." in text(cli, roofline_page)


def test_numbers_in_a_text_sort_as_numbers():
    rows = [{"lines": each} for each in ("121–134", "3–16", "18–31")]
    shown = grid_filters.as_shown("t", rows, ["lines"], {"sort-t": "lines:asc"})
    assert [row["lines"] for row in shown] == ["3–16", "18–31", "121–134"]


def test_a_duration_turns_to_milliseconds_where_an_estimate_does():
    assert list(map(duration, (999, 999.7, 62_182, 603_210))) == ["999 µs", "1.00 ms", "62.18 ms", "603.2 ms"]


def test_the_timeline_of_a_kernel_benchmark_says_that_its_harness_is_left_out(cli):
    cli("ingest", DEMO / "forge.sqlite")
    shown = text(cli, timeline)
    assert "The benchmark's kernels: " in shown
    assert "drawn back to back, without the harness's idle time" in shown


def test_kernel_names_in_findings_are_set_as_code(cli):
    cli("ingest", h200("legacy.sqlite"))
    params = {"regime": "prefill", "findings": "1"}
    params["id"] = str(cli.value("SELECT id FROM kernels WHERE regime = 'prefill' AND label = 'norm'"))
    for page in (overview, kernels, measurement, what_if, timeline):
        content = asked(cli, page.layout, params).content
        components = parts(content)
        components += parts([getattr(component, "label", None) for component in components])
        assert "norm" in [code.children for code in components if isinstance(code, html.Code)], page
        assert "`" not in repr(content), page
    cli("report", "--regime", "prefill", "-o", "report.html")
    assert "<h3>1. <code>norm</code> runs at" in Path("report.html").read_text(encoding="utf-8")


def test_markup_in_a_kernel_name_stays_text_inside_its_code(cli):
    name = "<b>[x](y)**"
    cli("ingest", write(Path("m.toml"), record(kernel=name, label=name, time_us=9000, bytes=10**6, traced_share_pct=9)))
    components = parts(asked(cli, overview.layout, {}).content)
    assert name in [code.children for code in components if isinstance(code, html.Code)]
    cli("report", "-o", "report.html")
    assert "<code>&lt;b&gt;[x](y)**</code>" in Path("report.html").read_text(encoding="utf-8")
    assert ui.prose("an odd ` stays") == ["an odd ` stays"]


def test_an_alternative_follows_its_finding():
    listed = [SimpleNamespace(position=1 + index, pointless_after=main) for index, main in enumerate((None, None, 1))]
    assert [finding.position for finding in cards.with_alternatives_grouped(listed)] == [1, 3, 2]


def test_a_finding_links_to_its_measurement_and_its_row_names_it(cli):
    cli("ingest", h200("legacy.sqlite"))
    params = {"regime": "prefill"}
    row_id = cli.value("SELECT id FROM kernels WHERE regime = 'prefill' AND label = 'norm'")
    links = [getattr(component, "href", "") for component in parts(asked(cli, overview.layout, params).content)]
    assert any(f"measurement?id={row_id}&" in link for link in links)
    components = parts(asked(cli, kernels.layout, params).content)
    [table] = [component for component in components if getattr(component, "id", None) == {"grid": "top"}]
    assert (table.columnDefs[-1]["colId"], table.rowData[0]["t"][-1]) == ("finding", "1")
