"""Tiny models that see, with every parameter random, and their logits in transformers and in mlx-vlm."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from tests.support.mlx_models import DELTA, EXPERTS, SHARED, SLIDING, SMALL, TEXT_MODELS

IMAGE, VIDEO, START, END, AUDIO = range(90, 95)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def prompt(image_tokens, *further):
    return np.array([[5, 17, START, *[IMAGE] * image_tokens, END, 23, *further, 8, 41]])


@dataclass
class Case:
    model_type: str
    text: dict
    vision: dict
    top: dict
    inputs: dict = field(repr=False)


def qwen(model_type, text, vision, section=(2, 3, 3)):
    rope = {"rope_type": "default", "rope_theta": 37.0, "mrope_section": list(section)}
    tokens = prompt(6)
    return Case(
        model_type,
        {**text, "rope_theta": None, "rope_parameters": rope},
        {"depth": 2, "num_heads": 2, "patch_size": 4, **vision},
        {
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "vision_start_token_id": START,
            "vision_end_token_id": END,
        },
        {
            "input_ids": tokens,
            "pixel_values": noise(24, 3 * 2 * 4 * 4),
            "image_grid_thw": np.array([[1, 4, 6]]),
            "mm_token_type_ids": (tokens == IMAGE).astype(int),
        },
    )


def gemma3():
    tokens = prompt(4)
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 11.0},
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 37.0},
    }
    return Case(
        "gemma3",
        {**SLIDING, "rope_theta": None, "rope_parameters": rope, "query_pre_attn_scalar": 12},
        TOWER | {"image_size": 16},
        {"image_token_index": IMAGE, "mm_tokens_per_image": 4},
        {
            "input_ids": tokens,
            "pixel_values": noise(1, 3, 16, 16),
            "token_type_ids": (tokens == IMAGE).astype(int),
        },
    )


def gemma4():
    tokens = prompt(6, *[AUDIO] * 4)
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 48}
    return Case(
        "gemma4",
        # With all experts in use, rounding cannot tip a choice between two.
        TEXT_MODELS["gemma4_text"] | {"top_k_experts": 4, "num_kv_shared_layers": 0},
        {
            **TOWER,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
            "use_clipped_linears": True,
            "standardize": True,
        },
        {
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "audio_token_id": AUDIO,
            "audio_config": audio | {"subsampling_conv_channels": [128, 8]},
        },
        {
            "input_ids": tokens,
            "pixel_values": noise(1, 24, 3 * 4 * 4),
            "image_position_ids": np.array([[(x, y) for y in range(4) for x in range(6)]]),
            "input_features": noise(1, 16, 128),
            "input_features_mask": np.ones((1, 16), bool),
        },
    )


def idefics(model_type):
    inputs = {"input_ids": prompt(4), "pixel_values": noise(1, 1, 3, 16, 16)}
    top = {"image_token_id": IMAGE, "pad_token_id": 0}
    return Case(model_type, {"model_type": "llama"}, TOWER | {"image_size": 16}, top, inputs)


def mistral3(text):
    rope = {"rope_type": "axial", "rope_theta": 19.0}
    return Case(
        "mistral3",
        text | {"sliding_window": None},
        TOWER | {"image_size": 32, "hidden_act": "silu", "rope_parameters": rope},
        {"image_token_index": IMAGE},
        {"input_ids": prompt(6), "pixel_values": noise(1, 3, 16, 24), "image_sizes": np.array([[16, 24]])},
    )


def lfm2_vl():
    inputs = {
        "input_ids": prompt(4),
        "pixel_values": noise(1, 16, 3 * 4 * 4),
        "spatial_shapes": np.array([[4, 4]]),
        "pixel_attention_mask": np.ones((1, 16), int),
    }
    top = {"image_token_id": IMAGE, "projector_hidden_size": 32}
    return Case("lfm2_vl", TEXT_MODELS["lfm2"], TOWER | {"num_patches": 16}, top, inputs)


TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"patch_size": 4}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
HALF_ROTATED = DELTA | {"partial_rotary_factor": 0.5}
VISION_MODELS = {
    "qwen2_vl": qwen("qwen2_vl", {}, {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}),
    "qwen2_5_vl": qwen("qwen2_5_vl", {}, QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": qwen("qwen3_vl", {}, DEEPSTACK, (4, 2, 2)),
    "qwen3_vl_moe": qwen("qwen3_vl_moe", EXPERTS, DEEPSTACK, (4, 2, 2)),
    "qwen3_5": qwen("qwen3_5", HALF_ROTATED, QWEN3_TOWER, (2, 1, 1)),
    "qwen3_5_moe": qwen("qwen3_5_moe", HALF_ROTATED | SHARED, QWEN3_TOWER, (2, 1, 1)),
    "gemma3": gemma3(),
    "gemma4": gemma4(),
    "idefics3": idefics("idefics3"),
    "smolvlm": idefics("smolvlm"),
    "mistral3": mistral3({"model_type": "mistral"}),
    "ministral3": mistral3({"model_type": "ministral3", **TEXT_MODELS["ministral3"]}),
    "lfm2_vl": lfm2_vl(),
}


@torch.no_grad()
def build(name, **top):
    case = copy.deepcopy(VISION_MODELS[name])
    text = SMALL | case.text
    if text["rope_theta"] is None:
        del text["rope_theta"]
    config = hf.AutoConfig.for_model(
        case.model_type, text_config=text, vision_config=case.vision, **case.top | top
    )
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    # Zero biases and norms of ones would hide a tensor that is lost, swapped or shifted.
    for key, tensor in sorted(model.state_dict().items()):
        random = torch.randn(tensor.shape, generator=generator)
        if key.endswith(("put_min", "put_max")):
            tensor.copy_((1.5 + 0.1 * random) * (-1 if key.endswith("min") else 1))
        elif tensor.ndim > 1:
            tensor.copy_(0.08 * random)
        elif tensor.is_floating_point():
            tensor.copy_(tensor.round().clamp(0, 1) + 0.2 * random)
        # Gemma 4 leaves the scaling of its attention to this norm.
        if name == "gemma4" and key.endswith("q_norm.weight"):
            tensor.mul_(0.25)
    return model


@torch.no_grad()
def logits_in_transformers(model, name):
    inputs = {key: torch.tensor(value) for key, value in VISION_MODELS[name].inputs.items()}
    return model(**inputs, use_cache=False).logits[0].float().numpy()


def logits_in_mlx_vlm(folder, name):
    """Loads strictly, so that a missing or spare tensor fails, and computes in fp32."""
    import mlx.core as mx
    from mlx_vlm.utils import load_model

    model = load_model(Path(folder))
    model.set_dtype(mx.float32)
    inputs = {key: mx.array(value) for key, value in VISION_MODELS[name].inputs.items()}
    return np.array(model(inputs.pop("input_ids"), inputs.pop("pixel_values"), mask=None, **inputs).logits[0])
