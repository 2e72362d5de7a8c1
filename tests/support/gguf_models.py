"""GGUF language models that are written by hand: outlines for llama-quantize, and a Llama that runs."""

import gguf
import numpy as np

from tests.support.importance import write_imatrix
from tests.support.llama_cpp import tensors_of

ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_gguf(path, architecture, tensors, tensors_per_shard=0, **keys):
    """Takes arrays, or pairs of blocks and their type. A key's `__` stands for its dot."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    sizes = {"context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    heads = {"attention__head_count": 4, "attention__head_count_kv": 4}
    norms = {"attention__layer_norm_rms_epsilon": 1e-5, "attention__layer_norm_epsilon": 1e-5}
    for key, value in {**sizes, **heads, **norms, **keys}.items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{architecture}.{key.replace('__', '.')}", value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_TOKENS)
    writer.add_token_types([2, 3, 3] + [6] * 256)
    for name, tensor in tensors.items():
        data, dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small_llama(path, layers=1, experts=0, *, has_mxfp4_experts=False, **keys):
    generator = np.random.default_rng(0)

    def matrix(*shape):
        return generator.normal(0, 0.05, (*shape, 256)).astype(np.float16)

    def stack():
        kind = gguf.GGMLQuantizationType.MXFP4
        return (
            (gguf.quantize(matrix(experts, 256), kind), kind) if has_mxfp4_experts else matrix(experts, 256)
        )

    ones = np.ones(256, np.float32)
    tensors = {"token_embd": matrix(len(_TOKENS)), "output": matrix(len(_TOKENS)), "output_norm": ones}
    for layer in range(layers):
        own = {"attn_norm": ones, "ffn_norm": ones} | {name: matrix(256) for name in ATTENTION}
        if experts:
            own["ffn_gate_inp"] = matrix(experts).astype(np.float32)
            own |= {f"{name}_exps": stack() for name in FEED_FORWARD}
            keys |= {"expert_count": experts, "expert_used_count": experts}
        else:
            own |= {name: matrix(256) for name in FEED_FORWARD}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    named = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    return write_gguf(path, "llama", named, block_count=layers, **keys)


def imatrix_for(model, path, without=()):
    """Makes up an entry for each matrix, but for those whose names start with one of `without`."""
    generator = np.random.default_rng(0)
    entries = {}
    for name, tensor in tensors_of(model).items():
        columns, *rest = map(int, tensor.shape)
        if rest and name.endswith(".weight") and not name.startswith(("token_embd", "output.", *without)):
            entries[name.removesuffix(".weight")] = generator.lognormal(0, 0.5, (*rest[1:], columns))
    return write_imatrix(path, entries)
