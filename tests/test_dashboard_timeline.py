"""The timeline shows the step, the launches and the host's ranges that answer the question."""

from kperf.dashboard import scope
from kperf.dashboard.pages import timeline
from tests.support import CORPUS, needs_corpus, steps
from tests.test_dashboard_steps import asked, picture, position, slices


def marked_launches(cli, **params):
    shown = asked(cli, lambda connection: timeline.picture_of(connection, scope.resolve(connection, params), params))
    return sum(launch.is_marked for launch in slices(shown, "gpu", "stream"))


@needs_corpus
def test_the_replayed_step_is_the_one_that_gains(cli):
    cli("ingest", CORPUS / "faults/loader-stalls-every-fourth-step.json")
    shown = picture(cli, position(cli, "loader-workers"))
    assert shown.end_us - shown.begin_us == 35_027
    assert shown.replayed_us < 10_000


@needs_corpus
def test_only_recomputed_launches_are_highlighted_whatever_is_ticked(cli):
    cli("ingest", CORPUS / "scripts/finetune.json.gz")
    recomputation = str(position(cli, "store-activations"))
    assert marked_launches(cli, findings=recomputation) == 400  # of 1,886
    assert marked_launches(cli, findings="1,2", highlight=recomputation) == 400
    assert marked_launches(cli, findings="1,2", highlight="none") == 0


def test_outer_frames_give_way_to_what_the_host_did(cli):
    def build(trace, start):
        if not start:
            for depth in range(14):
                trace.frame(f"engine.py({depth}): outer", depth - 20, 5000 - depth)
        for depth in range(14):
            trace.frame(f"worker.py({depth}): wrapper", start + 10 + depth, start + 900 - depth)
        trace.frame("sampler.py(1): prepare", start + 30, start + 600)
        trace.op("aten::sort", start + 700, start + 750).kernel("sort", start + 720, start + 990, start + 710)

    cli("ingest", steps(build, 1000))
    shown = picture(cli)
    names = {span.name for span in slices(shown, "host", "thread") if span.kind in ("frame", "op")}
    assert names == {"worker.py(13): wrapper", "sampler.py(1): prepare", "aten::sort"}
    assert "sampler.py(1): prepare" in {gap.name for gap in slices(shown, "gpu", "idle")}


@needs_corpus
def test_every_op_of_a_vllm_step_with_python_stacks_is_drawn(cli):
    cli("ingest", CORPUS / "public/serving/vllm-rtx3090.json.gz")
    names = {span.name for span in slices(picture(cli), "host", "thread")}
    assert {"aten::sort", "aten::mm", "TopKTopPSampler_0"} <= names
    assert not any(name.endswith(": main") for name in names)
