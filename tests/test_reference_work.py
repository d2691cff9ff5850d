"""The bytes and FLOPs that a reference implementation needs, worked out by hand for each kind of op."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from kperf.gpu.bench.reference_work import masks, work_of  # noqa: E402
from kperf.gpu.bench.reference_work.byte_sets import ByteSet, Layout  # noqa: E402

F = torch.nn.functional
M, K, N = 64, 32, 16
HEADS, LENGTH, DIM = 4, 16, 8
CAUSAL_PAIRS = LENGTH * (LENGTH + 1) // 2


def randn(*shape, **options):
    return torch.randn(shape, **options)


def counts(call, *arguments):
    """Returns the bytes read, the bytes written and the FLOPs."""
    work = work_of(call, *arguments)
    assert "no_floor" not in work, work
    return work["bytes"] - work["written_bytes"], work["written_bytes"], work["flops"]


def test_a_tensor_that_is_set_to_a_storage_reads_that_storage():
    x, weight = randn(M, K), randn(K, N)
    assert counts(lambda: x @ torch.empty(0).set_(weight.untyped_storage()).view(K, N)) == counts(lambda: x @ weight)


def test_a_fused_layer_moves_only_its_inputs_and_its_output():
    x, weight, bias = randn(M, K), randn(N, K), randn(N)
    assert work_of(lambda: F.gelu(F.linear(x, weight, bias)) * 2) == {
        "bytes": 14400,
        "written_bytes": 4096,
        "flops": 65536,
        "peak_class": "tf32",
        "formula": "from the reference, with all of its ops fused\n"
        "bytes = 10304 read + 4096 written = 14400\n"
        "flops = 65536 in addmm",
    }


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")])
def test_the_mode_changes_nothing(mode):
    with mode():
        x, weight = randn(2, M, K), randn(N, K)
        assert counts(lambda: F.linear(x, weight).relu()) == (4 * (2 * M + N) * K, 8 * M * N, 4 * M * N * K)


READS = {
    "twice": (lambda x: x * x + x.t().t(), M * K),
    "slice": (lambda x: x[::2, 1:4] + 1, M // 2 * 3),
    "overlapping slices": (lambda x: x[:10].sum() + x[5:20, :4].sum(), 10 * K + 10 * 4),
    "expanded": (lambda x: x[0].expand(100, K) + 1, K),
    "windows": (lambda x: x[0].unfold(0, 4, 2).sum(-1), K),
    "slice of a result": (lambda x: x.float().exp().t().contiguous()[2:5] * 2, 3 * M),
    "rows of a softmax": (lambda x: x.softmax(-1)[:3, 0] * 2, 3 * K),
    "start of a scan": (lambda x: x.cumsum(1)[:, 4] * 2, 5 * M),
    "part of a cat": (lambda x: torch.cat([x[:4].exp(), x[4:].sin()])[2:6] * 2, 4 * K),
    "cropped": (lambda x: F.pad(x, (1, -2)), M * (K - 2)),
    "triangle": (lambda x: x[:K].triu(), K * (K + 1) // 2),
    "diagonal": (lambda x: x.trace(), K),
    "strided pool": (lambda x: F.max_pool2d(x[None], 2, stride=4), M * K // 4),
    "shape only": (lambda x: torch.zeros_like(x) + torch.empty_like(x).fill_(1) + x[0, 0], 1),
    "unused": (lambda x: (x @ x.t(), x[0] + 1)[1], K),
    "times zero": (lambda x: x * 0 + x[0], K),
    "constant indices": (lambda x: x[torch.tensor([3, 3, 5, -1])], 3 * K),
    "pairs of indices": (lambda x: x[torch.tensor([1, 1, 2]), torch.tensor([0, 0, 7])], 2),
    "columns": (lambda x: x.index_select(1, torch.tensor([4, 4, 9])), 2 * M),
    "gather": (lambda x: x.gather(1, torch.zeros(M, 3, dtype=torch.long)), M),
    "bytes of another dtype": (lambda x: x.view(torch.uint8)[:, :8] + 1, 2 * M),
}


@pytest.mark.parametrize("case", READS)
def test_only_the_elements_that_reach_the_output_are_read(case):
    function, elements = READS[case]
    x = randn(M, K)
    assert counts(lambda: function(x))[0] == 4 * elements


def test_an_embedding_reads_its_distinct_rows():
    table, tokens = randn(1000, K), torch.tensor([[7, 7, 9], [9, 7, 500]])
    work = work_of(lambda: F.embedding(tokens, table))
    assert (work["bytes"], work.get("assumption")) == (4 * 3 * K + 8 * 6 + 4 * 6 * K, None)


def test_indices_without_values_give_an_estimate():
    table, tokens = randn(1000, K, device="meta"), torch.zeros(6, dtype=torch.long, device="meta")
    work = work_of(lambda: F.embedding(tokens, table))
    assert (work["bytes"], work["assumption"]) == (2 * 4 * 6 * K + 8 * 6, "its indices are as distinct as possible")


def test_a_paged_cache_is_read_up_to_the_length_of_the_sequence():
    cache, pages = randn(100, 16, DIM), torch.tensor([40, 2, 77], dtype=torch.int32)
    assert counts(lambda: cache[pages.long()].flatten(0, 1)[:35].sum(0))[0] == 4 * 35 * DIM + 4 * 3


def test_an_updated_cache_counts_the_rows_written_and_does_not_read_them_back():
    cache, new, slot = randn(M, K), randn(1, K), torch.tensor([9])
    assert counts(lambda: cache.index_copy_(0, slot, new)[:10].sum(0))[:2] == (4 * 10 * K + 8, 2 * 4 * K)
    assert counts(lambda: cache[4:6].mul_(2))[:2] == (2 * 4 * K, 2 * 4 * K)


def test_an_output_argument_is_not_read():
    x, out = randn(M, K), randn(M, K)
    assert counts(lambda: torch.exp(x, out=out))[:2] == (4 * M * K, 4 * M * K)


def test_cross_entropy_skips_the_rows_of_ignored_targets():
    logits, targets = randn(4, K), torch.tensor([1, -100, 5, 5])
    assert counts(lambda: F.cross_entropy(logits, targets))[:2] == (3 * 4 * K + 4 * 8, 4)


def test_gradients_are_outputs_whether_or_not_old_ones_exist():
    x, weight = randn(M, K), randn(K, N, requires_grad=True)
    expected = (4 * (M + N) * K, 4 * K * N, 2 * 2 * M * N * K)
    for _ in range(2):
        assert counts(lambda: (x @ weight).square().sum().backward()) == expected
    assert torch.allclose(weight.grad, 4 * x.t() @ (x @ weight), atol=1e-2)


def hidden():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


CAUSAL = {
    "flag": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "mask argument": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, attn_mask=~hidden()),
    "masked_fill": lambda q, k, v: (q @ k.mT / 3).masked_fill(hidden(), -torch.inf).softmax(-1) @ v,
    "where": lambda q, k, v: torch.where(hidden(), -1e9, q @ k.mT).softmax(-1).half().float() @ v,
    "added": lambda q, k, v: (q @ k.mT + torch.full((LENGTH, LENGTH), -torch.inf).triu(1)).softmax(-1) @ v,
    "multiplied": lambda q, k, v: (q @ k.mT * torch.ones(LENGTH, LENGTH).tril()) @ v,
    "tril": lambda q, k, v: (q @ k.mT).tril() @ v,
}


@pytest.mark.parametrize("case", CAUSAL)
def test_causal_attention_has_half_of_its_scores(case):
    q, k, v = (randn(1, HEADS, LENGTH, DIM) for _ in range(3))
    size = 4 * HEADS * LENGTH * DIM
    assert counts(lambda: CAUSAL[case](q, k, v)) == (3 * size, size, 4 * HEADS * DIM * CAUSAL_PAIRS)


def test_a_stored_mask_is_read_unless_it_is_causal():
    scores, causal, window = randn(LENGTH, LENGTH), hidden(), hidden() | hidden().t().tril(-2)
    window_pairs = 2 * LENGTH - 1
    assert counts(lambda: scores.masked_fill(causal, -1e9).softmax(-1))[0] == 4 * CAUSAL_PAIRS
    assert counts(lambda: scores.masked_fill(window, -1e9).softmax(-1))[0] == 4 * window_pairs + LENGTH**2


@pytest.mark.parametrize("case", ["flag", "masked_fill"])
def test_the_backward_pass_of_attention_has_four_matmuls(case):
    q, k, v = (randn(1, HEADS, LENGTH, DIM, requires_grad=True) for _ in range(3))
    gradient = randn(1, HEADS, LENGTH, DIM)
    flops = counts(lambda: (output := CAUSAL[case](q, k, v), output.backward(gradient)))[2]
    assert flops == (2 + 4) * 2 * HEADS * DIM * CAUSAL_PAIRS


def test_triangular_and_diagonal_factors_save_their_zeros():
    upper, other, diagonal = randn(K, K).triu(), randn(K, K).triu(), randn(K)
    dense = randn(K, N)
    assert counts(lambda: upper @ other) == (4 * K * (K + 1), 4 * K * K, 2 * K * (K + 1) * (K + 2) // 6)
    assert counts(lambda: torch.diag(diagonal) @ dense) == (4 * K * (N + 1), 4 * K * N, 2 * K * N)


def test_only_the_last_time_step_is_projected():
    x, weight = randn(4, LENGTH, K), randn(N, K)
    assert counts(lambda: F.linear(x, weight)[:, -1].relu()) == (4 * (4 + N) * K, 4 * 4 * N, 2 * 4 * N * K)


def test_a_sum_can_come_before_the_matmul_but_not_before_an_activation():
    x, weight, bias = randn(M, K), randn(N, K), randn(N)
    assert counts(lambda: (F.linear(x, weight, bias) / 2).sum(1))[2] == 2 * M * K
    assert counts(lambda: F.linear(x, weight, bias).relu().sum(1))[2] == 2 * M * N * K


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("options", [{}, {"padding": 2}, {"stride": 4, "padding": 1}, {"dilation": 2, "groups": 2}])
def test_a_convolution_counts_the_taps_that_meet_an_input(transposed, options):
    """With inputs of ones, each output is its own count of multiply-adds, and a gradient shows what is read."""
    convolve = F.conv_transpose2d if transposed else F.conv2d
    x = torch.ones(2, 4, 9, 11, requires_grad=True)
    weight = torch.ones(4, 4 // options.get("groups", 1), 3, 2, requires_grad=True)
    output = convolve(x, weight, **options)
    output.sum().backward()
    read = int(x.grad.count_nonzero() + weight.grad.count_nonzero())
    expected = (4 * read, 4 * output.numel(), 2 * int(output.detach().sum()))
    assert counts(lambda: convolve(x, weight, **options)) == expected


def test_an_assumption_is_made_only_where_a_shortcut_exists():
    image, x = randn(2, 64, 16, 16), randn(256, 256)
    wide, narrow = randn(64, 64, 3, 3), randn(64, 64, 1, 1)
    assumptions = [
        work_of(call).get("assumption")
        for call in (
            lambda: F.conv2d(image, wide),
            lambda: F.conv2d(image, narrow),
            lambda: x @ x @ x,
            lambda: (x @ x).relu() @ x,
            lambda: x - x,
        )
    ]
    assert assumptions == [
        "no Winograd or FFT convolution saves FLOPs",
        None,
        "consecutive matmuls or convolutions are not merged",
        None,
        "its result must be computed, although all of its elements are equal",
    ]


@pytest.mark.parametrize(
    ("left", "right", "peak_class"),
    [
        (torch.float32, torch.float32, "tf32"),
        (torch.bfloat16, torch.bfloat16, "bf16"),
        (torch.float16, torch.int8, "fp16"),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, "fp8"),
    ],
)
def test_upcast_inputs_count_at_their_own_peak(left, right, peak_class):
    x, weight, scale = randn(M, K).to(left), randn(K, N).to(right), randn(N)
    assert work_of(lambda: x.float() @ (weight.float() * scale))["peak_class"] == peak_class


def test_flops_of_two_types_give_the_higher_of_two_bounds():
    large, small = randn(M, M), randn(K, K)
    for slow, fast, expected in ((large, small, ("tf32", 2 * M**3)), (small, large, ("bf16", 2 * M**3 + 2 * K**3))):
        half = fast.bfloat16()
        work = work_of(lambda: (slow @ slow, half @ half))  # noqa: B023
        assert (work["peak_class"], work["flops"]) == expected


def test_an_lstm_meets_each_weight_once_per_token():
    lstm, x = torch.nn.LSTM(K, N), randn(LENGTH, 2, K)
    with torch.no_grad():
        assert counts(lambda: lstm(x)[0])[2] == 2 * 2 * LENGTH * 4 * N * (K + N)


def test_an_op_without_a_formula_is_named_if_an_output_depends_on_it():
    x = randn(K, K)
    expected = "no formula is known for aten::linalg_inv_ex; add one with --ops, or declare the op"
    assert work_of(lambda: torch.linalg.inv_ex(x)[0]) == {"no_floor": expected}
    assert counts(lambda: (torch.linalg.inv_ex(x), x + 1)[1])[0] == 4 * K * K


def test_an_ops_file_gives_a_custom_op_its_formula(tmp_path):
    @torch.library.custom_op("kperf_test::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    ops = tmp_path / "ops.toml"
    ops.write_text(
        '[[aten]]\nnames = "kperf_test::square"\nop = "gemm"\n'
        'keys = { M = "size(0)[0]", N = "size(0)[0]", K = "size(0)[0]", dtype = "dtype(0)" }\n'
    )
    x = randn(K, K)
    assert "kperf_test::square" in work_of(lambda: square(x).relu())["no_floor"]
    assert counts(lambda: square(x).relu(), str(ops)) == (4 * K * K, 4 * K * K, 2 * K**3)


def written_by_an_extension(x, out):
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        out.numpy()[:] = x.numpy()
    return out + x


@pytest.mark.parametrize(
    ("function", "how"),
    [
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "it calls Tensor.numpy"),
        (lambda x: (x.data_ptr(), x + 1)[1], "it calls Tensor.data_ptr"),
        (lambda x: written_by_an_extension(x, torch.empty(K)), "it uses a tensor from `empty` that no op has written"),
        (lambda x: written_by_an_extension(x, torch.zeros(K)), "a tensor of zeros changes without an op"),
    ],
)
def test_work_outside_pytorch_gives_no_floor(function, how):
    x = randn(K)
    expected = f"the reference works outside PyTorch's ops ({how}); declare its op"
    assert work_of(lambda: function(x)) == {"no_floor": expected}


def test_a_reference_that_cannot_be_followed_still_runs():
    sparse, results = randn(K, K).to_sparse(), []
    assert "sparse" in work_of(lambda: results.append(sparse * 2))["no_floor"]
    assert torch.equal(results[0].to_dense(), sparse.to_dense() * 2)
    assert work_of(lambda: 1) == {"no_floor": "no PyTorch op of the reference writes an output; declare its op"}


def test_slices_of_a_huge_tensor_need_no_huge_mask():
    x = torch.empty(3 * 10**9 + 1, device="meta")
    assert counts(lambda: x[1:] - x[:-1])[:2] == (4 * 3 * 10**9, 4 * 3 * 10**9)


def test_sets_of_bytes_agree_with_sets_of_offsets():
    random = np.random.default_rng(0)
    offsets = np.arange(720)

    def some_view():
        view = offsets.reshape([(720,), (6, 120), (4, 9, 20), (10, 6, 4, 3), (2, 360)][random.integers(5)])
        cuts = [slice(random.integers(size), None, random.integers(1, 4)) for size in view.shape]
        view = view[tuple(cut if random.random() < 0.4 else slice(None) for cut in cuts)]
        view = view.transpose(random.permutation(view.ndim))
        selected = random.random([size if random.random() < 0.3 else 1 for size in view.shape]) < 0.8
        width = view.itemsize
        layout = Layout(int(view.flat[0]) * width, (*view.shape, width), (*view.strides, 1))
        chosen = set(view[np.broadcast_to(selected, view.shape)])
        return view, layout, ByteSet.of(offsets.nbytes, layout, selected), chosen

    for _ in range(500):
        (view, layout, _, _), (_, _, first, in_first), (_, _, second, in_second) = (some_view() for _ in range(3))
        for byte_set, expected in ((first | second, in_first | in_second), (first - second, in_first - in_second)):
            assert byte_set.size == len(expected) * offsets.itemsize
            assert (byte_set.elements(layout) == np.isin(view, list(expected))).all()


def test_indices_into_a_table_too_large_for_a_mask_still_count_once(monkeypatch):
    monkeypatch.setattr(masks, "MAX_ELEMENTS", 100)
    table, index, new = randn(1000), torch.tensor([900, 7, 7]), randn(3)
    assert counts(lambda: table[index])[:2] == (2 * 4 + 3 * 8, 3 * 4)
    assert counts(lambda: table.index_add_(0, index, new))[:2] == (2 * 4 + 3 * 8 + 3 * 4, 2 * 4)


def test_what_is_computed_twice_counts_once():
    x, weight = randn(M, K).half(), randn(K, N).half()
    assert counts(lambda: [(x.float() @ weight.float()).relu() for _ in range(2)])[2] == 2 * M * N * K
    assert counts(lambda: [(x.mul_(2) @ weight).relu() for _ in range(2)])[2] == 2 * 2 * M * N * K


def test_a_dense_mixture_of_experts_needs_only_the_routed_ones():
    x, experts = randn(3, K), randn(8, K, N)
    routing = F.one_hot(torch.tensor([5, 5, 2]), 8).float()
    needed = 4 * (3 * K + 2 * K * N)

    def outputs():
        return torch.stack([(x @ expert).relu() for expert in experts], 1)

    assert counts(lambda: (outputs() * routing[..., None]).sum(1)) == (needed + 4 * 24, 4 * 3 * N, 2 * 3 * K * N)
    assert counts(lambda: routing[:, None] @ outputs()) == (needed + 4 * 3, 4 * 3 * N, 2 * 3 * (K + 1) * N)


def test_the_gradient_of_a_plain_sum_needs_no_matmul():
    x, weight = randn(M, K), randn(K, N, requires_grad=True)
    assert counts(lambda: (x @ weight).sum().backward()) == (4 * M * K, 4 * K * N, 2 * K)


def test_large_negative_data_are_no_mask():
    x, y = randn(M, K), torch.linspace(-1e5, 1e5, M * K).view(M, K)
    assert counts(lambda: x + y)[0] == 2 * 4 * M * K


def test_an_op_with_a_decomposition_in_python_runs_whole():
    import torch._decomp  # registers the decompositions

    x = randn(1, 2, 4, 4)
    assert counts(lambda: torch.nn.functional.interpolate(x, scale_factor=2))[:2] == (4 * 32, 4 * 128)


def test_the_fast_path_of_a_transformer_layer_is_counted_op_by_op():
    layer, x = torch.nn.TransformerEncoderLayer(K, HEADS, M, batch_first=True).eval(), randn(1, LENGTH, K)
    with torch.no_grad():
        assert counts(lambda: layer(x))[2] == 2 * LENGTH * K * (4 * K + 2 * M + 2 * LENGTH)


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, device="meta", dtype=dtype)


CUDA_ATTENTION = {
    "flash": lambda q, k, v: torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True),
    "efficient": lambda q, k, v: torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True),
    "cudnn": lambda q, k, v: torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True),
}


@pytest.mark.parametrize("backend", CUDA_ATTENTION)
def test_the_attention_ops_of_cuda(backend):
    q, k, v = (meta(1, HEADS, LENGTH, DIM).requires_grad_() for _ in range(3))
    gradient = meta(1, HEADS, LENGTH, DIM)
    size, matmul_flops = 2 * HEADS * LENGTH * DIM, 2 * HEADS * DIM * CAUSAL_PAIRS
    attend = CUDA_ATTENTION[backend]
    assert counts(lambda: attend(q, k, v)[0]) == (3 * size, size, 2 * matmul_flops)
    assert counts(lambda: attend(q, k, v)[0].backward(gradient)) == (4 * size, 3 * size, 6 * matmul_flops)


def test_the_other_ops_of_cuda():
    aten = torch.ops.aten
    tokens, state = meta(LENGTH, 2, K), meta(1, 2, N)
    weights = [meta(4 * N, K), meta(4 * N, N)]
    lstm = (tokens, weights, 2, None, state, state, 2, N, 0, 1, False, 0.0, False, False, [], None)
    read = 2 * (tokens.numel() + state.numel() + 4 * N * (K + N))
    assert counts(lambda: aten._cudnn_rnn(*lstm)[0]) == (read, 2 * LENGTH * 2 * N, 4 * LENGTH * 4 * N * (K + N))

    x, weight = meta(M, K, dtype=torch.float8_e4m3fn), meta(N, K, dtype=torch.float8_e4m3fn)
    scale = meta(dtype=torch.float32)
    work = work_of(lambda: torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=torch.bfloat16))
    assert (work["bytes"], work["flops"], work["peak_class"]) == ((M + N) * K + 4 + 2 * M * N, 2 * M * N * K, "fp8")

    rows, gain = meta(M, K), meta(K)
    assert counts(lambda: aten.native_dropout(rows, 0.1, True)[0])[:2] == (2 * M * K, 2 * M * K)
    assert counts(lambda: aten._fused_rms_norm(rows, [K], gain, 1e-6)[0])[:2] == (2 * (M + 1) * K, 2 * M * K)
    norm = (rows, gain, gain, None, None, True, 0.1, 1e-5)
    assert counts(lambda: aten.cudnn_batch_norm(*norm)[0])[:2] == (2 * (M + 1) * K, 2 * M * K)
