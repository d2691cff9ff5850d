"""Other libraries' ops, against bytes and FLOPs that are worked out from their definitions."""

import json
import re
import tomllib

import pytest

from kperf.parsing import files
from tests.support import CORPUS, PyTorch, needs_corpus

TYPES = {
    "h": "c10::BFloat16",
    "f": "float",
    "e": "c10::Float8_e4m3fn",
    "b": "unsigned char",
    "c": "signed char",
    "i": "int",
    "l": "long int",
}
# Two requests decode one token each, and hold 100 keys between them.
STEP = "execute_2_context_0(sq0sk0sqsq0sqsk0)_generation_2(sq2sk100sqsq2sqsk100)"


def recorded(call):
    """Returns a recorded op from a name and arguments: `h4x64` is a tensor, with its dtype from TYPES.

    `7:` skips to that argument position.
    """
    name, *words = call.split()
    arguments = []
    for word in words:
        position, _, value = word.rpartition(":")
        arguments += [([], "", "")] * (int(position or 0) - len(arguments))
        if tensor := re.fullmatch(r"([a-z])([\dx]+)", value):
            arguments.append((json.loads(f"[{tensor[2].replace('x', ',')}]"), TYPES[tensor[1]], ""))
        else:
            arguments.append(([], "Scalar", value))
    dims, types, values = zip(*arguments, strict=True)
    return name, {"dims": dims, "types": types, "values": values}


def run(cli, call):
    """Returns the ingested row of a call. Its nested ops follow a `>`, and its kernel's name follows an `@`."""
    calls, _, kernel = call.partition(" @ ")
    trace = PyTorch().range(STEP, 0, 100)
    for depth, (name, arguments) in enumerate(map(recorded, calls.split(" > "))):
        trace.op(name, 1 + depth, 1.5 + depth if depth else 9, **arguments)
    [row] = cli.load(trace.kernel(kernel or "kernel", 10, 60, 6).save("t"))
    return row


N = 4 * 64  # the elements of most tensors here
NORM, QUANT, ADD_QUANT = (4 * N + 128, 4 * N), (3 * N + 128, 4 * N), (7 * N + 128, 5 * N)
# GEMMs have M=4, N=32 and K=64.
PRODUCT = 2 * 4 * 32 * 64
A16, A8 = (2 * (256 + 2048 + 128), PRODUCT), (256 + 2048 + 2 * 128, PRODUCT)
W4, W8 = (2 * 256 + 1024 + 2 * 128, PRODUCT), (2 * 256 + 2048 + 2 * 128, PRODUCT)
MXFP4, NVFP4 = (2304 * 17 // 32 + 256, PRODUCT), (2304 * 9 // 16 + 256, PRODUCT)
# Attention has two sequences of 8 tokens, 4 heads and 2 KV heads of 16. Under a causal mask a sequence has 36 pairs.
BATCHED, PACKED = "h2x8x4x16 h2x8x2x16 h2x8x2x16", "h16x4x16 h16x2x16 h16x2x16"
QKVO = 2 * 16 * (4 + 2 + 2 + 4) * 16
FORWARD, BACKWARD = (QKVO, 4 * 2 * 4 * 16 * 36), (2 * QKVO, 10 * 2 * 4 * 16 * 36)
POOL = "h2x4x16 h999x16x2x16 h999x16x2x16"
PAGED = (2 * 2 * 2 * 4 * 16 + 2 * 2 * 100 * 2 * 16, 4 * 4 * 16 * 100)
LAYER, CACHE = "vllm::unified_attention_with_output h2x4x16 h2x2x16 h2x2x16 h2x4x16", "aten::unbind h2x999x16x2x16"
FP8_PAGED = (512 + 2 * 100 * 2 * 16, PAGED[1])
MLA = "vllm::unified_mla_attention_with_output h2x4x192 h2x512 h2x1x64 h2x512"
LATENT = (2 * 2 * 4 * (576 + 512) + 2 * 100 * 576, 2 * 4 * (576 + 512) * 100)
# Two tokens choose 2 of 4 experts each, and so reach 3 on average. An expert has three matrices of 64 × 32.
EXPERT, ROUTED = 3 * 64 * 32, "f2x2 i2x2"
MOE = 2 * 4 * EXPERT

CASES = [
    ("aiter::rms_norm h4x64 h64 1e-5", *NORM),
    ("_C::rms_norm h4x64 h2x2x64 h64 1e-5", *NORM),
    ("aiter::layer_norm h4x64 h64 h64", 4 * N + 256, 7 * N),
    ("_C::fused_add_rms_norm h4x64 h4x64 h64", 8 * N + 128, 5 * N),
    ("vllm::rocm_aiter_triton_add_rmsnorm_pad h4x64 h64 1e-5 h4x64 256", 8 * N + 128, 5 * N),
    ("_C::rms_norm_static_fp8_quant e4x64 h4x64 h64 f1", *QUANT),
    ("_C::rms_norm_dynamic_per_token_quant e4x64 h4x64 h64 f4x1 1e-5", *QUANT),
    ("_C::rms_norm_per_block_quant e4x64 h4x64 h64 f4x1 1e-5 6:h4x64", *ADD_QUANT),
    ("_C::fused_add_rms_norm_static_fp8_quant e4x64 h4x64 h4x64 h64 f1", *ADD_QUANT),
    ("vllm::rocm_aiter_rmsnorm_fp8_group_quant h4x64 h64 1e-5 128", *QUANT),
    ("vllm::rocm_aiter_rmsnorm_with_add_fp8_group_quant h4x64 h4x64 h64", *ADD_QUANT),
    ("_C::gelu_tanh_and_mul h4x64 h4x128", 6 * N, 5 * N),
    ("sglang::_run_activation_inplace 1:h4x128 h4x64", 6 * N, 5 * N),
    ("_C::silu_and_mul_quant e4x64 h4x128 f1", 5 * N, 5 * N),
    ("_C::silu_and_mul_nvfp4_quant b4x32 i128x1 h4x128 f1", 4 * N + N * 9 // 16, 5 * N),
    ("vllm::rocm_aiter_act_mul_and_fp8_group_quant h4x128 128", 5 * N, 5 * N),
    ("_C::gelu_new h4x64 h4x64", 4 * N, N),
    ("_C::rotary_embedding l4 h4x64 h4x32 16 h999x16 True", 4 * 384, 3 * 384),
    ("aiter::rotary_embedding_fwd l4 h4x64 h4x32 16 h999x4 h999x4", 4 * 192, 3 * 192),
    ("sglang::apply_rope_inplace h4x4x16 h4x2x16 f999x16 l4", 4 * 384, 3 * 384),
    ("_C::fused_qk_norm_rope h4x128 4 2 2 16", 4 * 384, 3 * 384),
    ("_C::dynamic_per_token_scaled_fp8_quant e17x64 h4x64 f17x1", 3 * N, N),
    ("aiter::dynamic_per_group_scaled_quant_fp4 b4x32 h4x64 b4x2 32", 2 * N + N // 2, N),
    ("_C::per_token_group_fp8_quant h4x64 e4x64 f4x1 64", 3 * N, N),
    ("vllm::rocm_aiter_group_fp8_quant h4x64 64", 3 * N, N),
    ("_C::scaled_fp4_quant h4x64 f1 True", 2 * N + N * 9 // 16, N),
    ("_C::scaled_fp4_quant b4x32 h4x64 i128x1 f1", 2 * N + N * 9 // 16, N),
    ("sglang::aiter_dynamic_mxfp4_quant h4x64", 2 * N + N * 17 // 32, N),
    ("aiter::gemm_a8w8_blockscale_ck e4x64 e32x64 f4x1 f1x1 h4x32", *A8),
    ("vllm::rocm_unquantized_gemm h2x2x64 h32x64 h32", A16[0] + 64, PRODUCT),
    ("sglang::deep_gemm_fp8_fp8_bf16_nt e4x64 f4x1 e32x64 f1x1 h4x32", *A8),
    ("sgl_kernel::dsv3_router_gemm h4x32 h4x64 h32x64", *A16),
    ("_rocm_C::wvSplitK h32x64 h4x64 3:304", *A16),
    ("_rocm_C::wvSplitKrc h4x64 h32x64 3:304", *A16),
    ("sgl_kernel::fp8_scaled_mm e4x64 e64x32 f4x1 f32x1 15", *A8),
    ("_C::cutlass_scaled_mm h4x32 e4x64 e64x32 f1 f1", *A8),
    ("aiter::batched_gemm_bf16 h3x4x64 h3x32x64 h3x4x32", 3 * A16[0], 3 * PRODUCT),
    ("vllm::bmm_fp8 e1x4x64 e1x64x32 f1 f1", *A8),
    ("aiter::gemm_a4w4 b4x32 b32x32 b4x2 b32x2", *MXFP4),
    ("_C::cutlass_scaled_fp4_mm h4x32 b4x32 b32x32 e128x4 e128x4 f1", *NVFP4),
    ("vllm::flashinfer_mm_fp4 b4x32 b32x16", 1280 * 9 // 16 + 128, PRODUCT // 2),
    ("vllm::flashinfer_mm_fp4 b4x32 b32x32 8:32 False", *MXFP4),
    ("vllm::gemm_with_dynamic_quant h4x64 b32x32 b32x2", 512 + 2048 * 17 // 32 + 256, PRODUCT),
    ("_C::machete_mm h4x64 i8x32", *W4),
    ("_C::gptq_gemm h4x64 i16x32 i1x8 h1x32", *W8),
    ("_C::awq_gemm h4x64 i64x4 h1x32 i1x4 8", *W4),
    ("_C::gptq_marlin_gemm h4x64 i4x64 h1x32 i0", *W4),
    ("_C::gptq_marlin_gemm h4x64 2:i4x128 h1x32", *W8),
    ("_C::marlin_gemm h4x64 h4x32 i4x64 h32 h1x32", *W4),
    ("tex_ts::te_gemm_ts b32x64 5:b4x64 10:h4x32", *A8),
    ("tex_ts::te_gemm_ts h64x32 5:h64x4 10:f4x32", A16[0] + 256, PRODUCT),
    ("_C_cache_ops::reshape_and_cache_flash h8x2x16 h8x2x16 b99x16x2x16 b99x16x2x16 l4", 3 * N, 0),
    ("_C_cache_ops::concat_and_cache_mla h4x48 h4x16 h99x16x64 l4", 4 * N, 0),
    ("aiter::reshape_and_cache_with_pertoken_quant h4x2x16 h4x2x16 e99x2x1x16x16 6:l4", 3 * N, 0),
    ("_C::merge_attn_states h4x4x16 2:h4x4x16 f4x4 h4x4x16 f4x4", 6 * N, N),
    ("sgl_kernel::merge_state_v2 h4x4x16 f4x4 h4x4x16 f4x4 h4x4x16", 6 * N, N),
    (f"flash_attn::_flash_attn_forward {BATCHED} 0. 0.25 True -1 -1", *FORWARD),
    (f"flash_attn::_flash_attn_forward {BATCHED} 0. 0.25 False -1 -1", QKVO, 4 * 2 * 4 * 16 * 64),
    (f"flash_attn::_flash_attn_forward {BATCHED} 0. 0.25 True 1 0", QKVO, 4 * 2 * 4 * 16 * 15),
    (f"flash_attn::_flash_attn_varlen_forward {PACKED} i3 i3 8 8 0. 0.25 True -1 -1", *FORWARD),
    (f"aiter::mha_fwd {BATCHED} 0. 0.25 True -1 -1 10:h2x8x4x16", *FORWARD),
    (f"aiter::mha_varlen_fwd {PACKED} i3 i3 12:True -1 -1", *FORWARD),
    (f"_vllm_fa2_C::varlen_fwd {PACKED} 4:i3 i3 15:True -1 -1", *FORWARD),
    (f"flash_attn_3::fwd {BATCHED} 24:True -1 -1 0", *FORWARD),
    (f"sgl_kernel::fwd {PACKED} 7:i3 i3 24:True -1 -1 0", *FORWARD),
    (f"_vllm_fa3_C::fwd {PACKED} 7:i3 i3 24:True -1 -1 30.", *FORWARD),
    (f"flash_attn::_flash_attn_backward h2x8x4x16 {BATCHED} 11:True -1 -1", *BACKWARD),
    (f"flash_attn::_flash_attn_varlen_backward h16x4x16 {PACKED} 9:i3 i3 15:True -1 -1", *BACKWARD),
    (f"flash_attn_3::bwd h2x8x4x16 {BATCHED} 16:True -1 -1", *BACKWARD),
    (f"aiter::fmha_v3_bwd h2x8x4x16 {BATCHED} 8:True -1 -1", *BACKWARD),
    (f"aiter::mha_varlen_bwd h16x4x16 {PACKED} 6:i3 i3 13:True -1 -1", *BACKWARD),
    (f"aiter::mha_batch_prefill {POOL} 12:True -1 -1", *PAGED),
    (f"sglang_profiler::attention_paged_attention_ragged_100 h2x4x16 b999 {POOL}", *PAGED),
    ("aiter::pa_fwd_asm h2x4x16 e999x2x1x16x16", 512 + 6400, PAGED[1]),
    ("_C::paged_attention_v1 h2x4x16 h2x4x16 h999x2x2x16x8 h999x2x16x16 2", *PAGED),
    ("_C::paged_attention_v2 h2x4x16 4:h2x4x16 h999x2x2x16x8 h999x2x16x16 2 19:0", *PAGED),
    ("_rocm_C::paged_attention h2x4x16 4:h2x4x16 h999x2x2x16x8 h999x2x16x16 2", *PAGED),
    (f"_vllm_fa2_C::varlen_fwd {POOL} 4:i3 i3 i2 8:i2x9 15:True -1 -1", *PAGED),
    (f"_vllm_fa3_C::fwd {POOL} 7:i3 11:i2 14:i2x9 24:True -1 -1 0.", *PAGED),
    ("sgl_kernel::fwd h2x4x64 h999x1x1x64 h999x1x1x512 5:h2x4x512 7:i3 11:i2 14:i2x99 24:True -1 -1 0", *LATENT),
    (f"{LAYER} > {CACHE}", *PAGED),
    (f"{LAYER} > _vllm_fa3_C::fwd {POOL} 7:i3 11:i2 14:i2x9 24:True -1 -1", *PAGED),
    (f"{LAYER} > aten::unbind b2x999x16x2x16", *FP8_PAGED),
    (f"{LAYER} @ BatchDecodeWithPagedKVCacheKernel<__nv_bfloat16, __nv_fp8_e4m3>", *FP8_PAGED),
    ("vllm::unified_attention_with_output e2x4x16 h2x2x16 h2x2x16 h2x4x16", 3 * 128 + 6400, PAGED[1]),
    (f"vllm::unified_attention h2x64 h2x32 h2x32 > {CACHE}", *PAGED),
    (f"{MLA} > aten::unsqueeze h99x16x576", 16 * 320 + 200 * 576, 800 * 320),
    (f"{MLA} > aten::view b99x16x576 > aten::split h999x4x256", 16 * 320 + 100 * 576, 800 * 320),
    ("aiter::mla_decode_stage1_asm_fwd h2x4x576 h999x1x1x576", *LATENT),
    ("sgl_kernel::cutlass_mla_decode h2x4x512 h2x4x512 h2x4x64 h99x128x576", *LATENT),
    (f"sglang::inplace_fused_experts h2x64 h4x64x64 h4x64x32 {ROUTED}", 512 + 3 * 2 * EXPERT, MOE),
    (f"sglang::inplace_fused_experts h2x64 e4x64x192 e4x64x160 {ROUTED}", 512 + 3 * EXPERT, MOE),
    (f"sglang::inplace_fused_experts h2x64 h4x32x64 h4x64x32 {ROUTED}", 512 + 3 * 2 * 4096, 2 * 4 * 4096),
    (f"vllm::outplace_fused_experts h2x64 b4x64x32 b4x64x16 {ROUTED}", 512 + 3 * EXPERT // 2, MOE),
    (f"vllm::inplace_fused_experts h2x64 h2x64x64 h2x64x32 {ROUTED} 13:4 i4", 512 + 3 * EXPERT, MOE // 2),
    (f"aiter::fused_moe_ h2x96 e4x96x96 e4x96x48 {ROUTED} 17:32 16", 512 + 3 * EXPERT, MOE),
    (f"vllm::rocm_aiter_fused_moe h2x64 e2x64x64 e2x64x32 {ROUTED} i4", 512 + 3 * EXPERT // 2, MOE // 2),
    (f"vllm::rocm_aiter_asm_moe_tkw1 h2x64 e4x64x64 e4x64x32 {ROUTED}", 512 + 3 * EXPERT, MOE),
    ("aiter::fmoe_g1u1 h2x64 e2x64 e4x64x64 e4x64x32 8:2", 256 + 3 * EXPERT, MOE),
    ("_moe_C::moe_wna16_marlin_gemm h2x64 h4x32 i2x4x64", 256 + 2 * 1024 + 256, PRODUCT),
    ("_moe_C::topk_softmax f4x2 i4x2 i4x2 f4x64", 4 * N + 64, 16),
    ("sgl_kernel::topk_softmax f4x2 i4x2 f4x64 True", 4 * N + 64, 16),
    ("_moe_C::moe_sum h4x2x64 h4x64", 6 * N, 2 * N),
    ("_moe_C::moe_align_block_size i4x2 8 16 i99", 64, 0),
    ("ScaledMaskedSoftmax h1x4x8x8 b1x1x8x8", 4 * N, 5 * N),
    ("te_softmax::scaled_softmax_bwd h1x4x8x8 h1x4x8x8 1.", 6 * N, N),
    ("ScaledUpperTriangMaskedSoftmax h4x8x8", 3 * N, 0),
    ("ScaledUpperTriangMaskedSoftmaxBackward h4x8x8", 3 * N, N // 2),
    ("FusedLayerNormAffineFunctionBackward h2x2x64", 6 * N + 384, 12 * N),
    ("FusedRoPEFunc h4x1x4x16 f4x1x1x16", 4 * N, 3 * N),
    ("_Linear h32x64 h2x2x64 h32 @ nvjet_tst_256x128", *A16),
    ("_Linear h32x64 2:h2x2x64 h32 @ nvjet_sm90_tst_256x128", *A16),
    ("_Linear h32x64 3:h2x2x64 h32 @ Cijk_Alik_Bljk_BBS_BH_GRVWB8", *A16),
    ("_Linear h32x64 h32x64 h2x2x64 h32 @ nvjet_sm90_qqtst_128x128", *A8),
    ("_Linear h32x64 h4x64 @ Cijk_Alik_Bljk_F8BS_BH", *A8),
    ("_Linear h32x64 b32x64 b64x32 h4x64 > tex_ts::te_gemm_ts b32x64 5:b4x64 10:h4x32", *A8),
    ("_LayerNormLinear h2x2x64 h64 3:h32x64 5:h32 @ nvjet_tst_256x128", *A16),
    ("_LayerNormLinear h2x2x64 h64 h64 h32x64 h32x64 h32 @ sm90_xmma_gemm_e4m3bf16_e4m3f32", *A8),
]


@pytest.mark.parametrize(("call", "size", "flops"), CASES, ids=[case[0].split()[0] for case in CASES])
def test_bytes_and_flops(cli, call, size, flops):
    row = run(cli, call)
    work = row["expected_bytes"] or row["bytes"], row["expected_flops"] or row["flops"]
    assert work == (size, flops), row["floor_note"]


def test_every_entry_has_a_case():
    tested = {re.sub(r"_\d+$", "", call.split()[0]) for call, *_ in CASES}
    entries = tomllib.loads((files.DATA / "libraries.toml").read_text())["aten"]
    names = [{name.removeprefix("::") for name in entry["names"].split()} for entry in entries]
    assert [name for name in names if not name & tested] == []


@pytest.mark.parametrize(
    "call",
    [
        "aiter::rms_norm h4x64 h4x64 h64",
        "_C::silu_and_mul h4x128 h4x64",
        "_C::cutlass_scaled_mm h4x32 e4x64 e32x64",
        "_C::gptq_gemm h4x64 i6x32",
        "aiter::dynamic_per_token_scaled_quant e4x64 h4x64 f4x1 5:i1",
        f"flash_attn::_flash_attn_forward {BATCHED} 0. 0.25 0.5 True -1 -1",
        f"flash_attn::_flash_attn_varlen_forward {POOL} i3 i3 1 64 0. 0.25 True -1 -1 15:i2x9",
        f"flash_attn_3::fwd {BATCHED} 11:i2 24:True -1 -1 0",
        f"sgl_kernel::fwd {POOL} 7:i3 11:i2 14:i2x9 24:True 127 0 0",
        f"aiter::mha_batch_prefill {POOL} 12:True 127 0",
        f"aiter::fused_moe_ h2x64 e4x64x64 e4x64x32 {ROUTED} 14:i1",
        f"aiter::mha_batch_prefill {POOL} 12:False -1 -1",
        f"aiter::mha_fwd {BATCHED} 0. 0.25 True -1 -1 10:i3 i3",
        "aiter::fmoe_g1u1 h2x64 b2x32 b4x64x32 b4x64x16 8:2",
        f"vllm::inplace_fused_experts h2x64 c4x64x64 c4x64x32 {ROUTED} 9:True False 13:False 4",
        "_C::paged_attention_v1 h2x4x16 h2x4x16 h999x2x2x16x8 h999x2x16x16 2 16:8",
        "_C::merge_attn_states h4x4x16 2:h4x4x16 f4x4 h4x4x16 f4x4 1",
        "_moe_C::moe_sum h4x2x64 h4x64 i4x2 i8",
        "sgl_kernel::moe_wna16_marlin_gemm h2x64 h4x32 i2x4x64 17:True 25:False",
    ],
)
def test_other_signatures_and_partial_work_have_no_floor(cli, call):
    row = run(cli, call)
    assert (row["floor_us"], "do not fit" in row["floor_note"]) == (None, True)


@pytest.mark.parametrize(
    ("call", "assumption"),
    [
        (f"flash_attn_3::fwd {PACKED} 7:i3 i3 24:True -1 -1 0", "equal length"),
        (f"flash_attn_3::fwd {BATCHED} 24:True -1 -1 0", None),
        (f"vllm::inplace_fused_experts h2x64 h4x64x64 h4x64x32 {ROUTED}", "shows every expert"),
        ("_Linear h32x64 h4x64 @ nvjet_tst", None),
        ("_Linear h32x64 h4x64 @ nvjet_qqtst", "already quantized"),
        (f"{LAYER} > aten::unbind b2x999x16x2x16", "matmuls run in fp8"),
    ],
)
def test_assumptions_are_shown_in_the_floor_note(cli, call, assumption):
    row = run(cli, call)
    assert ("estimated" in row["flags"]) == bool(assumption)
    assert not assumption or assumption in row["floor_note"]


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (LAYER, "type of its KV cache"),
        (f"{LAYER} @ reshape_and_cache<__nv_bfloat16, (vllm::Fp8KVCacheDataType)0>", "type of its KV cache"),
        (f"{LAYER} > _vllm_fa3_C::fwd {POOL} 7:i3 11:i2 14:i2x9 24:True 31 0", "a sliding window"),
        (f"{LAYER} > {CACHE} > aiter::mha_varlen_fwd {PACKED} i3 i3 12:True 3 0", "a sliding window"),
        (f"{LAYER} > {CACHE} @ fmhaSm100aKernel_H64PagedKvSlidingOrChunkedCausal", "a sliding window"),
        ("_Linear h32x64 h4x64", "whether its GEMM runs in fp8"),
    ],
)
def test_a_layer_has_no_floor_where_its_work_is_hidden_or_partial(cli, call, why):
    row = run(cli, call)
    assert (row["floor_us"], why in row["floor_note"]) == (None, True)


INT8 = f"h2x64 c4x64x64 c4x64x32 {ROUTED}"
FORWARD_LAYER = "vllm::moe_forward h2x64 h2x4 > aten::view i2x2 > aten::view"


@pytest.mark.parametrize(
    ("call", "peak"),
    [
        (f"vllm::inplace_fused_experts h2x64 e4x64x64 e4x64x32 {ROUTED}", "fp8"),
        (f"vllm::inplace_fused_experts {INT8} 7:False True False False 13:4", "int8"),
        (f"vllm::inplace_fused_experts {INT8} 7:False False True False 13:4", "bf16"),
        (f"sglang::outplace_fused_experts {INT8} 10:False True False False", "int8"),
        (f"sglang::outplace_fused_experts {INT8} 10:False False True False", "bf16"),
        (f"sglang::inplace_fused_experts h2x64 c4x64x32 c4x64x16 {ROUTED} 10:False False False True", "bf16"),
        (f"aiter::fused_moe_ {INT8} 12:f4 32", "int8"),
        (f"{FORWARD_LAYER} c4x64x64", "int8"),
        (f"{FORWARD_LAYER} e4x64x64 @ Marlin", "bf16"),
        (f"{FORWARD_LAYER} b4x64x32 @ _matmul_ogs_NNT_bf16xbf16xmxfp4", "bf16"),
        (f"{FORWARD_LAYER} b4x64x32", "fp4"),
        (f"{LAYER} > _vllm_fa3_C::fwd {POOL.replace('h', 'e')} 7:i3 11:i2 14:i2x9 24:True -1 -1", "fp8"),
        (f"{LAYER} > aiter::pa_fwd_asm h2x4x16 e999x2x1x16x16", "bf16"),
    ],
)
def test_the_peak_is_that_of_the_gemms_precision(cli, call, peak):
    assert run(cli, call)["peak_class"] == peak


@needs_corpus
def test_megatrons_fused_functions(cli):
    rows = {row["label"]: row for row in cli.load(CORPUS / "public/ranks/megatron-tp8/rank0.json.gz")}
    assert rows["ScaledUpperTriangMaskedSoftmax"]["bytes"] == 3 * 32 * 2048 * 2048
    assert rows["FusedLayerNormAffineFunction"]["bytes"] == 2 * (2 * 8192 + 2) * 4096
