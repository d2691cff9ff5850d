"""Floors of PyTorch's ops that need more than their recorded arguments, and of whole programs."""

import pytest

from kperf.records import shapes
from tests.support import CORPUS, PyTorch, needs_corpus, write

CHUNK = 65536
MODEL = [[4000, 4096], [4096], [1000, 1000], [1000]]  # of 250, 1, 16 and 1 chunks
ALL, MATRICES = 4000 * 4096 + 4096 + 1000 * 1001, 4000 * 4096 + 1000 * 1000
BF16 = "c10::BFloat16"


def multi_tensor(lists=1, dtype="float"):
    return f"void multi_tensor_apply_kernel<TensorListMetadata<{lists}>, BinaryOpScalarFunctor<{dtype}, 1, 1, 0>>()"


def backward(trace, start, model=MODEL):
    trace.op("aten::ones_like", start, start + 1)
    for at, shape in enumerate(model, start + 2):
        trace.op("torch::autograd::AccumulateGrad", at, at + 0.5, tid=2, dims=[shape], types=["float"])
    return trace


def scale(trace, start, *grids, us=1000):
    trace.op("aten::_foreach_mul_", start, start + 90, dims=[[], []], types=["TensorList", "Scalar"], values=["", "2."])
    for index, grid in enumerate(grids):
        trace.kernel(multi_tensor(), start + us * index + 5, start + us * (index + 1), start + 1 + 2 * index, grid=grid)
    return trace


def sizes(cli, trace):
    rows = cli.load(trace.save("t"))
    assert all("estimated" in row["flags"] for row in rows)
    return sorted(int(shapes.parse(row["shape"])["n"]) for row in rows)


def one(cli, name, *options, kernel="k", us=1000, before=(), inside=(), after=(), **recorded):
    trace = PyTorch().op(name, 10, 30, **recorded).kernel(kernel, 40, 40 + us, 20)
    for start, ops in ((0, before), (11, inside), (31, after)):
        for at, (other, its) in enumerate(ops, start):
            trace.op(other, at, at + 0.5, **its)
    [row] = cli.load(trace.save("t"), *options)
    return row


def test_a_long_list_is_sized_from_the_parameters_of_one_backward_pass(cli):
    assert sizes(cli, scale(backward(backward(PyTorch(), 0), 20), 100, 268)) == [ALL]


def test_grids_tell_the_groups_of_parameters_apart(cli):
    assert sizes(cli, scale(scale(backward(PyTorch(), 0), 100, 266), 5000, 2)) == [5096, MATRICES]


def test_an_unknown_parameter_group_is_estimated_from_its_shortest_chunks(cli):
    assert sizes(cli, scale(backward(PyTorch(), 0), 100, 251)) == [4096 + 1000 + 1000000 % CHUNK + 248 * CHUNK]


def test_without_gradients_the_grids_bound_the_list(cli):
    assert sizes(cli, scale(PyTorch(), 100, 320, 50)) == [210 * CHUNK + 160]


@pytest.mark.parametrize(("api", "grid"), [("cudaMalloc", 1024), ("hipMalloc", 1024 * 512)])
def test_only_rocm_states_a_grid_in_threads(cli, api, grid):
    trace = backward(PyTorch().call(api, 50), 0, [[1024, 1024]] * 64)
    assert sizes(cli, scale(trace, 100, grid)) == [64 * 1024 * 1024]


def test_a_large_launch_may_hold_seven_times_the_tensors(cli):
    assert sizes(cli, scale(PyTorch(), 100, 1000)) == [230 * CHUNK + 770]


def test_without_grids_the_number_of_launches_must_agree(cli):
    trace = backward(PyTorch(), 0, MODEL * 4)
    assert sizes(cli, scale(scale(trace, 100, 0, 0, 0, 0), 9000, 0)) == [4 * 5096, 4 * ALL]


def test_without_grids_or_gradients_there_is_no_floor(cli):
    [row] = cli.load(scale(PyTorch(), 100, 0).save("t"))
    assert (row["floor_us"], "too long" in row["floor_note"]) == (None, True)


def test_an_estimate_that_is_too_fast_is_withdrawn(cli):
    [row] = cli.load(scale(backward(PyTorch(), 0), 100, 268, us=10).save("t"))
    assert (row["floor_us"], "withdrawn" in row["floor_note"]) == (None, True)


def test_a_short_list_has_recorded_shapes_and_takes_its_dtype_from_the_kernel(cli):
    lists = {"dims": [[[4, 8], [8]]] * 2 + [[]], "types": ["TensorList", "TensorList", "Scalar"]}
    row = one(cli, "aten::_foreach_add_", kernel=multi_tensor(2, BF16), **lists)
    assert (row["shape"], row["bytes"], row["flags"]) == ("op=foreach n=40 reads=2 writes=1 dtype=bf16", 240, "")


def test_a_foreach_op_that_loops_leaves_its_kernels_to_the_ops_inside(cli):
    trace = PyTorch().op("aten::_foreach_sqrt", 0, 30, dims=[[]], types=["TensorList"])
    trace.op("aten::sqrt", 1, 9, dims=[[64]], types=["float"]).kernel("k", 40, 50, 2)
    assert [(row["label"], row["bytes"]) for row in cli.load(trace.save("t"))] == [("aten::sqrt", 512)]


def test_a_gradient_that_an_optimizer_passes_twice_is_read_once(cli):
    trace = PyTorch().range("Optimizer.step#Adam.step", 0, 50)
    for start in (10, 100):
        trace.op("aten::addcmul_", start, start + 9, dims=[[64]] * 3, types=["float"] * 3)
        trace.kernel("k", start + 5, start + 20, start + 1)
    assert sorted(row["bytes"] for row in cli.load(trace.save("t"))) == [3 * 256, 4 * 256]


def test_equal_inputs_count_once_if_the_op_is_too_fast_to_read_both(cli):
    row = one(cli, "aten::mul", us=125, dims=[[2**26]] * 2, types=["float"] * 2)
    assert (row["flags"], row["floor_us"] < 125) == ("estimated", True)


@pytest.mark.parametrize(
    ("kernel", "dtype", "flags"),
    [
        ("CatArrayBatchedCopy<at::native::OpaqueType<2u>, unsigned int, 2>", "bf16", ""),
        ("CatArrayBatchedCopy_contig<at::native::OpaqueType<4u>, unsigned int, 2>", "fp32", ""),
        ("CatArrayBatchedCopy<c10::Half, unsigned int, 2>", "fp16", ""),
        ("k", "bf16", "estimated"),
    ],
)
def test_cat_takes_its_type_from_its_kernel_or_its_neighbours(cli, kernel, dtype, flags):
    before = [("aten::neg", {"dims": [[4, 8]], "types": [BF16]}), ("aten::neg", {"dims": [[3]], "types": ["int"]})]
    row = one(
        cli, "aten::cat", kernel=kernel, before=before, dims=[[[4, 8], [2, 8]], []], types=["TensorList", "Scalar"]
    )
    assert (row["shape"], row["flags"]) == (f"op=copy n=48 dtype={dtype}", flags)


def test_a_long_cat_takes_its_size_from_the_next_op(cli):
    after = [("aten::neg", {"dims": [[40, 8]], "types": ["float"]})]
    recorded = {"dims": [[], []], "types": ["TensorList", "Scalar"], "values": ["", "0"]}
    row = one(cli, "aten::cat", kernel="CatArrayBatchedCopy<float, int>", after=after, **recorded)
    assert (row["bytes"], row["flags"]) == (2 * 4 * 320, "estimated")


def test_index_takes_its_size_from_the_view_inside_it(cli):
    view = {"dims": [[1000, 8], [], []], "types": ["float", "", ""], "values": ["", "[5, 8]", "[0, 1]"]}
    row = one(cli, "aten::index", inside=[("aten::as_strided", view)], dims=[[1000, 8], []], types=["float", ""])
    assert row["bytes"] == 2 * 4 * 40


@pytest.mark.parametrize(
    ("name", "dims", "types", "values", "size"),
    [
        ("mul", [[8], []], ["long int", "double"], [], 64 + 32),
        ("mul", [[8], []], [BF16, "double"], [], 16 + 16),
        ("mul_", [[8], [8]], [BF16, "float"], [], 16 + 32 + 16),
        ("div", [[8], [8]], ["short int", "short int"], [], 16 + 16 + 32),
        ("add", [[8], [8]], ["signed char", "unsigned char"], [], 8 + 8 + 16),
        ("sqrt", [[8]], ["long int"], [], 64 + 32),
        ("isnan", [[8]], ["float"], [], 32 + 8),
        ("arange", [[]] * 4, ["Scalar"] * 3 + ["long int"], ["0", "9", "2", ""], 5 * 8),
        ("max_pool2d_with_indices", [[1, 1, 8, 8]], [BF16], ["", "[3, 3]", "[2, 2]", "[1, 1]", "[1, 1]"], 128 + 160),
        ("avg_pool2d", [[1, 1, 8, 8]], [BF16], ["", "[1, 1]", "[2, 2]", "[0, 0]"], 32 + 32),
        ("upsample_nearest2d", [[1, 1, 4, 4], [], []], [BF16], ["", "", "[2., 2.]"], 32 + 128),
        ("reflection_pad2d", [[1, 1, 4, 4], []], [BF16], ["", "[1, 1, 0, 1]"], 32 + 60),
        ("embedding_dense_backward", [[3, 8], [3], []], [BF16, "long int"], ["", "", "100"], 48 + 24 + 1600),
        ("nll_loss_forward", [[3, 100], [3]], ["float", "long int"], ["", "", "", "1"], 12 + 24 + 4),
        ("gather", [[3, 100], [], [3, 2]], [BF16, "Scalar", "long int"], ["", "1"], 12 + 48 + 12),
        ("index_add_", [[100, 8], [], [3], [3, 8]], [BF16, "Scalar", "long int", BF16], ["", "0"], 24 + 3 * 48),
        ("index_add", [[100, 8], [], [3], [3, 8]], [BF16, "Scalar", "long int", BF16], ["", "0"], 24 + 48 + 3200),
    ],
)
def test_bytes_of_aten_ops(cli, name, dims, types, values, size):
    assert one(cli, f"aten::{name}", dims=dims, types=types, values=values)["bytes"] == size


def test_an_entry_may_state_what_it_assumes(cli, tmp_path):
    entry = '[[aten]]\nnames = "my::scan"\nlike = "relu"\nassumes = "no row is padding"\n'
    row = one(cli, "my::scan", "--ops", write(tmp_path / "o.toml", entry), dims=[[8]], types=["float"])
    assert (row["bytes"], row["flags"], row["floor_note"]) == (64, "estimated", "assumed: no row is padding")


def test_a_misspelt_field_is_refused(cli, tmp_path):
    ops = write(tmp_path / "o.toml", '[[aten]]\nnames = "my::scan"\nlike = "relu"\nasumes = "x"\n')
    assert "did you mean 'assumes'" in cli.refuses("ingest", PyTorch().kernel("k", 5, 9, 1).save("t"), "--ops", ops)


@needs_corpus
@pytest.mark.parametrize("name", ["c03.after", "c04.before", "c04.after", "generate.before", "moe.before"])
def test_ordinary_programs_have_floors_throughout(cli, name):
    rows = [row for row in cli.load(CORPUS / f"clinic/{name}.json.gz") if "leftover" not in row["flags"]]
    covered = sum(row["total_own_us"] for row in rows if row["floor_us"] is not None)
    assert covered > 0.99 * sum(row["total_own_us"] for row in rows)
    assert not [row["label"] for row in rows if "suspect" in row["flags"]]
    if name.startswith("c04"):
        updates = [row for row in rows if row["op"] in ("foreach", "optimizer") and row["share_pct"] > 1]
        assert {shapes.parse(row["shape"])["n"] for row in updates} == {"768624640"}
