"""A tiny LFM2-Audio release: the real names, with transformers' LFM2 as backbone and detokenizer."""

import torch

from tests.support import transformers_models
from tests.support.files import randn, save, write
from tests.support.llama_cpp import VOCABULARY, save_tokenizer

# llama.cpp takes no other.
ENCODER_WIDTH = 512
_LAYERS = 1


def _random(shapes):
    return {
        name: randn(*shape, seed=seed, dtype=torch.float32)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def encoder():
    width = ENCODER_WIDTH
    channels = 32
    layer = {
        f"norm_{name}": (width,) for name in ("feed_forward1", "feed_forward2", "conv", "self_att", "out")
    }
    layer |= {f"self_attn.linear_{name}": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {f"feed_forward{n}.linear{m}": (width, width) for n in (1, 2) for m in (1, 2)}
    layer |= {"conv.pointwise_conv1": (2 * width, width, 1), "conv.pointwise_conv2": (width, width, 1)}
    layer |= {"conv.depthwise_conv": (width, 1, 9), "conv.batch_norm": (width,)}
    modules = {f"conformer.layers.{n}.{name}": shape for n in range(_LAYERS) for name, shape in layer.items()}
    modules |= {f"conformer.pre_encode.conv.{n}": (channels, 1, 3, 3) for n in (0, 2, 5)}
    modules |= {f"conformer.pre_encode.conv.{n}": (channels, channels, 1, 1) for n in (3, 6)}
    modules |= {"conformer.pre_encode.out": (width, 16 * channels), "audio_adapter.model.0": (width,)}
    modules |= {"audio_adapter.model.1": (64, width), "audio_adapter.model.3": (64, 64)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    bare = {"self_attn.linear_pos.weight": (width, width), "conv.batch_norm.running_mean": (width,)}
    bare |= {f"self_attn.pos_bias_{name}": (2, width // 2) for name in "uv"}
    tensors = _random(
        shapes
        | {f"conformer.layers.{n}.{name}": shape for n in range(_LAYERS) for name, shape in bare.items()}
    )
    for number in range(_LAYERS):
        norm = f"conformer.layers.{number}.conv.batch_norm"
        tensors |= {
            f"{norm}.running_var": torch.linspace(0.001, 2, width),
            f"{norm}.num_batches_tracked": torch.tensor(5),
        }
    return tensors


def _depthformer():
    layer = {
        "operator.qkv_proj": (96, 64),
        "operator.out_proj": (64, 64),
        "operator_norm": (64,),
        "ffn_norm": (64,),
    }
    layer |= {f"operator.bounded_attention.{side}_layernorm": (16,) for side in "qk"}
    layer |= {"feed_forward.w1": (80, 64), "feed_forward.w3": (80, 64), "feed_forward.w2": (64, 80)}
    shapes = {
        f"depthformer.layers.{n}.{name}.weight": shape
        for n in range(_LAYERS)
        for name, shape in layer.items()
    }
    tensors = _random(shapes | {"depth_linear.weight": (128, 64), "depth_linear.bias": (128,)})
    for seed, module in enumerate(("audio_embedding", "depth_embeddings.0", "depth_embeddings.1")):
        # llama.cpp's encoder wants a row of the audio embedding for each position.
        rows = 33 if seed else 1500
        tensors |= {
            f"{module}.{name}.weight": randn(rows, 64, seed=seed) for name in ("embedding", "to_logits")
        }
        tensors[f"{module}.embedding_norm.weight"] = randn(64)
    return tensors


def save_release(folder):
    """Returns the backbone."""
    model = transformers_models.build("lfm2", vocab_size=VOCABULARY)
    decoder = {f"lfm.{name}": tensor for name, tensor in model.model.state_dict().items()}
    settings = {**model.config.to_diff_dict(), "architectures": ["Lfm2ForCausalLM"]}
    save(
        f"{folder}/model.safetensors",
        decoder | encoder() | _depthformer() | {"codebook_offsets": torch.arange(2)},
    )
    config = {
        "architectures": ["Lfm2AudioForConditionalGeneration"],
        "codebooks": 2,
        "interleaved_n_audio": 9,
        "depthformer": {"layers": _LAYERS, "dim": 64, "tie": True},
        "encoder": {"n_layers": _LAYERS, "d_model": ENCODER_WIDTH, "n_heads": 2, "feat_in": 128},
        "lfm": settings,
    }
    write(f"{folder}/config.json", config)
    own = _random(
        {"emb.emb.weight": (40, 32), "istft.window": (20,), "lin.weight": (18, 64), "lin.bias": (18,)}
    )
    save(f"{folder}/audio_detokenizer/model.safetensors", decoder | own)
    sliding = {"layer_types": ["conv", "sliding_attention"], "sliding_window": 30, "output_size": 18}
    write(
        f"{folder}/audio_detokenizer/config.json",
        settings | sliding | {"architectures": ["Lfm25AudioTokenizer"]},
    )
    save_tokenizer(folder)
    return model
