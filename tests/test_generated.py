"""The kernels of torch.compile, and the names of kernels that are hard to read."""

import pytest

from kperf.records import names
from tests.support import CORPUS, PyTorch, needs_corpus

BF16 = "c10::BFloat16"


def generated(cli, name, tensors, numbers=(), time_us=1000, **recorded):
    dims, types = (
        [shape for shape, _ in tensors] + [[]] * len(numbers),
        [type_ for _, type_ in tensors] + ["Scalar"] * len(numbers),
    )
    trace = PyTorch().op(
        name, 0, 9, dims=dims, types=types, values=[""] * len(tensors) + list(map(str, numbers)), **recorded
    )
    [row] = cli.load(trace.kernel(name, 10, 10 + time_us, 1).save("t"))
    return row


@pytest.mark.parametrize(
    ("name", "tensors", "numbers", "moved"),
    [
        ("triton_poi_fused_add_0", [([64, 32], BF16), ([32], "float"), ([64, 32], BF16)], [2048], 4096 + 128 + 4096),
        (
            "triton_poi_fused_embedding_1",
            [([64], "long int"), ([50000, 32], BF16), ([64, 32], BF16)],
            [2048],
            512 + 2 * 4096,
        ),
        ("triton_poi_fused_clone_2", [([64, 32], BF16), ([32, 64], BF16)], [64, 32], 8192),  # a loop of two axes
        ("triton_poi_fused_mul_3", [([64, 32], BF16), ([64, 32], BF16)], [7, 2048], 8192),  # a dynamic size comes first
        ("triton_poi_fused_sum_4", [([4, 512], BF16), ([512], BF16)], [512], 4096 + 1024),
        ("triton_red_fused_nll_loss_forward_5", [([64, 9000], "float"), ([2], "float")], [2, 32], 256 + 8),
    ],
)
def test_each_tensor_counts_once_and_no_more_than_the_loop_touches(cli, name, tensors, numbers, moved):
    row = generated(cli, name, tensors, numbers)
    assert (row["bytes"], row["flags"]) == (moved, "estimated")


@pytest.mark.parametrize(
    ("name", "shapes", "numbers", "elements"),
    [
        ("triton_poi_fused_relu_0", [[64, 32]], [2048], 2 * 2048),
        ("triton_poi_fused__native_batch_norm_legit_no_training_relu_1", [[64, 32], [32], [32]], [2048], 4096 + 64),
        ("triton_poi_fused_addmm_gelu_view_2", [[64, 32], [32]], [2048], 4096 + 32),
        ("triton_per_fused__softmax_3", [[64, 32]], [64, 32], 2 * 2048),
        # These only write the large tensor, or only read it.
        ("triton_poi_fused_embedding_dense_backward_4", [[64, 32]], [2048], 2048),
        ("triton_poi_fused__to_copy_add_arange_unsqueeze_5", [[64, 32]], [2048], 2048),
        ("triton_poi_fused_mul_ones_like_6", [[64, 32]], [2048], 2048),
        ("triton_poi_fused_7", [[64, 32]], [2048], 2048),
        ("triton_poi_fused_mul_8", [[64], [32], [64, 32]], [2048], 96 + 2048),
        ("triton_red_fused__softmax_9", [[64, 32], [64]], [64, 32], 2048 + 64),
    ],
)
def test_a_tensor_that_is_updated_in_place_counts_twice(cli, name, shapes, numbers, elements):
    assert generated(cli, name, [(shape, BF16) for shape in shapes], numbers)["bytes"] == 2 * elements


def test_an_estimate_that_the_time_refutes_is_withdrawn(cli):
    row = generated(cli, "triton_poi_fused_0", [([2**30], BF16)], time_us=13)
    assert (row["floor_us"], row["flags"], "withdrawn" in row["floor_note"]) == (None, "no_floor", True)


def test_inductors_own_counts_take_precedence(cli):
    row = generated(cli, "triton_tem_fused_flex_attention_0", [([64, 32], BF16)], kernel_num_gb=0.5, kernel_flop=10**9)
    assert (row["expected_bytes"], row["expected_flops"], row["peak_class"]) == (5 * 10**8, 10**9, "bf16")
    assert (row["bytes"], row["flops"]) == (64 * 32 * 2, 0)  # its block mask may hide everything


@pytest.mark.parametrize(
    ("name", "flops"),
    [("triton_tem_fused_addmm_relu_0", 2 * 64 * 48 * 32), ("triton_tem_fused_flex_attention_0", None)],
)
def test_a_template_has_a_floor_only_with_its_flops(cli, name, flops):
    row = generated(cli, name, [([48], BF16), ([64, 32], BF16), ([32, 48], BF16), ([64, 48], BF16)])
    assert (row["flops"], row["floor_us"] is None) == (flops, flops is None)


@needs_corpus
def test_a_compiled_model_has_floors_and_none_is_suspect(cli):
    rows = cli.load(CORPUS / "clinic/c10.after.json.gz")
    assert sum(row["share_pct"] or 0 for row in rows if row["floor_us"] is not None) > 95
    assert [row["label"] for row in rows if "suspect" in row["flags"] and (row["share_pct"] or 0) >= 1] == []
    [loss] = [row for row in rows if row["shape"].startswith("op=generated n=16384 ") and 12 < row["time_us"] < 14]
    assert loss["bytes"] < 10**6  # it is passed a gigabyte


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("triton_poi_fused__unsafe_view_mul_silu_view_8", "triton_poi_mul_silu_8"),
        (
            "triton_red_fused__to_copy_add_embedding_mean_mul_pow_rsqrt_native_layer_norm_backward_12",
            "triton_red_add_embedding_mean_mul_pow_rsqrt…_12",
        ),
        ("_ZN5aiter24add_rmsnorm_quant_kernelIDF16bDF16bLi256ELi16ELb0EEEvPT0_PT_", "add_rmsnorm_quant_kernel"),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdINS_8PipelineEEEEEvDpT1_", "kentry[Rmsnorm2dFwd]"),
        ("_Z5saxpyifPfS_.kd", "saxpy"),
        ("_Zebra", "_Zebra"),
    ],
)
def test_labels_of_hard_to_read_kernels(name, label):
    assert names.labels([name]) == {name: label}
