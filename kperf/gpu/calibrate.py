"""Measures a GPU's ceilings.

Each is the best rate of any variant, because a ceiling that a kernel exceeds is useless.
"""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import tomli_w

from kperf.errors import KperfError
from kperf.gpu.profiler import profiler, require_gpu
from kperf.records import ReportedGpu
from kperf.roofline import identity
from kperf.roofline.hardware import Catalog, slug

Launch = Callable[[], Any]
_SAMPLES = 7
_PAUSE_S = 0.02  # before each sample, so that the GPU stays below its power limit
_LATENCY_SAMPLES = 300
_BUFFER_BYTES = 2 << 30
_FREE_MEMORY_DIVISOR = 5  # a buffer takes at most a fifth of the free memory, and three are allocated
_MIN_L2_MULTIPLE = 8  # smaller buffers would be served partly from L2
_PINNED_BYTES = 256 << 20
_BLOCKS = ((1024, 4), (4096, 8), (16384, 16))  # elements and warps per block
_LOW_PRECISIONS = ("int8", "fp8", "fp4")
# Low precisions run at twice the fp16 rate or more. A result below this factor is the library's limit, not the GPU's.
_MIN_LOW_PRECISION_SPEEDUP = 1.5
_INT_SCALE = 40  # spreads normally distributed values over the range of an 8-bit integer
_GEMMS = ((4096, 4096, 4096), (8192, 8192, 8192), (4224, 8192, 8192), (2048, 4096, 16384))


class Measured(NamedTuple):
    variant: str
    samples: list[float]  # in the ceiling's unit

    def describe(self) -> str:
        median = statistics.median(self.samples)
        spread = f"{min(self.samples):.4g} to {max(self.samples):.4g}"
        return f"{self.variant}: {spread}, median {median:.4g}, {len(self.samples)} samples"


def _best(results: list[Measured]) -> Measured:
    return max(results, key=lambda result: max(result.samples))


class _Bench:
    def __init__(self, torch: Any, probes: Any) -> None:
        self.torch = torch
        self.probes = probes
        self.device = torch.cuda.get_device_properties(torch.cuda.current_device())

    def rate(self, variant: str, amount: float, launch: Launch) -> Measured:
        """Measures short bursts after a pause.

        A kernel in a real step also runs before the power limit throttles it.
        """
        launch()
        samples = []
        for _ in range(_SAMPLES):
            self.torch.cuda.synchronize()
            time.sleep(_PAUSE_S)
            start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
            launch()  # the host gets ahead, so no launch gap is timed
            start.record()
            launch()
            launch()
            end.record()
            end.synchronize()
            samples.append(2 * amount / (start.elapsed_time(end) / 1e3))
        return Measured(variant, samples)

    def bandwidths(self) -> list[Measured]:
        """Returns the memory bandwidth of each access pattern, with the block size that suits it best."""
        free_bytes, _ = self.torch.cuda.mem_get_info()
        size_mib = min(_BUFFER_BYTES, free_bytes // _FREE_MEMORY_DIVISOR) >> 20
        size_bytes = size_mib << 20
        if size_bytes < _MIN_L2_MULTIPLE * self.device.L2_cache_size:
            raise KperfError("too little GPU memory is free for buffers far above the L2 cache; stop other programs")
        x, y, out = (self.torch.randn(size_bytes // 4, device="cuda") for _ in range(3))
        patterns = {"read": (1, x, out), "write": (1, out), "copy": (2, x, out), "triad": (3, x, y, out)}
        results = []
        for name, (passes, *buffers) in patterns.items():
            variants = []
            for block, warps in _BLOCKS:
                kernel = getattr(self.probes, name)[(x.numel() // block,)]
                launch = partial(kernel, *buffers, block, num_warps=warps)
                variants.append(self.rate(f"{name} of {size_mib} MiB", passes * size_bytes / 1e9, launch))
            results.append(_best(variants))
        return results

    def host_link(self) -> list[Measured]:
        """Measures pinned copies in each direction. A pageable copy goes through a staging buffer, and is slower."""
        torch = self.torch
        host = torch.zeros(_PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
        device = torch.zeros(_PINNED_BYTES, dtype=torch.uint8, device="cuda")
        return [
            self.rate(
                f"pinned copy of {_PINNED_BYTES >> 20} MiB {direction}",
                _PINNED_BYTES / 1e9,
                partial(target.copy_, source, non_blocking=True),
            )
            for direction, target, source in (("to the GPU", device, host), ("to the host", host, device))
        ]

    def fp32(self) -> Measured:
        blocks = 64 * self.device.multi_processor_count
        block = 2048
        rounds = 64
        unroll = 128
        x = self.torch.rand(blocks * block, device="cuda")
        launch = partial(self.probes.fma[(blocks,)], x, 0.999, 0.001, rounds, unroll, block, num_warps=8)
        return self.rate("chains of fused multiply-adds", 2 * x.numel() * rounds * unroll / 1e12, launch)

    def _gemm(self, precision: str, m: int, n: int, k: int, fill: Any) -> Launch:
        torch = self.torch
        a = fill(m, k, device="cuda")
        b = fill(n, k, device="cuda")
        if precision == "int8":
            return partial(torch._int_mm, (a * _INT_SCALE).to(torch.int8), (b * _INT_SCALE).to(torch.int8).T)
        if precision == "fp8":
            one = torch.ones((), device="cuda")
            a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
            return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        if precision == "fp4":
            a, b = (side[:, : k // 2].mul(_INT_SCALE).to(torch.uint8).view(torch.float4_e2m1fn_x2) for side in (a, b))
            scales = [torch.ones(rows * k // 16, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n)]
            return partial(torch._scaled_mm, a, b.T, *scales, out_dtype=torch.bfloat16)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32}[precision]
        return partial(torch.mm, a.to(dtype), b.to(dtype).T)

    def _best_gemm(self, precision: str, data: str, fill: Any) -> Measured:
        variants = [
            self.rate(f"{m}x{n}x{k} on {data}", 2 * m * n * k / 1e12, self._gemm(precision, m, n, k, fill))
            for m, n, k in _GEMMS
        ]
        return _best(variants)

    def gemms(self, notify: Callable[[str], None]) -> Iterator[tuple[str, list[Measured]]]:
        """Yields each precision's rate on random data and on zeros, which draw less power, as sparse activations do."""
        torch = self.torch
        torch.set_float32_matmul_precision("high")
        has_native_bf16 = torch.version.hip or self.device.major >= 8  # before Ampere, bf16 and tf32 are emulated
        for precision in ("fp16", *(("bf16", "tf32") if has_native_bf16 else ()), *_LOW_PRECISIONS):
            try:
                on_random_data = self._best_gemm(precision, "random data", torch.randn)
                on_zeros = self._best_gemm(precision, "zeros", torch.zeros)
            except (RuntimeError, ValueError, AttributeError, TypeError):
                notify(f"{precision}: not supported by this GPU or this PyTorch")
            else:
                yield precision, [on_random_data, on_zeros]

    def latency(self) -> Measured:
        """Times a minimal kernel with CUPTI, as traces do. CUDA events would add their own overhead."""
        torch = self.torch
        x, out = (torch.zeros(256, device="cuda") for _ in range(2))
        launch = partial(self.probes.copy[(1,)], x, out, 256)
        launch()
        with profiler(torch, activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(_LATENCY_SAMPLES):
                launch()
            torch.cuda.synchronize()
        times = [event.device_time for event in profile.events() if event.name == "copy" and event.device_time > 0]
        return Measured("a one-block copy of 1 KiB", times)

    def conditions(self) -> str:
        fields = "driver_version,clocks.sm,clocks.max.sm,clocks.mem,power.limit"
        command = ["nvidia-smi", f"--id=GPU-{self.device.uuid}", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            values = (
                subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
                .stdout.strip()
                .split(", ")
            )
            return "driver {}, SM clock {} of {}, memory clock {}, power limit {}".format(*values)
        except (OSError, IndexError, subprocess.SubprocessError):
            return "driver and clocks unknown"


def calibrate(name: str | None, device: int, notify: Callable[[str], None]) -> str:
    """Returns a hardware profile as TOML."""
    torch = require_gpu()
    try:
        from kperf.gpu import probes
    except ImportError as error:
        raise KperfError("this needs Triton: pip install triton") from error
    if device >= torch.cuda.device_count():
        raise KperfError(f"there is no device {device}; PyTorch sees {torch.cuda.device_count()}")
    torch.cuda.set_device(device)
    bench = _Bench(torch, probes)
    measured: dict[str, Any] = {}
    notes: dict[str, str] = {}

    def keep(key: str, results: list[Measured], pick: Callable[[list[float]], float] = max) -> None:
        measured[key] = float(f"{pick([sample for result in results for sample in result.samples]):.5g}")
        notes[key] = "; ".join(result.describe() for result in results)
        notify(f"{key} = {measured[key]:g}")

    keep("bandwidth_gbs", bench.bandwidths())
    try:
        keep("host_link_gbs", bench.host_link())
    except RuntimeError:
        notify("host_link_gbs: left out, since no host memory could be pinned")
    keep("fp32_tflops", [bench.fp32()])
    for precision, results in bench.gemms(notify):
        reached = max(_best(results).samples)
        if precision in _LOW_PRECISIONS and reached < _MIN_LOW_PRECISION_SPEEDUP * measured.get("fp16_tflops", 0):
            notify(
                f"{precision}: left out, since PyTorch reaches only {reached:.0f} TFLOP/s, "
                "which a tuned kernel would beat"
            )
        else:
            keep(f"{precision}_tflops", results)
    conditions = bench.conditions()
    if (latency := bench.latency()).samples:
        keep("latency_us", [latency], min)
    method = (
        f"kperf calibrate, the best sample, on {datetime.now(UTC):%Y-%m-%d}: {conditions}, PyTorch {torch.__version__}"
    )
    return _profile(name, bench.device, measured | {"method": method, "notes": notes})


def _profile(name: str | None, device: Any, measured: dict[str, Any]) -> str:
    """Returns the profile as TOML.

    Anything not measured, such as NVLink, comes from the bundled profile.
    """
    gpu = ReportedGpu(device.name).described(
        device.multi_processor_count, device.total_memory, device.major, device.minor
    )
    bundled = Catalog().find(gpu.name)
    names = [gpu.name] if gpu.name else []
    if not bundled and identity.is_vague(gpu.name) and len(fits := identity.fitting(gpu)) == 1:
        bundled = fits[0]
        names.insert(0, bundled.reported_names[0])  # the name that this GPU's runs are stored under
    profile: dict[str, Any] = {"like": bundled.name} if bundled else {}
    profile |= {"reported_names": names, "l2_mib": device.L2_cache_size / 2**20, "measured": measured}
    return tomli_w.dumps({"hardware": {name or f"{slug(names[0] if names else 'gpu')}-calibrated": profile}})
