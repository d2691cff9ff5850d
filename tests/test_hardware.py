import json
import sqlite3
from contextlib import closing

import pytest

from kperf.records import ReportedGpu
from kperf.roofline import hardware, identity
from tests.support import CORPUS, DEMO, Export, PyTorch, needs_corpus, record, write

GIB = 2**30


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("Tesla T4", "t4"),
        ("Tesla V100-SXM2-32GB", "v100-sxm2-32gb"),
        ("Tesla V100-PCIE-16GB", "v100-pcie-16gb"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA A10G", "a10g"),
        ("A100-SXM4-40GB", "a100-sxm4-40gb"),
        ("NVIDIA A100-PG509-200", "a100-sxm4-40gb"),
        ("NVIDIA A800-SXM4-80GB", "a800-sxm4-80gb"),
        ("GeForce RTX 3090", "rtx-3090"),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA H100", "h100-94gb"),
        ("H100", "h100"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA H800 NVL", None),
        ("NVIDIA A100", None),
        ("NVIDIA H20-3e", "h20-3e"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("AMD Instinct MI350X", "mi350x"),
        ("Radeon 8060S Graphics", "strix-halo"),
        ("AMD Radeon(TM) 8060S Graphics", "strix-halo"),
        ("AMD Radeon 8050S Graphics", None),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("AMD Instinct MI250X / MI250", "mi250x"),
        ("AMD Instinct MI300X OAM", "mi300x"),
        ("AMD Instinct Mi325X VF", "mi325x"),
        ("AMD Radeon Graphics", None),
    ],
)
def test_the_names_that_drivers_report(reported, name):
    assert hardware.Catalog().find(reported) == hardware.bundled().get(name)


@pytest.mark.parametrize("profile", hardware.bundled().values(), ids=lambda profile: profile.name)
def test_every_figure_has_a_source_and_a_plausible_size(profile):
    assert all(ceiling.note for ceiling in profile.ceilings.values())
    assert all(hardware.Catalog().find(name) is profile for name in profile.reported_names)
    value = {name: ceiling.datasheet or ceiling.value for name, ceiling in profile.ceilings.items()}
    # A figure with sparsity, or for both directions or both dies, would break one of these orders.
    peaks = [value[name] for name in ("fp32", "tf32", "bf16", "fp16", "fp8", "fp4") if name in value]
    assert peaks == sorted(peaks)
    assert value.get("int8", 0) <= 2.03 * profile.ceiling("fp16").value
    assert value.get("fp64", 0) <= 1.01 * value["fp32"]
    links = [value[name] for name in ("host_link", "gpu_link", "bandwidth") if name in value]
    assert links == sorted(links)


def test_only_these_figures_are_missing():
    def lacking(ceiling):
        return {name for name, profile in hardware.bundled().items() if ceiling not in profile.ceilings}

    assert lacking("fp64") == {"gb10", "h800", "h800-pcie", "h20", "h20-3e", "strix-halo"}
    assert {name.partition("-")[0] for name in lacking("int8")} == {"gb10", "v100", "v100s"}
    assert lacking("host_link") == {"gb10", "mi300a", "strix-halo"}
    assert lacking("gpu_link") == {"gb10", "mi300a", "mi350x", "mi355x", "strix-halo"}
    assert all(profile.l2_bytes for profile in hardware.bundled().values())
    assert set(hardware.bundled()) == set(identity.devices())


@pytest.mark.parametrize(
    ("name", "ceiling", "value"),
    [
        ("l40", "fp16", 181.05),
        ("h100", "bandwidth", 3350),
        ("h100-94gb", "bandwidth", 2400),
        ("h100-pcie", "gpu_link", 300),
        ("h100-nvl", "gpu_link", 300),
        ("h200-nvl", "gpu_link", 450),
        ("b300", "bandwidth", 7700),
        ("mi350x", "bf16", 2309.6),
        ("strix-halo", "bandwidth", 256),
        ("strix-halo", "fp16", 59.4),
    ],
)
def test_figures_that_are_easily_mistaken(name, ceiling, value):
    assert hardware.bundled()[name].ceiling(ceiling).value == value


def test_only_geforce_cards_are_faster_in_fp16_than_in_bf16():
    for profile in hardware.bundled().values():
        ratio = profile.ceiling("fp16").value / profile.ceiling("bf16").value
        assert ratio == pytest.approx(2 if "GeForce" in profile.reported_names[0] else 1, rel=0.01), profile.name


@pytest.mark.parametrize("name", identity.devices())
def test_the_peaks_agree_with_the_number_of_sms(name):
    profile, device = hardware.bundled()[name], identity.devices()[name]
    narrow = device.capability in ("7.0", "7.5", "8.0")
    ghz = profile.ceiling("fp32").value * 1e3 / device.sms / (128 if narrow else 256)
    assert 1.35 < ghz < 2.95


def test_the_list_shows_peaks_links_and_the_last_level_cache(cli):
    rows = {row["hardware"]: row for row in cli.rows("hardware")}
    keys = ("fp64_tflops", "int8_tflops", "host_link_gbs", "gpu_link_gbs", "l2_mib", "llc_mib")
    assert [rows["mi300x"][key] for key in keys] == [163.4, 2614.9, 64, 448, 32, 256]
    assert [rows["h100"][key] for key in keys] == [67, 1979, 64, 450, 50, 50]
    assert (rows["rtx-4090"]["bf16_tflops"], rows["rtx-4090"]["fp16_tflops"]) == (165.2, 330.3)


def test_the_name_of_a_family_lists_its_members(cli):
    error = cli.refuses("ingest", DEMO / "fused.sqlite", "--hardware", "A100")
    assert error.endswith("choose from a100-sxm4-40gb, a100-pcie-40gb, a100-sxm4-80gb, a100-80gb-pcie\n")


def test_a_profile_may_name_its_sources(cli, tmp_path):
    text = '[source]\nsheet = "page 3"\n[hardware.x]\ndatasheet = [{ source = "sheet", bandwidth_gbs = 9 }]\n'
    cli("hardware", "add", write(tmp_path / "gpu.toml", text))
    assert [row["note"] for row in cli.rows("hardware", "show", "x")] == ["page 3"]
    mistyped = write(tmp_path / "gpu.toml", text.replace('"sheet"', '"shet"'))
    assert "did you mean 'sheet'" in cli.refuses("hardware", "add", mistyped)


def trace(name, *devices):
    """Returns a trace with one kernel on each device. A device is given as its SMs, GiB of memory and capability."""
    path = PyTorch().range("c bytes=5300000", 0, 10).kernel("k", 5, 15, 1).save("t")
    document = json.loads(path.read_text())
    kernel = document["traceEvents"].pop()
    document["deviceProperties"] = []
    for index, (sms, gib, major, minor) in enumerate(devices):
        figures = {"numSms": sms, "totalGlobalMem": round(gib * GIB), "computeMajor": major, "computeMinor": minor}
        document["deviceProperties"].append({"id": index, "name": name, **figures})
        document["traceEvents"].append(kernel | {"args": kernel["args"] | {"device": index}})
    return write(path, json.dumps(document))


@pytest.mark.parametrize(
    ("name", "devices", "expected", "said"),
    [
        ("", [(304, 191.98, 9, 4)], "mi300x", "(304 SMs, 192 GiB, capability 9.4). Only the profile mi300x fits"),
        ("", [(304, 191.98, 9, 4), (304, 191.9, 9, 4)], "mi300x", "Only the profile mi300x fits"),
        ("AMD Radeon Graphics", [(304, 255.98, 9, 4)], "mi325x", "only 'AMD Radeon Graphics'"),
        ("NVIDIA Graphics Device", [(40, 14.6, 7, 5)], "t4", "Only the profile t4 fits"),
        ("", [(132, 79.2, 9, 0)], None, "pass --hardware with one of h100, h800."),
        ("", [(256, 287.98, 9, 5)], None, "pass --hardware with one of mi350x, mi355x."),
        ("AMD Radeon Graphics", [(20, 102.4, 11, 5)], "strix-halo", "Only the profile strix-halo fits"),
        ("AMD Radeon Graphics", [(40, 15, 11, 5)], "strix-halo", "Only the profile strix-halo fits"),
        ("", [(152, 184.3, 10, 0)], "gb200", "Only the profile gb200 fits"),
        ("", [(38, 24, 9, 4)], None, "no profile fits"),
        ("", [(304, 192, 9, 4), (304, 256, 9, 4)], None, "Its GPUs differ"),
    ],
)
def test_a_gpu_without_a_name_is_identified_by_its_sms_and_memory(cli, name, devices, expected, said):
    cli("ingest", trace(name, *devices))
    assert {row["hardware"] for row in cli.rows("table")} == {expected}
    assert any(said in row["warning"] for row in cli.sql("SELECT warning FROM run_warning"))
    if not expected:
        assert cli.value("SELECT DISTINCT floor_note FROM kernels") == "the file does not name its GPU; pass --hardware"


def warnings(cli):
    return " ".join(row["warning"] for row in cli.sql("SELECT warning FROM run_warning"))


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("NVIDIA H100", (132, 93, 9, 0), "h100-94gb"),
        ("NVIDIA B300 SXM6 AC", (148, 267.7, 10, 3), "b300"),
        ("NVIDIA GB300", (152, 276.6, 10, 3), "gb300"),
        ("NVIDIA GB10", (48, 119.7, 12, 1), "gb10"),
        ("Radeon 8060S Graphics", (20, 62.5, 11, 5), "strix-halo"),
    ],
)
def test_sizes_that_agree_with_the_name_give_no_warning(cli, name, device, expected):
    assert {row["hardware"] for row in cli.load(trace(name, device))} == {expected}
    assert "--hardware" not in warnings(cli)


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("NVIDIA H100", (132, 79.2, 9, 0), "h100"),
        ("NVIDIA H100", (114, 79.2, 9, 0), "h100-pcie"),
        ("NVIDIA H20", (78, 139.8, 9, 0), "h20-3e"),
        ("NVIDIA GH200 480GB", (132, 142.5, 9, 0), "gh200-144gb"),
        ("AMD Instinct MI250X/MI250", (104, 64, 9, 0), "mi210"),
    ],
)
def test_sizes_that_contradict_the_name_choose_the_profile(cli, name, device, expected):
    assert {row["hardware"] for row in cli.load(trace(name, device))} == {expected}
    assert f"Only the profile {expected} fits" in warnings(cli)


@pytest.mark.parametrize(
    ("name", "devices", "said"),
    [
        ("NVIDIA H200", [(16, 16, 9, 0)], "it has 16 SMs, 16 GiB where the profile h200 has 132 SMs, 141 GiB"),
        ("AMD Instinct MI300X", [(38, 192, 9, 4)], "no profile fits; pass --hardware"),
        ("NVIDIA H200", [(132, 79.2, 9, 0)], "pass --hardware with one of h100, h800."),
        ("NVIDIA H200", [(132, 139.8, 9, 0), (16, 16, 9, 0)], "Its GPUs differ"),
    ],
)
def test_a_mig_slice_gets_no_floors_from_the_whole_gpu(cli, name, devices, said):
    assert {row["floor_us"] for row in cli.load(trace(name, *devices))} == {None}
    assert said in warnings(cli)


def test_a_mig_slice_can_have_its_own_profile(cli, tmp_path):
    mine = '[hardware.slice]\nreported_names = ["NVIDIA H200 (16 SMs, 16 GiB)"]\nbandwidth_gbs = 530\n'
    cli("hardware", "add", write(tmp_path / "gpu.toml", mine))
    [row] = cli.load(trace("NVIDIA H200", (16, 16, 9, 0)))
    assert (row["hardware"], row["floor_us"]) == ("slice", 10)
    assert "--hardware" not in warnings(cli)


@pytest.mark.parametrize(
    ("device", "chosen", "warned"),
    [((132, 93, 9, 0), "h100", True), ((132, 79.2, 9, 0), "h100", False), ((16, 11, 9, 0), "h100-pcie", False)],
)
def test_the_users_choice_is_compared_with_the_figures(cli, device, chosen, warned):
    cli("ingest", trace("NVIDIA H100", device), "--hardware", chosen)
    assert {row["hardware"] for row in cli.rows("table")} == {chosen}
    assert ("names another GPU" in warnings(cli)) == warned


def test_a_real_name_and_the_users_choice_are_not_overruled(cli, tmp_path):
    assert identity.fitting(ReportedGpu("", sms=80, memory_bytes=24 * GIB, capability="8.6"))
    assert cli.load(trace("NVIDIA RTX A5500", (80, 24, 8, 6)))[-1]["hardware"] == "rtx-a5500"
    assert "fits" not in cli("ingest", trace("", (304, 192, 9, 4)), "--hardware", "mi325x").output
    mine = '[hardware.mine]\nreported_names = ["AMD Radeon Graphics"]\nbandwidth_gbs = 400\n'
    cli("hardware", "add", write(tmp_path / "gpu.toml", mine))
    assert cli.load(trace("AMD Radeon Graphics", (304, 192, 9, 4)))[-1]["hardware"] == "mine"


def test_an_nsys_exports_gpu_is_identified_by_its_sizes_too(cli, tmp_path):
    path = Export("NVIDIA Graphics Device").sequence("k").save(tmp_path / "t.sqlite")
    figures = {"smCount": 148, "totalMemory": 178 * GIB, "computeMajor": 10, "computeMinor": 0}
    with closing(sqlite3.connect(path)) as db, db:
        for column, value in figures.items():
            db.execute(f"alter table TARGET_INFO_GPU add {column} default {value}")
    assert [row["hardware"] for row in cli.load(path)] == ["b200"]
    assert {row["source"] for row in cli.rows("hardware")} == {"bundled"}


def test_a_bundled_profile_replaces_one_built_from_a_file(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.delitem(hardware.bundled(), "mi355x")  # the last, so the order survives
        path = Export("AMD Instinct MI355X").sequence(("c bytes=8000000", "k")).save(tmp_path / "t.sqlite")
        assert [row["floor_us"] for row in cli.load(path)] == [16]
    assert cli.load(write(tmp_path / "m.toml", record()))[0]["floor_us"] == 1


@needs_corpus
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("serving/vllm-decode", "mi300x"),
        ("kineto/mi250-train", "mi210"),
        ("kineto/a100-triton", "a100-sxm4-40gb"),
        ("serving/vllm-rtx3090", "rtx-3090"),
        ("kineto/mi300x-qwen-0.5b", "mi300x"),
    ],
)
def test_public_traces_find_their_profile(cli, file, name):
    assert {row["hardware"] for row in cli.load(CORPUS / f"public/{file}.json.gz")} == {name}
