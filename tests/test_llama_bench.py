"""llama-bench's results in each of its formats, and their floors from the model's limit."""

import csv
import io
import json
import re
from pathlib import Path

import pytest

from kperf.errors import KperfError
from kperf.models import limit, model_config
from kperf.models.decoder import Load
from kperf.records import ReadOptions
from kperf.workflows.reading import read
from tests.support import CORPUS, DEMO, needs_corpus, write

GGUF = DEMO / "qwen3-8b.gguf.head"
H100 = "NVIDIA H100 80GB HBM3"
MARKDOWN = f"""ggml_cuda_init: found 1 CUDA devices:
  Device 0: {H100}, compute capability 9.0, VMM: yes
| model | size | params | backend | ngl | fa | test | t/s |
| ----- | ---: | -----: | ------- | --: | -: | ---: | --: |
| qwen3 8B | 4.68 GiB | 8.19 B | CUDA | 99 | 0 | pp512 | 10240.00 ± 10.00 |
| qwen3 8B | 4.68 GiB | 8.19 B | CUDA | 99 | 1 | pp64+tg16 @ d512 | 800.00 ± 100.00 |

build: abc1234 (1)
"""


def entry(n_prompt=0, n_gen=0, **fields):
    model = {
        "model_filename": "m.gguf",
        "model_type": "qwen3 8B",
        "model_size": 5021827072,
        "model_n_params": 8190735360,
    }
    settings = {"gpu_info": H100, "backends": "CUDA", "n_gpu_layers": -1, "n_prompt": n_prompt, "n_gen": n_gen}
    return model | settings | {"avg_ns": 900_000_000, "stddev_ns": 1000} | fields


def as_lines(*entries):
    return "".join(json.dumps(fields) + "\n" for fields in entries)


def as_csv(*entries):
    text = io.StringIO()
    writer = csv.DictWriter(text, entries[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(entries)
    return text.getvalue()


def as_array(*entries):
    return json.dumps(entries, indent=2)


def reading(text, **options):
    return read(write(Path("bench.txt"), text), ReadOptions.of(options))


def work_of(**fields):
    [work] = reading(as_lines(entry(**fields)), model_config=GGUF).work
    return work


def total(passes, kv_dtype="fp16"):
    model = model_config.read(GGUF, kv_dtype, 1)
    works = [limit.work(model, Load(1, tokens, length)) for tokens, length in passes]
    return sum(work.bytes for work in works), sum(sum(work.flops.values()) for work in works)


@pytest.mark.parametrize("log", ["", "ggml_cuda_init: found 1 CUDA devices:\n"])
@pytest.mark.parametrize("written", [as_csv, as_lines, as_array])
def test_each_format_gives_the_same_tests(written, log):
    entries = [entry(512, n_depth=0, flash_attn=0), entry(0, 128, n_depth=4096, flash_attn=0)]
    entries.append(entry(8, 4, n_depth=0, flash_attn=1))
    rows = reading(log + written(*entries)).measurements
    assert [(row.subject.label, row.subject.shape, row.subject.phase) for row in rows] == [
        ("pp512", "flash_attn=0", "prefill"),
        ("tg128 @ d4096", "flash_attn=0", "decode"),
        ("pp8+tg4", "flash_attn=1", ""),
    ]
    assert {(row.subject.gpu, row.subject.model, row.times.time_us) for row in rows} == {(H100, "qwen3 8B", 900_000)}


def test_repetitions_give_the_median_and_the_spread():
    [row] = reading(as_array(entry(0, 16, samples_ns=[90_000, 10_000, 20_000]))).measurements
    assert (row.times.time_us, row.times.calls, row.times.p10_us, row.times.p90_us) == (20, 3, 12, 76)


def test_the_markdown_table_gives_times_from_rates_and_the_gpu_from_the_log(cli):
    write(Path("logs/bench.md"), MARKDOWN + "\n| other | table |\n|---|---|\n| 1 | 2 |\n")
    assert "pp64+tg16 @ d512 at line 6. With `-o json`" in cli("ingest", "logs", "--model-config", GGUF).stderr
    rows = cli.sql("SELECT label, shape, time_us, hardware, floor_us > 0 AS has_floor FROM kernels ORDER BY id")
    assert [tuple(row.values()) for row in rows] == [
        ("pp512", "flash_attn=0", 50_000, "h100", 1),
        ("pp64+tg16 @ d512", "flash_attn=1", 100_000, "h100", 1),
    ]


@pytest.mark.parametrize(
    ("fields", "passes"),
    [
        ({"n_gen": 3, "n_depth": 1000}, [(1, 1001), (1, 1002), (1, 1003)]),
        ({"n_prompt": 1100}, [(512, 512), (512, 1024), (76, 1100)]),
        ({"n_prompt": 150, "n_batch": 100, "n_ubatch": 64}, [(64, 64), (36, 100), (50, 150)]),
        ({"n_prompt": 8, "n_gen": 2, "n_depth": 10}, [(8, 18), (1, 19), (1, 20)]),
    ],
)
def test_the_work_is_that_of_each_forward_pass(fields, passes):
    work = work_of(**fields)
    assert (work.bytes, work.flops) == total(passes)


def test_a_long_test_is_counted_a_little_low():
    exact_bytes, _ = total((1, length) for length in range(1, 601))
    assert 0.999 * exact_bytes < work_of(n_gen=600).bytes <= exact_bytes


def test_the_types_of_the_cache_count():
    """Qwen3-8B caches 36 × 8 × 128 keys per token, and as many values. q8_0 takes 34 bytes for 32 of them."""
    deep = {"n_gen": 1, "n_depth": 9999}
    saved = 10_000 * 36 * 8 * 128 * (2 - 34 / 32)
    plain = work_of(**deep).bytes
    assert plain - work_of(**deep, type_k="q8_0").bytes == pytest.approx(saved, rel=1e-3)
    assert plain - work_of(**deep, type_k="q8_0", type_v="q8_0").bytes == pytest.approx(2 * saved, rel=1e-3)


def test_a_floor_that_mixes_roofs_is_flagged_with_the_tighter_limit():
    result = reading(as_lines(entry(8192, 32, n_ubatch=2048)), model_config=GGUF)
    assert "pass by pass it needs" in result.work[0].assumption
    assert re.search(r"the limit is [\d.]+ ms for pp8192\+tg32 \(line 1\)", result.warnings[0])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"backends": "CPU", "gpu_info": ""}, "on the CPU"),
        ({"backends": "", "cuda": 0, "gpu_info": ""}, "on the CPU"),
        ({"n_gpu_layers": 0}, "on the CPU"),
        ({"devices": "none"}, "on the CPU"),
        ({"n_gpu_layers": 20}, "-ngl 20 keeps layers on the CPU"),
        ({"n_cpu_moe": 4}, "-ncmoe"),
        ({"no_kv_offload": True}, "-nkvo"),
        ({"tensor_buft_overrides": "exps=CPU"}, "-ot"),
        ({"fit_target": 1024}, "-fitt"),
        ({"gpu_info": f"{H100}, {H100}"}, "several GPUs"),
        ({"gpu_info": f"{H100}, {H100}", "tensor_split": "1.00/1.00"}, "several GPUs"),
        ({"backends": "CUDA,RPC"}, "several GPUs"),
        ({"type_k": "turbo3"}, "KV cache type turbo3"),
    ],
)
def test_no_floor_unless_one_gpu_does_all_the_work(fields, reason):
    work = work_of(n_gen=4, **fields)
    assert work.bytes is None
    assert reason in work.no_floor


@pytest.mark.parametrize(
    "choice", [{"devices": "CUDA1"}, {"split_mode": "none", "main_gpu": 1}, {"tensor_split": "0.00/1.00"}]
)
def test_one_gpu_of_several_may_be_chosen(choice):
    result = reading(as_lines(entry(0, 4, gpu_info=f"NVIDIA L4, {H100}", **choice)), model_config=GGUF)
    assert (result.measurements[0].subject.gpu, result.work[0].no_floor) == (H100, None)


def test_only_the_tests_of_the_described_model_get_floors():
    other = entry(0, 4, model_type="qwen3 8B Q8_0", model_size=8_700_000_000)
    with_draft_layers = entry(0, 8, model_filename="/models/qwen3-8b.gguf", model_size=5_200_000_000)
    works = reading(as_lines(entry(0, 4), other, with_draft_layers), model_config=GGUF).work
    assert [work.no_floor for work in works] == [None, "it ran another model than --model-config describes", None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (as_lines(entry(0, 4, model_n_params=8030261248)), "bench.txt:1: model_n_params is 8030261248, but"),
        (as_csv(entry(0, 4, model_size=8_700_000_000)), "bench.txt:2: model_size is 8700000000, but"),
        (MARKDOWN.replace("4.68", "4.36"), "model_size is 4.36 GiB, but"),
        (MARKDOWN[: MARKDOWN.index("0.00 ± 100")], "bench.txt:6: is not a whole row"),
        (as_array(entry(0, 4), entry(4))[:-40], "not valid JSON"),
        (as_lines(entry(-1, 4)), "n_prompt is '-1'"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(KperfError, match=re.escape(message)):
        reading(text, model_config=GGUF)


def test_a_test_is_not_advised_on_as_a_kernel(cli):
    path = write(Path("bench.csv"), as_csv(entry(512, flash_attn=0), entry(512, flash_attn=1, avg_ns=10**7)))
    assert "pass its GGUF file as --model-config" in cli("ingest", path).stdout
    first, _ = cli.load(path, "--model-config", GGUF, "--column", "impl=flash_attn")
    assert first["sol_pct"] == pytest.approx(100 * total([(512, 512)])[1] / 1979e6 / 900_000, rel=1e-3)
    assert [row["kind"] for row in cli.rows("advise")] == ["cannot_judge"]
    assert "llama-bench times whole forward passes" in cli("advise").stdout
    assert "ncu" not in cli("explain", first["id"]).stdout


@needs_corpus
def test_the_tools_own_files(cli):
    folder = CORPUS / "wild/llama"
    rows = cli.load(folder / "llama-bench.csv", "--model-config", folder / "llama-3b.gguf.head")
    assert [row["label"] for row in rows] == ["pp512", "tg32", "pp512", "tg32"]
    assert rows[1]["floor_us"] == pytest.approx(32 * 3414061056 / 3350e3, rel=0.01)
    assert "model_n_params" in cli.refuses("ingest", folder / "llama-bench.json", "--model-config", GGUF)
