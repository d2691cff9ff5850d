"""Sorts PyTorch's ops into kinds. A name has no namespace if it is ATen's, and covers the in-place form."""

from kperf.gpu.bench.reference_work.steps import Step


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNINITIALIZED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
ZEROS = _names("zeros zeros_like new_zeros zero _efficientzerotensor")
# These take at most the shape of `self`.
FILLS = (UNINITIALIZED | ZEROS) | _names(
    """ones ones_like new_ones full full_like new_full fill scalar_tensor arange linspace logspace eye tril_indices
    triu_indices rand rand_like randn randn_like randint randint_like randperm uniform random exponential geometric
    log_normal cauchy lift_fresh hann_window hamming_window _cudnn_init_dropout_state"""
)
OVERWRITE_SELF_IN_PLACE = _names("copy normal bernoulli _foreach_copy _foreach_zero")
# They change only what a tensor points to, but their schemas say that they write it.
METADATA = _names("resize resize_as set record_stream")
HOST_READS = _names("_local_scalar_dense equal allclose is_nonzero")
COPIES = _names("_to_copy clone copy lift_fresh_copy alias_copy")
# Elementwise ops that lack the tag `pointwise` in some release.
_POINTWISE = COPIES | _names(
    """masked_fill where native_dropout native_dropout_backward bernoulli normal _prelu_kernel hardswish hardsigmoid
    hardtanh elu celu gelu mish softplus leaky_relu threshold hardshrink softshrink log_sigmoid_forward floor_divide
    rsub complex polar tril triu rrelu_with_noise elu_backward hardswish_backward hardsigmoid_backward
    hardtanh_backward leaky_relu_backward softplus_backward mish_backward log_sigmoid_backward hardshrink_backward
    softshrink_backward"""
)
_REDUCTIONS = _names(
    """sum nansum mean prod amax amin aminmax max min argmax argmin var std var_mean std_mean logsumexp all any norm
    linalg_vector_norm count_nonzero median nanmedian mode kthvalue"""
)
SOFTMAXES = _names("_softmax _safe_softmax")
# Each element of the result depends on a whole row along `dim`.
ROW_OPS = SOFTMAXES | _names("_log_softmax _softmax_backward_data _log_softmax_backward_data sort topk")
SCANS = _names("cumsum cumprod cummax cummin logcumsumexp")
LAYER_NORMS = _names("native_layer_norm _fused_rms_norm rms_norm")
BATCH_NORMS = _names(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    miopen_batch_norm _batch_norm_with_update _batch_norm_no_update"""
)
AVERAGE_POOLS = _names("avg_pool2d avg_pool3d")
POOLS = AVERAGE_POOLS | _names("max_pool2d_with_indices max_pool3d_with_indices max_pool2d max_pool3d")
SUMS = AVERAGE_POOLS | _names("sum mean _adaptive_avg_pool2d _adaptive_avg_pool3d")
# The names of the two factors.
MATMULS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2")),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
}
CONVOLUTIONS = _names(
    "convolution _convolution cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu miopen_convolution"
)
GATHERS = _names("embedding index_select index _unsafe_index gather take _embedding_bag _embedding_bag_forward_only")
SCATTERS = _names(
    """index_put _index_put_impl _unsafe_index_put index_copy index_fill index_add index_reduce scatter scatter_add
    scatter_reduce"""
)
LOSSES_OF_ONE_CLASS = _names("nll_loss_forward nll_loss2d_forward")
# These read all of their operands, and their few FLOPs per element are not counted.
STREAMING = _names(
    """repeat repeat_interleave roll diag_embed slice_backward select_backward diagonal_backward pixel_shuffle
    pixel_unshuffle channel_shuffle block_diag view_copy permute_copy transpose_copy t_copy expand_copy unfold_copy
    split_with_sizes_copy unbind_copy isin _unique unique_dim_consecutive nonzero_static _cudnn_rnn_flatten_weight
    native_group_norm_backward cudnn_batch_norm_backward _thnn_fused_lstm_cell_backward_impl
    _thnn_fused_gru_cell_backward rot90 squeeze_copy unsqueeze_copy _chunk_cat max_unpool2d max_unpool3d addr dist
    linalg_cross binary_cross_entropy_with_logits multi_margin_loss multilabel_margin_loss_forward segment_reduce
    renorm _upsample_nearest_exact1d _embedding_bag_backward"""
)
# Backward ops that take the forward pass's input only for its shape.
_SHAPE_OF_SELF = (
    "avg_pool",
    "_adaptive_avg_pool",
    "max_pool",
    "adaptive_max_pool",
    "reflection_pad",
    "replication_pad",
)


def takes_shape_of_self(name: str) -> bool:
    return name in FILLS or (name.endswith("_backward") and name.startswith((*_SHAPE_OF_SELF, "nll_loss")))


def is_pointwise(step: Step) -> bool:
    return "pointwise" in step.tags or step.name in _POINTWISE


def is_reduction(step: Step) -> bool:
    return ("reduction" in step.tags or step.name in _REDUCTIONS) and step["other"] is None


def is_attention(step: Step) -> bool:
    """Returns whether it is a backend of `scaled_dot_product_attention`, or the backward pass of one."""
    return step.name.startswith("_scaled_dot_product_")


def is_batch_norm_with_fixed_statistics(step: Step) -> bool:
    is_training = step["training"] or step.name == "_batch_norm_with_update"
    return step.name in BATCH_NORMS and not is_training
