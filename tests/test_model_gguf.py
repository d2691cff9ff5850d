"""Models from GGUF files."""

import gguf
import numpy as np
import pytest

from kperf.errors import KperfError
from kperf.models import limit, model_config
from kperf.models.decoder import Attention, Load, State
from kperf.records import dtypes
from kperf.roofline import ops
from tests.model_support import weights, windows

Q = gguf.GGMLQuantizationType


def test_ggml_types_have_the_packages_widths():
    # The package still gives q8_1 two fp32 scales; ggml's are fp16. No file stores that type.
    for kind, (values, size) in (gguf.GGML_QUANT_SIZES | {Q.Q8_1: (32, 36)}).items():
        assert dtypes.DTYPES[dtypes.canonical(kind.name)].width == size / values, kind.name
    assert (dtypes.find("Q4_k"), dtypes.find("q40")) == ("q4_K", None)
    work = ops.bundled().work({"op": "gemm", "M": "1", "N": "8", "K": "256", "dtype": "fp32", "wdtype": "Q6_K"})
    assert work.bytes == 4 * 256 + 8 * 210 + 4 * 8


ATTENTION = {
    "attn_q": (Q.Q4_K, 256, 256),
    "attn_k": (Q.Q4_K, 128, 256),
    "attn_v": (Q.Q6_K, 128, 256),
    "attn_output": (Q.Q5_K, 256, 256),
}
MLP = {
    "ffn_norm": (Q.F32, 256),
    "ffn_gate": (Q.IQ4_XS, 512, 256),
    "ffn_up": (Q.Q8_0, 512, 256),
    "ffn_down": (Q.F16, 256, 512),
}


def write_gguf(path, architecture="llama", block=ATTENTION | MLP, keys=(), is_tied=False, **options):
    """Writes a model with two layers, and returns the bytes and the elements of all its tensors."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (
        {"block_count": 2, "attention.head_count": 4, "attention.head_count_kv": 2} | dict(keys)
    ).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_token_list([str(number) for number in range(5000)])
    writer.add_token_scores([0.0] * 5000)
    tensors = {"token_embd": (Q.Q4_0, 100, 256)} | ({} if is_tied else {"output": (Q.Q6_K, 100, 256)})
    tensors |= {f"blk.{index}.{name}": tensor for index in range(2) for name, tensor in block.items()}
    size = values = 0
    for name, (kind, *shape) in tensors.items():
        data = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        size, values = size + data.size, values + np.prod(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return size, values


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 7}, {"is_tied": True}])
def test_each_gguf_tensor_has_its_own_type(options, tmp_path):
    size, values = write_gguf(tmp_path / "m.gguf", **options)
    model = model_config.read(tmp_path)
    assert [weight.dtype for weight in model.layers[1].weights] == [
        "q4_K",
        "q4_K",
        "q6_K",
        "q5_K",
        "iq4_xs",
        "q8_0",
        "fp16",
    ]
    assert (model.stored_bytes, model.parameters, model.layers[0].attention) == (
        size,
        values,
        Attention(4, 2, 64, 64, 128),
    )
    assert model_config.files_of(tmp_path) == sorted(tmp_path.iterdir())
    unread = 0 if "is_tied" in options else 100 * 144
    assert limit.work(model, Load(1, 1, 10)).bytes == size - unread + 144 + 2 * 10 * 256 * 2


def test_gguf_layouts(tmp_path):
    def described(*arguments):
        size, _ = write_gguf(tmp_path / "m.gguf", *arguments)
        model = model_config.read(tmp_path / "m.gguf")
        assert model.stored_bytes == size
        return model

    joined = {
        "attn_qkv": (Q.Q4_K, 512, 256),
        "attn_output": (Q.Q4_K, 256, 256),
        "ffn_up": (Q.Q4_K, 1024, 256),
        "ffn_down": (Q.Q4_K, 256, 512),
    }
    assert [weight.n for weight in described("phi3", joined).layers[0].weights] == [256, 128, 128, 256, 512, 512, 256]
    experts = {f"ffn_{name}_exps": (Q.MXFP4, 8, 256, 256) for name in ("gate", "up", "down")} | {
        "ffn_gate_inp": (Q.F32, 8, 256)
    }
    model = described("gpt-oss", ATTENTION | experts, {"expert_used_count": 2, "attention.sliding_window": 32})
    assert (weights(model)["experts_up_proj"][1:7], windows(model)) == ((256, 256, "mxfp4", "fp4", 8, 2), [32, None])
    keys = {
        "attention.sliding_window": 32,
        "attention.sliding_window_pattern": [False, True],
        "attention.head_count_kv": [2, 2],
    }
    assert windows(described("gemma3", ATTENTION | MLP, keys)) == [None, 32]
    latent = {
        "attn_q": (Q.Q8_0, 384, 256),
        "attn_kv_a_mqa": (Q.Q8_0, 160, 256),
        "attn_k_b": (Q.Q8_0, 4, 128, 64),
        "attn_v_b": (Q.Q8_0, 4, 64, 128),
    }
    model = described("deepseek2", latent | {"attn_output": (Q.Q8_0, 256, 256)} | MLP)
    assert (model.layers[0].attention, weights(model)["kv_b_proj"][1:3]) == (Attention(4, 1, 96, 64, 160), (512, 128))
    sizes = {"ssm.inner_size": 256, "ssm.state_size": 64, "ssm.group_count": 2, "ssm.conv_kernel": 4}
    model = described("qwen35", {"attn_qkv": (Q.Q4_K, 512, 256), "ssm_out": (Q.Q4_K, 256, 256)} | MLP, sizes)
    assert list(weights(model)) == ["linear_qkv_proj", "out_proj", "gate_proj", "up_proj", "down_proj"]
    assert (model.blocks[0].state, model.layers[0].unknown) == (State(256 * 64, "fp32", 3 * 512, 256), None)
    assert described("llama", ATTENTION | MLP | {"odd": (Q.F16, 8, 8)}).layers[0].unknown == "the tensor odd.weight"


def test_a_bad_gguf_file(tmp_path):
    path = tmp_path / "m.gguf"
    write_gguf(path)
    whole = path.read_bytes()
    for size in (*range(0, 400, 7), 30_000, 79_500, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(KperfError, match="is truncated"):
            model_config.read(path)
    write_gguf(path, "rwkv7")
    with pytest.raises(KperfError, match="'rwkv7', which kperf cannot describe"):
        model_config.read(path)
    write_gguf(path, keys={"block_count": 3})
    with pytest.raises(KperfError, match=r"has no tensor of blk\.2"):
        model_config.read(path)
    write_gguf(path, split_max_tensors=10)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(KperfError, match=r"put m-00002-of-00002\.gguf beside it"):
        model_config.read(tmp_path / "m-00001-of-00002.gguf")
