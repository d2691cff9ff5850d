"""`kperf publish` keeps private things private, and destroys nothing."""

import json
import socket
from pathlib import Path

import pytest

import kperf
from kperf.site.privacy import Scrubber
from tests import nights
from tests.published import publish, words
from tests.support import CORPUS, DEMO, needs_corpus, record, write

PROCESSES = [{"order": ["a", "b"], "median_us": {"a": 1, "b": 2}}]


def everything(cli, *options):
    pages = publish(cli, *options)
    reports = (cli("report", "--format", format, *options).stdout.replace("\\", "") for format in ("html", "markdown"))
    return "\n".join([*pages, *pages.values(), *reports])


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("in /home/ann/work/train.py:17 and ~/x/y.cu", "in …/train.py:17 and …/y.cu"),
        ("cache=/home/ann, C:\\Users\\ann\\m.gguf", "cache=[path], …/m.gguf"),
        ("at site-packages/torch/nn/linear.py(12)", "at …/linear.py(12)"),
        ("Run A=1 python3 -m bench --data x. It won.", "Run [command]. It won."),
        ("with `./bench --n 3` or /opt/env/bin/python go.py fast", "with `[command]` or [command]"),
        ("on tiger, tiger.lab.example, gpu-node-7, a.corp.com and 10.1.2.3.", "on [host], [host], [host], [host] and [host]."),
        ("from ann@lion:/data/x/y.bin and bob@gpu3", "from [host]:…/y.bin and [host]"),
        ("box7_4242.1700000000.pt.trace", "[host].1700000000.pt.trace"),
        ("see http://ci:8080/j/3 or https://github.com/a/b/x.py", "see [link] or https://github.com/a/b/x.py"),
        ("so ```x = secret()``` and\n--- a/m.py\n+++ b/m.py\n+y", "so [code] and\n[code]"),
        ("nvidia/GLM-5.3 bf16/f32 at 4 GB/s, 14/14, M / N, </b>, tigers", None),
        ("void cub::k<float, (bool)1>(int*) in layers.0.local_attn makes -3 %", None),
        ("make the tiles wider, as python does; `ncu --set full` shows why", None),
    ],
)  # fmt: skip
def test_what_is_masked(text, published):
    assert Scrubber(["tiger.lab.example"]).text(text) == (published or text)


def test_an_experiment_publishes_its_prose_and_names_what_it_withholds(cli, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "tiger")
    document = {
        "change": "Wider tiles, measured on hidden0 with /hidden1/data/set.bin",
        "conclusion": "Slower on tiger.",
        "setup": {"hostname": "hidden0"},
        "command": "mybench hidden2",
        "patch": "int hidden3;",
        "failures": ["b in round 2 failed: hidden4"],
        "correctness": {"summary": "hidden5 exit=0"},
        "arms": {"a": "the control", "b": "bench --size hidden6", "c": {"env": "hidden7"}},
        "logs": [{"pod": "p", "log": "hidden8.log", "log_sha256": "a" * 64}],
        "processes": PROCESSES,
    }
    cli("ingest", write(Path("e.json"), json.dumps(document)), "--run", "/hidden9/runs/tiles")
    assert "Masked paths, host names, commands or code" in cli("publish", "site").stderr
    text = everything(cli)
    assert [number for number in range(10) if f"hidden{number}" in text] == []
    page = words(publish(cli)["tiles"])
    assert (
        "Change Wider tiles, measured on [host] with …/set.bin Conclusion Slower on [host]. Arm a the control" in page
    )
    assert "The record has 1 note on what failed" in page
    assert "code: command, patch, correctness, the arms' commands or settings, the text of its notes" in page
    private = everything(cli, "--include-private")
    assert [number for number in range(10) if f"hidden{number}" not in private] == []


def test_the_commands_of_ab_and_try_are_not_published(cli):
    out = "printf 'op,impl,gpu,time_us\\nk,x,NVIDIA H200,5\\n' > $KPERF_OUT/t.csv"
    cli("ab", "--arm", "old=true classified", "--arm", f"new={out}", "--rounds", 1, "--save", "nap")
    tried = (DEMO / "finetune-tried.json").read_text().replace("python finetune.py", "classified run")
    cli("ingest", write(Path("tried.json"), tried))
    text = everything(cli)
    assert "classified" not in text and "TrainingArguments" not in text and "KPERF_OUT" not in text
    assert "GPU NVIDIA H200" in words(publish(cli)["nap"])


def test_a_nights_messages_and_settings_are_not_published(cli, tmp_path):
    environment = {
        "cuda": "13.2",
        "hostname": "hidden0",
        "ip": "11.2.3.4",
        "image": "hidden1/runner:3",
        "cmd": "hidden2",
    }
    meta = {"commit": "abc", "date": "2026-08-01", "gpu": "NVIDIA H200", "environment": environment}
    failure = nights.case("test_scan[/hidden3/a.bin]", '<failure message="assert hidden4(x)"/>', op="FancyScanFwdOp")
    cli(
        "ingest",
        nights.write_night(Path("n"), "2026-08-01", crashed=["small"], tests=[failure], meta=meta),
        "--run",
        "hidden0-1",
    )
    text = everything(cli)
    private = ["hidden0", "hidden1", "hidden2", "hidden3", "hidden4", "11.2.3.4", "illegal memory", str(tmp_path)]
    assert [word for word in private if word in text] == []
    assert "cuda 13.2" in text and "assert hidden4(x)" in everything(cli, "--include-private")


def test_a_path_is_cut_in_titles_file_names_tables_and_plots(cli):
    cli(
        "ingest",
        write(Path("m.toml"), record(kernel="/hidden1/k.cu:3", model="/hidden2/Qwen3", bytes=10**6)),
        DEMO / "per-block-counts.json",
    )
    text = everything(cli)
    assert "hidden1" not in text and "hidden2" not in text
    assert "<title>…/k.cu:3" in publish(cli)["qwen3-on-h200"]


@needs_corpus
def test_the_real_experiments_lose_their_pods_and_nodes(cli):
    cli("ingest", CORPUS / "experiments")
    text = everything(cli)
    assert [word for word in ("afdep-v21-x", "waldorf", "gf49e9c", "--payload") if word in text] == []
    assert "per-CTA counts: each source CTA adds" in text


def test_only_its_own_site_is_replaced_and_added_files_stay(cli):
    cli("ingest", write(Path("a.toml"), record()), write(Path("b.toml"), record(time_us=5)))
    write(Path("mine/index.html"), "mine")
    assert "not a site that kperf wrote" in cli.refuses("publish", "mine")
    assert "is a file" in cli.refuses("publish", "a.toml")
    assert "the current directory is in it" in cli.refuses("publish", ".")
    assert contents("mine") == {"mine/index.html": b"mine"}

    assert "a-on-h200" in publish(cli)
    write(Path("site/CNAME"), "example.org")
    write(Path("site/.git/HEAD"), "ref")
    assert "Kept what kperf did not write: .git, CNAME." in cli("publish", "site", "--run", "b").stderr
    assert {path.name for path in Path("site").glob("*.html")} == {"index.html", "how-to-read-this.html"}
    assert (Path("site/CNAME").read_text(), Path("site/.git/HEAD").read_text()) == ("example.org", "ref")
    write(Path("site/a-on-h200.html"), "mine")
    assert "was not written by kperf" in cli.refuses("publish", "site")
    assert not list(Path().glob(".site*"))


@pytest.mark.parametrize(("method", "call"), [("write_text", 2), ("rename", 1), ("rename", 2), ("rename", 3)])
@pytest.mark.parametrize(("error", "code"), [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)])
def test_a_failure_leaves_the_old_site_whole(cli, monkeypatch, method, call, error, code):
    cli("ingest", write(Path("a.toml"), record()))
    assert kperf.Database(cli.db).publish("out/site") == Path("out/site/index.html")
    write(Path("out/site/CNAME"), "example.org")
    before = contents("out")
    original = getattr(Path, method)
    calls = iter(range(1, 100))

    def failing(*arguments, **options):
        if next(calls) == call:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(Path, method, failing)
    cli("publish", "out/site", "--title", "new", code=code)
    assert contents("out") == before
