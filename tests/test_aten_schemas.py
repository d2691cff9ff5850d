"""The table of ATen ops against the signatures of PyTorch 2.1 to 2.11, from scripts/aten_schemas.py.

Each call is built from its arguments' names, so an entry that looks in the wrong place gets a wrong answer.
"""

import json
import re

import pytest

from kperf.roofline.ops import bundled
from kperf.trace.ops.aten import MISFIT, AtenTable
from kperf.trace.ops.context import Context
from kperf.trace.tables import FrameworkOp, Symbol
from tests.support import ROOT

TABLE = AtenTable()
LINES = (ROOT / "tests/fixtures/aten-schemas.txt").read_text().splitlines()
SCHEMAS = [(line.split("(")[0], re.findall(r"([\w?\[\]]+) (\w+)[,)]", line)) for line in LINES]
KERNELS = (
    "multi_tensor_apply_kernel<TensorListMetadata<1>, Functor<c10::Half, 1>>",
    "CatArrayBatchedCopy<c10::Half, int>",
)
CONTEXT = Context(tuple(Symbol("kernel", name) for name in KERNELS))
X, FP32 = [6, 8], 6  # the shape of any tensor that a test does not specify, and fp32's ScalarType number


def record(name, schema, given):
    """Returns the op as the profiler records it. Tensors are given as shapes, and an optional argument may be None."""
    dims, types, values = [], [], []
    for kind, argument in schema:
        default = {"Tensor": X, "Tensor[]": [X], "bool": False, "int[]": [1], "bool[]": [True] * 4, "ScalarType": FP32}
        value = given.get(argument, None if "?" in kind or kind in ("str", "Scalar[]") else default.get(kind, 1))
        is_tensor = kind.startswith("Tensor") and value is not None
        dims.append(value if is_tensor else [])
        scalar = "ScalarList" if isinstance(value, list) else "Scalar"
        types.append(
            "" if value is None else scalar if not is_tensor else "TensorList" if "[]" in kind else "c10::Half"
        )
        values.append("" if value is None or is_tensor else str(value))
    return FrameworkOp(f"aten::{name}", *(json.dumps(column).encode() for column in (dims, types, values)))


def works(pattern, needs=(), **given):
    """Returns the distinct bytes and FLOPs over all releases and overloads that have the arguments in `needs`."""
    results = set()
    for name, schema in SCHEMAS:
        if re.fullmatch(pattern, name) and set(needs) <= {argument for _, argument in schema}:
            site = TABLE.site(record(name, schema, given), None, CONTEXT)
            assert site.work, (name, schema, site.no_floor)
            work = bundled().work(site.work)
            results.add((work.expected_bytes or work.bytes, work.expected_flops or work.flops))
    return results


def test_every_listed_op_exists():
    known = {f"aten::{name}".removesuffix("_") for name, _ in SCHEMAS}
    assert {name for name in TABLE.forms if name.startswith("aten::") and name.removesuffix("_") not in known} == set()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("pattern", "shape"),
    [
        (r"_(scaled_dot_product_\w+|cudnn)_attention", [2, 4, 16, 8]),
        ("_(flash|efficient)_attention", [2, 16, 4, 8]),
    ],
)
def test_attention_work_in_every_release(pattern, shape, backward, causal):
    given = dict.fromkeys(("query", "key", "value"), shape) | {"is_causal": causal, "custom_mask_type": int(causal)}
    given |= dict.fromkeys(("compute_log_sumexp", "return_debug_mask", "bias_requires_grad"), not causal)
    given |= {"scale": 0.125, "dropout_p": 0.1, "cum_seq_q": [], "cum_seq_k": [], "attn_bias": None}
    pairs = 2 * 4 * (16 * 17 // 2 if causal else 16 * 16)
    tensors, products = (8, 5) if backward else (4, 2)
    results = works(pattern + ("_backward" if backward else "(_forward)?"), **given)
    assert results == {(tensors * 2 * 1024, products * 2 * 8 * pairs)}


def test_a_mask_is_found_in_every_release():
    checked = set()
    for name, schema in SCHEMAS:
        mask = next((argument for _, argument in schema if argument in ("attn_bias", "bias")), None)
        if "attention" in name and mask and TABLE.knows(f"aten::{name}"):
            given = dict.fromkeys(("query", "key", "value"), (2, 4, 16, 8)) | {"cum_seq_q": [], "cum_seq_k": []}
            for shape in ([2, 4, 16, 16], None):
                site = TABLE.site(record(name, schema, given | {mask: shape}), None, CONTEXT)
                assert site.work.get("masked") == (shape and "1"), (name, schema)
            checked.add(name)
    assert len(checked) == 8


def test_sliding_windows():
    given = dict.fromkeys(("query", "key", "value"), (1, 16, 1, 8)) | {"is_causal": True, "custom_mask_type": 1}
    pairs = sum(min(query + 1, 4) for query in range(16))
    for window in ({"window_size_left": 3}, {"window_size": 4}):
        assert works("_(flash|efficient)_attention_forward", window, **given, **window) == {(1024, 32 * pairs)}


def test_gemms_and_their_output_dtypes():
    flat = {"self": [4, 8], "mat2": [8, 16]}
    assert works("mm|_scaled_mm(_v2)?", ["out_dtype"], out_dtype=FP32, **flat) == {(2 * 160 + 4 * 64, 1024)}
    added = {"self": [16], "mat1": [4, 8], "mat2": [8, 16]}
    assert works("addmm_?|_addmm_activation", **added) == {(2 * 160 + width * 80, 1024) for width in (2, 4)}
    assert works("addmm", beta=0, **added) == {(2 * 160 + width * 64, 1024) for width in (2, 4)}
    batched = {"batch1": [3, 4, 8], "batch2": [3, 8, 16], "beta": 0}
    assert works("baddbmm_?", **batched) == {(3 * (2 * 160 + width * 64), 3072) for width in (2, 4)}


def test_grouped_gemms():
    grouped = r"_(scaled_)?grouped_mm\w*"
    assert works(grouped, self=[400, 8], mat2=[4, 8, 16], offs=[4]) == {(2 * (3200 + 512 + 6400), 2 * 400 * 128)}
    assert works(grouped, self=[8, 400], mat2=[400, 16], offs=[4]) == {(2 * (3200 + 6400 + 512), 2 * 400 * 128)}


def test_reductions_and_sorts():
    assert works("sum|nansum", ["dim"], dim=[0], dtype=FP32) == {(96 + 32, 48)}
    assert works("prod", ["dim"], dim=0, dtype=FP32) == {(96 + 32, 48)}
    assert works("sum", dim=[], dtype=FP32) == {(96 + 4, 48)}
    assert works("cumsum|cumprod", dtype=FP32) == {(96 + 192, 48)}
    assert works("max|min", ["dim"], dim=0) == {(96 + 8 * (2 + 8), 48)}
    assert works("max|min", ["other"]) == {(3 * 96, 48)}
    assert works("sort", dim=0, stable=True) == {(48 * (2 + 2 + 8), 0)}
    assert works("topk", dim=0, k=2) == {(96 + 16 * (2 + 8), 0)}
    assert works("_fused_rms_norm|rms_norm", normalized_shape=[8]) == {(2 * (96 + 8), 4 * 48)}


def test_fused_optimizers():
    passes = {"_fused_adamw?_": 7, "_fused_sgd_": 5, "_fused_adagrad_": 5}
    for pattern, count in passes.items():
        assert {size for size, _ in works(pattern, momentum=0.9, maximize=True, nesterov=True)} == {count * 96}
    assert {size for size, _ in works("_fused_adamw?_", amsgrad=True)} == {9 * 96}
    assert {size for size, _ in works("_fused_sgd_", momentum=0)} == {3 * 96}


def test_recurrent_layers():
    given = {"input": [5, 3, 8], "mode": 2, "hidden_size": 4, "num_layers": 2, "bidirectional": True, "proj_size": 0}
    weights = 2 * (16 * 8 + 16 * 4) * 2  # both layers read 8 values, in each of two directions
    assert {flops for _, flops in works("_cudnn_rnn|miopen_rnn", **given)} == {2 * 15 * weights}
    assert {flops for _, flops in works("(_cudnn|miopen)_rnn_backward", **given)} == {4 * 15 * weights}


def test_every_other_signature_fits_an_entry():
    misfits = set()
    for name, schema in SCHEMAS:
        if re.search(r"attention|mm|rnn|convolution|^index$|im2col|col2im", name):
            continue
        axes = int(match[1]) if (match := re.search(r"(\d)d", name)) else 1
        given = {"padding": [0] * axes * (2 if "pad" in name else 1), "output_size": [2] * axes, "kernel_size": [2]}
        if re.search("pool|pad|upsample", name):
            given["self"] = given["input"] = [2, 2] + [4] * axes
        site = TABLE.site(record(name, schema, given), None, CONTEXT)
        if not site.work or bundled().work(site.work).bytes is None:
            misfits.add((name, *(argument for kind, argument in schema if kind == "Scalar")))
    # A search for one number has no tensor to measure.
    assert misfits == {("bucketize", "self"), ("searchsorted", "self")}


@pytest.mark.parametrize("name", ["_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"])
def test_a_signature_that_no_release_has_gives_no_floor(name):
    schema = next(schema for op_name, schema in SCHEMAS if op_name == name and len(schema) == 7)
    given = dict.fromkeys(("query", "key", "value"), (2, 4, 16, 8))
    for moved in ([*schema[:3], ("Tensor?", "new"), *schema[3:]], [*schema[:3], schema[4], schema[3], *schema[5:]]):
        assert TABLE.site(record(name, moved, given), None).no_floor == MISFIT
