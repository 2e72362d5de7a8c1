"""Generated checkpoints with a real model's names and Gaussian weights."""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np

Shapes = dict[str, tuple[int, ...]]


def ltx_shapes(width: int, blocks: int) -> Shapes:
    """An LTX-2 DiT as ComfyUI detects it. Width 4096 with 8 blocks is 4.3 GB in bf16."""
    shapes: Shapes = {
        "adaln_single.emb.timestep_embedder.linear_1.bias": (width,),
        "audio_adaln_single.linear.weight": (width, 256),
        "patchify_proj.weight": (width, 128),
        "proj_out.weight": (128, width),
    }
    linears = {
        f"attn{n}.{name}": (width, width) for n in (1, 2) for name in ("to_q", "to_k", "to_v", "to_out.0")
    }
    linears |= {"ff.net.0.proj": (4 * width, width), "ff.net.2": (width, 4 * width)}
    for block in range(blocks):
        shapes[f"transformer_blocks.{block}.scale_shift_table"] = (6, width)
        for name, shape in linears.items():
            shapes[f"transformer_blocks.{block}.{name}.weight"] = shape
            shapes[f"transformer_blocks.{block}.{name}.bias"] = shape[:1]
    return {f"model.diffusion_model.{name}": shape for name, shape in shapes.items()}


def llama_folder(folder: Path, layers: int = 16, *, width: int = 2048, tokens: int = 128_256) -> Path:
    """By default Llama 3.2 1B's sizes, with a tokenizer as large as its own."""
    hidden = 8192
    layer: Shapes = {
        f"self_attn.{name}_proj": (width if name in "qo" else width // 4, width) for name in "qkvo"
    }
    layer |= {
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes: Shapes = {"model.embed_tokens.weight": (tokens, width), "model.norm.weight": (width,)}
    shapes |= {
        f"model.layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in layer.items()
    }
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": tokens,
        "tie_word_embeddings": True,
    }
    words = [str(number) for number in range(tokens)]
    merges = [[word[:cut], word[cut:]] for word in words for cut in range(1, len(word))][:280_000]
    model = {"type": "BPE", "vocab": {word: number for number, word in enumerate(words)}, "merges": merges}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": {"type": "ByteLevel"}, "model": model}, indent=2)
    )
    write_bf16(folder / "model.safetensors", shapes)
    return folder


def write_bf16(path: Path, shapes: Shapes, *, sparse: bool = False, unrepeated: bool = False) -> Path:
    header: dict[str, object] = {"__metadata__": {"format": "pt", "config": "{}"}}
    size = 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for offset in range(0, 0 if sparse else size, len(_pool())):
            block = _with_other_signs(offset) if unrepeated else _pool()
            file.write(block[: size - offset])
        file.truncate(8 + len(text) + size)
    return path


def _with_other_signs(seed: int) -> bytes:
    """Gives values that Xet cannot find in any other block, and so has to upload."""
    values = np.frombuffer(_pool(), np.uint16)
    signs = np.random.default_rng(seed).integers(0, 1 << 16, values.size, np.uint16) & 0x8000
    return (values ^ signs).tobytes()


@cache
def _pool() -> bytes:
    """One run of values, repeated: nothing measured here depends on their order."""
    values = np.random.default_rng(0).normal(0, 0.02, 16_777_259).astype(np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
