"""Writes a made-up night of a kernel library: benchmark results, test results and meta.json."""

import json
from xml.sax.saxutils import quoteattr

COMMIT = "52dbc0865316ad4f722cb54631e0d2d0ba3e86c0"
CRASH = '<failure message="CUDA error: an illegal memory access"/>'
# The test function, op, workload, FLOPs, bytes and the subject's time in ms.
BENCHMARKS = (
    ("test_attention_bench", "FancyAttentionFwdOp", "small", 98_950_000_000, 45_024_000, 0.25),
    ("test_attention_bench", "FancyAttentionFwdOp", "large", 989_500_000_000, 450_240_000, 2.0),
    ("test_scan_bench", "FancyScanFwdOp", "long", 1_000_000, 450_240_000, 0.2),
)


def case(name, child="", **properties):
    listed = "".join(f"<property name={quoteattr(k)} value={quoteattr(str(v))} />" for k, v in properties.items())
    return f'<testcase classname="suite" name="{name}"><properties>{listed}</properties>{child}</testcase>\n'


def suite(*cases):
    return f"<testsuites><testsuite>\n{''.join(cases)}</testsuite></testsuites>\n"


def timings(impl, time_ms, flops, size):
    times = dict.fromkeys(("device_busy_ms", "latency_ms", "device_busy_p10_ms", "device_busy_p90_ms"), time_ms)
    metrics = times | {"n_samples": 50, "n_kernels": 1, "gap_ms": 0, "timing": "cupti", "flops": flops, "bytes": size}
    return {f"{impl}_{metric}": value for metric, value in metrics.items()}


def write_night(folder, date, *, scale=1.0, crashed=(), tests=None, meta=None):
    """A crashed workload records no properties, as with pytest. `meta` replaces the whole of meta.json."""
    folder.mkdir(parents=True, exist_ok=True)
    cases = []
    for function, op, workload, flops, size, time_ms in BENCHMARKS:
        name = f"{function}[{workload}-float16]"
        measured = timings("ours", time_ms * scale, flops, size) | timings("torch", 10 * time_ms, flops, size)
        cases.append(case(name, CRASH) if workload in crashed else case(name, op=op, **measured))
    (folder / "bench_results.xml").write_text(f"{suite(*cases)}<!-- {date} -->\n")
    (folder / "test_results.xml").write_text(suite(*(tests or [case("test_attention[a]", op="FancyAttentionFwdOp")])))
    described = {"commit": date.replace("-", "") + COMMIT[8:], "date": date, "gpu": "NVIDIA H200"}
    described |= {"environment": {"cuda": "13.2"}, "packages": {"torch": "2.13.0"}}
    (folder / "meta.json").write_text(json.dumps(described if meta is None else meta, indent=1))
    return folder
