"""Walks back from a call's outputs through its ops, and adds up the bytes and FLOPs that the outputs depend on."""

from collections import Counter
from typing import Any

from kperf.gpu.bench.reference_work import forward, kinds, masks, reads, shortcuts
from kperf.gpu.bench.reference_work.byte_sets import ByteSet
from kperf.gpu.bench.reference_work.formulas import Formulas
from kperf.gpu.bench.reference_work.masks import Mask, TooLarge
from kperf.gpu.bench.reference_work.recording import OUTSIDE
from kperf.gpu.bench.reference_work.shortcuts import Use
from kperf.gpu.bench.reference_work.steps import PARTLY_USED, Demand, Recording, Step, Storage, View, views_in
from kperf.gpu.bench.reference_work.windows import DIRECT_METHOD
from kperf.records import dtypes

# Typical rates of tensor cores. They only choose among bounds that are all valid.
_RELATIVE_RATES = {"fp64": 1 / 8, "tf32": 1, "bf16": 2, "fp16": 2, "fp8": 4, "int8": 4, "fp4": 8}
# With fewer FLOPs per byte, GPUs are bound by memory, and an assumption about the FLOPs does not matter.
_MIN_COMPUTE_BOUND_INTENSITY = 10
_AS_WRITTEN = "its elementwise ops are neither simplified nor moved to tensor cores"
_UNPACKED = "its uint8 operands hold 8-bit values"
_ABOUT_FLOPS = (DIRECT_METHOD, shortcuts.NOT_MERGED, _AS_WRITTEN, _UNPACKED)
_CONSTANT = "its result must be computed, although all of its elements are equal"
_HOST_VALUES = "the values that it reads on the host affect its result"
_MAX_LISTED = 3  # assumptions, and ops in the formula


class _ByteSets(dict[Storage, ByteSet]):
    def __missing__(self, storage: Storage) -> ByteSet:
        return ByteSet.empty(storage.nbytes)


def work(recording: Recording, formulas: Formulas) -> dict[str, Any]:
    forward.annotate(recording.steps)
    walk = _Walk(recording, formulas)
    for step in reversed(recording.steps):
        walk.undo(step)
    return walk.record_keys()


class _Walk:
    def __init__(self, recording: Recording, formulas: Formulas) -> None:
        self.recording = recording
        self.formulas = formulas
        self.needed = _ByteSets()  # the bytes whose values, at this point of the call, reach an output
        self.written = _ByteSets()  # the bytes of the outputs
        self.uses: dict[Storage, Use] = {}
        self.matrix_flops: Counter[tuple[str, str]] = Counter()  # by peak class and op
        self.vector_flops: Counter[str] = Counter()  # by op
        self.counted_flops: Counter[int] = Counter()  # by computation
        self.unplaced_bytes = 0
        self.assumptions = [_CONSTANT] if recording.is_constant else []
        self.without_formula: set[str] = set()
        self.is_never_written = False
        results = [view for step in recording.steps for view in views_in(step.results)]
        self.is_on_host = all(view.storage.is_on_host for view in results)
        updated = [view for view in results if view.storage.is_input]
        created = [view for view in recording.returned + recording.gradients if not view.storage.is_input]
        for view in created:
            self.written[view.storage] |= view.bytes()
            self._need(view, view.whole, Use())
        # An updated input is an output as far as ops write it, so `undo` adds each write as it meets it.
        self.output_dtypes = {view.dtype for view in created + updated}

    def _need(self, view: View, selected: Mask, use: Use) -> None:
        if added := view.bytes(selected):
            earlier = self.needed[view.storage]
            self.uses[view.storage] = use.joined(self.uses[view.storage]) if earlier else use
            self.needed[view.storage] = earlier | added

    def _needed_part(self, step: Step, view: View | None) -> Mask:
        if view is None:
            return masks.nothing(0)
        needed = self.needed[view.storage]
        if view.storage.is_input:
            needed |= view.bytes() - self.written[view.storage]
        try:
            return needed.elements(view.layout)
        except TooLarge:
            if needed.size < view.bytes().size:
                step.assumptions.append(PARTLY_USED.format(op=step.op))
            return view.whole

    def undo(self, step: Step) -> None:
        """Replaces the need for the step's results with the need for its operands."""
        if step.name in kinds.HOST_READS:
            self._read_on_host(step)
            return
        needs = [self._needed_part(step, view) for view in step.results]
        if not any(needed.any() for needed in needs):
            return
        storage = step.result.storage
        if step.name in kinds.UNINITIALIZED:
            self.is_never_written |= not storage.writes
            self.written[storage] -= self.needed[storage]
            return
        demand = reads.demand(step, needs, self.formulas)
        if demand is None:
            self.without_formula.add(step.op)
            demand = Demand([(view, view.whole) for _, view in step.operands()])
        use = Use() if storage.is_input else self.uses.get(storage, Use())
        self._count(step, demand, use)
        for view in views_in(step.results):
            written = demand.written if view is step.result and demand.written is not None else view.bytes()
            self.needed[view.storage] -= written
            if view.storage.is_input:
                self.written[view.storage] |= written
        for view, selected in demand.reads:
            if not _is_causal_mask(step, view):
                self._need(view, selected, shortcuts.use_of_operand(step, view, use))

    def _read_on_host(self, step: Step) -> None:
        """Python may do anything with the value of `item()`, so it counts as used."""
        for _, view in step.operands():
            self._need(view, view.whole, Use())
            if view.dtype.startswith(("fp", "bf")) and not (view.storage.is_input or view.storage.is_on_host):
                self.assumptions.append(_HOST_VALUES)

    def _count(self, step: Step, demand: Demand, use: Use) -> None:
        self.assumptions += filter(None, [*step.assumptions, demand.assumption])
        self.unplaced_bytes = max(self.unplaced_bytes, demand.unplaced_bytes)
        flops = demand.flops
        if kind := shortcuts.product_kind(step):
            flops = round(flops / use.summed)  # the sum can be taken first, of an operand
            if use.product == kind:
                self.assumptions.append(shortcuts.NOT_MERGED)
        flops = max(0, flops - self.counted_flops[step.computation])
        self.counted_flops[step.computation] += flops
        if not demand.is_matrix:
            self.vector_flops[step.name] += flops
            return
        if step.precision == "uint8":
            self.assumptions.append(_UNPACKED)
        self.matrix_flops[self._peak_class(step), step.name] += flops

    def _peak_class(self, step: Step) -> str:
        peak_class = dtypes.DTYPES[step.precision or "fp32"].peak_class
        if peak_class in _RELATIVE_RATES:
            return peak_class
        # fp32 can run on tensor cores: as TF32, or in 16 bits if the outputs have no more.
        halves = self.output_dtypes & {"bf16", "fp16"}
        return max(halves) if halves and not self.output_dtypes & {"fp32", "fp64"} else "tf32"

    def _flops(self) -> tuple[str, Counter[str]]:
        """Returns the peak class that gives the highest floor, and the FLOPs that count against it, by op.

        CUDA cores work beside the tensor cores, so their FLOPs add nothing. FLOPs of a slower type can count against
        the peak of a faster one, but not the other way round.
        """
        candidates = []
        for peak_class in sorted({peak_class for peak_class, _ in +self.matrix_flops}):
            by_op: Counter[str] = Counter()
            for (other, op), flops in self.matrix_flops.items():
                if _RELATIVE_RATES[other] <= _RELATIVE_RATES[peak_class]:
                    by_op[op] += flops
            candidates.append((peak_class, +by_op))
        if candidates:
            return max(candidates, key=lambda candidate: candidate[1].total() / _RELATIVE_RATES[candidate[0]])
        self.assumptions.append(_AS_WRITTEN)
        return "fp32", +self.vector_flops

    def _total(self, byte_sets: _ByteSets, storages: set[Storage]) -> int:
        return sum(byte_sets[storage].size for storage in storages if storage.is_on_host == self.is_on_host)

    def record_keys(self) -> dict[str, Any]:
        if self.without_formula:
            names = ", ".join(sorted(self.without_formula))
            return {"no_floor": f"no formula is known for {names}; add one with --ops, or declare the op"}
        if self.is_never_written:
            return {"no_floor": OUTSIDE.format(how="it uses a tensor from `empty` that no op has written")}
        # Whether a gradient is added to an old one depends on the calls before this one.
        gradients = {view.storage for view in self.recording.gradients}
        read_bytes = self._total(self.needed, {storage for storage in self.needed if storage.is_input} - gradients)
        written_bytes = self._total(self.written, set(self.written))
        if not written_bytes and not self.unplaced_bytes:
            return {"no_floor": "no PyTorch op of the reference writes an output; declare its op"}
        total_bytes = max(read_bytes + written_bytes, self.unplaced_bytes)
        peak_class, flops_by_op = self._flops()
        flops = flops_by_op.total()
        keys = {
            "bytes": total_bytes,
            "written_bytes": written_bytes,
            "flops": flops,
            "peak_class": peak_class,
            "formula": _formula(total_bytes, written_bytes, flops_by_op),
        }
        may_be_compute_bound = flops > _MIN_COMPUTE_BOUND_INTENSITY * total_bytes
        assumptions = [text for text in self.assumptions if may_be_compute_bound or text not in _ABOUT_FLOPS]
        if assumptions:
            keys["assumption"] = ", and ".join(list(dict.fromkeys(assumptions))[:_MAX_LISTED])
        return keys


def _is_causal_mask(step: Step, view: View) -> bool:
    """A kernel works such a mask out from the positions, and need not read it. A triangular factor holds data."""
    values = step.values.get(view)
    if values is None or values.dtype != bool:
        return False
    is_factor = step.name == "mul" or any(step[name] is view for name in kinds.MATMULS.get(step.name, ()))
    return (view.dtype == "bool" or not is_factor) and masks.is_triangle(values)


def _formula(total_bytes: int, written_bytes: int, flops_by_op: Counter[str]) -> str:
    terms = [f"{flops} in {op}" for op, flops in flops_by_op.most_common(_MAX_LISTED)]
    if rest := sum(flops for _, flops in flops_by_op.most_common()[_MAX_LISTED:]):
        terms.append(f"{rest} in other ops")
    return (
        "from the reference, with all of its ops fused\n"
        f"bytes = {total_bytes - written_bytes} read + {written_bytes} written = {total_bytes}\n"
        f"flops = {' + '.join(terms) or 0}" + (f" = {flops_by_op.total()}" if len(terms) > 1 else "")
    )
