"""Makes inputs for a tiny denoiser from the names of its arguments."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.census.denoiser_configs import CHANNELS, CONTEXT

Inputs = dict[str, Any]
_WORDS = 6
_TOKENS = 16
# Tokens, a picture, a video with its frames after and before its channels, and sound.
_LATENT_SHAPES = (
    (1, _TOKENS, CHANNELS),
    (1, CHANNELS, 8, 8),
    (1, CHANNELS, 2, 8, 8),
    (1, 2, CHANNELS, 8, 8),
    (1, CHANNELS, _TOKENS),
    (1, 2, 8, 8, CHANNELS),
    (1, _TOKENS, 64),
    (1, _TOKENS, CONTEXT),
    (1, 2, 8, 8, 2 * CHANNELS + 1),
)


def candidate_inputs(model: torch.nn.Module) -> Iterator[Inputs]:
    """Yields inputs to try, in bf16. Most of them do not fit the model."""
    accepted = inspect.signature(model.forward).parameters
    for shape in _LATENT_SHAPES:
        usual = {name: value for name, value in _usual(shape, model.config).items() if name in accepted}
        given = usual | _special(type(model).__name__)
        yield given
        yield {name: value for name, value in given.items() if name != "guidance"}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def _usual(shape: tuple[int, ...], config: Any) -> Inputs:
    axes = len(config.get("axes_dims_rope") or range(3))
    names_by_value = [
        (_random(*shape), "hidden_states sample controlnet_cond control_hidden_states inputs_embeds"),
        (_random(1, _WORDS, CONTEXT), "encoder_hidden_states text_bth encoder_hidden_states_t5"),
        (_random(1, _WORDS, CONTEXT), "encoder_hidden_states_2 audio_encoder_hidden_states image_embeds"),
        (_random(1, CONTEXT), "pooled_projections pooled_embeds proj_embedding"),
        (torch.tensor([0.5]).bfloat16(), "timestep timesteps guidance timestep_ratio"),
        (torch.ones(1, _WORDS, dtype=torch.bool), "encoder_attention_mask encoder_attention_mask_2"),
        (torch.ones(1, _WORDS, dtype=torch.bool), "text_embedding_mask text_embedding_mask_t5 encoder_mask"),
        (torch.tensor([[8.0, 8.0]]), "original_size target_size crop_coords"),
        (torch.arange(_TOKENS * axes).reshape(_TOKENS, axes).float(), "img_ids"),
        (torch.zeros(_WORDS, axes), "txt_ids"),
        ([(1, 4, 4)], "img_shapes"),
        (torch.tensor([_WORDS]), "text_lens"),
    ]
    return {name: value for value, names in names_by_value for name in names.split()}


def _special(class_name: str) -> Inputs:
    """Gives the arguments that only this class has, or that it takes in its own form."""
    half = torch.tensor([0.5]).bfloat16()
    hint = {"controlnet_cond": _random(1, 3, 8, 8)}
    grid = {"num_frames": 1, "height": 4, "width": 4}
    hunyuan = {"image_meta_size": torch.ones(1, 6), "style": torch.tensor([0])}
    positions = {"visual_rope_pos": [torch.arange(2), torch.arange(4), torch.arange(4)]}
    length = _WORDS + _TOKENS
    places = torch.arange(3 * length).reshape(length, 3)
    zeros = torch.zeros(length, dtype=torch.long)
    packed = {
        "hidden_states": _random(1, _TOKENS, 4 * CHANNELS),
        "timestep_indices": zeros,
        "token_tags": zeros,
        "position_ids": places,
        "text_indices": torch.arange(_WORDS),
    }
    return {
        "AceStepTransformer1DModel": {
            "timestep_r": half,
            "context_latents": _random(1, _TOKENS, 8),
            "encoder_hidden_states": _random(1, _WORDS, 64),
        },
        "AnyFlowTransformer3DModel": {"timestep": half.repeat(1, 2), "r_timestep": half.repeat(1, 2)},
        "BriaFibo2Transformer2DModel": {"encoder_hidden_states": _random(1, 2, _WORDS, CONTEXT)},
        "BriaFiboTransformer2DModel": {"text_encoder_layers": [_random(1, _WORDS, CONTEXT)] * 4},
        "ControlNetModel": hint,
        "ControlNetUnionModel": {
            "controlnet_cond": [hint["controlnet_cond"]],
            "control_type": torch.eye(6)[:1],
            "control_type_idx": [0],
        },
        "DiTTransformer2DModel": {"class_labels": torch.tensor([1])},
        "EasyAnimateTransformer3DModel": {"encoder_hidden_states_t5": None},
        "GlmImageTransformer2DModel": {
            "prior_token_id": torch.arange(_TOKENS)[None],
            "prior_token_drop": torch.zeros(1, _TOKENS, dtype=torch.bool),
        },
        "HiDreamImageTransformer2DModel": {"encoder_hidden_states_llama3": _random(4, 1, _WORDS, CONTEXT)},
        "HunyuanDiT2DControlNetModel": hunyuan,
        "HunyuanDiT2DModel": hunyuan,
        "I2VGenXLUNet": {
            "fps": torch.tensor([8]),
            "image_latents": _random(1, CHANNELS, 2, 8, 8),
            "image_embeddings": _random(1, CONTEXT),
        },
        "Ideogram4Transformer2DModel": {
            "encoder_hidden_states": _random(1, _TOKENS, CONTEXT),
            "position_ids": places[None, :_TOKENS],
            "segment_ids": zeros[None, :_TOKENS],
            "indicator": torch.tensor([[3] * _WORDS + [2] * (_TOKENS - _WORDS)]),
        },
        "JoyImageEditPlusTransformer3DModel": {
            "hidden_states": _random(1, _TOKENS, CHANNELS, 1, 2, 2),
            "shape_list": [[(1, 4, 4)]],
        },
        "Kandinsky5Transformer3DModel": positions | {"text_rope_pos": torch.arange(_WORDS)},
        "Kandinsky6Transformer3DModel": positions,
        "Krea2Transformer2DModel": {
            "encoder_hidden_states": _random(1, _WORDS, 12, CONTEXT),
            "position_ids": places,
        },
        "LTX2VideoTransformer3DModel": grid
        | {"audio_hidden_states": _random(1, 3, CHANNELS), "audio_num_frames": 3},
        "LTXVideoTransformer3DModel": grid,
        "LatteTransformer3DModel": {"encoder_attention_mask": None},
        "LuminaNextDiT2DModel": {
            "image_rotary_emb": torch.ones(8, 8, 16, dtype=torch.complex64),
            "cross_attention_kwargs": {},
        },
        "MiniMaxH3ImageTransformer2DModel": packed
        | {"image_indices": torch.arange(_WORDS, length), "pdd_step_index": 0},
        "MiniMaxH3Transformer3DModel": packed
        | {
            "hidden_states": _random(1, _TOKENS - 2, 4 * CHANNELS),
            "audio_hidden_states": _random(1, 2, CHANNELS),
            "video_indices": torch.arange(_WORDS, length - 2),
            "audio_indices": torch.arange(length - 2, length),
        },
        "MiniMaxMusic3Transformer1DModel": {"encoder_hidden_states": _random(1, _TOKENS, CONTEXT)},
        "MotifVideoTransformer3DModel": {"image_embeds": None},
        "OmniGenTransformer2DModel": {
            "input_ids": torch.arange(1, _WORDS)[None],
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": torch.ones(1, length, length).bfloat16(),
            "position_ids": torch.arange(length)[None],
        },
        "PriorTransformer": {
            "hidden_states": _random(1, CONTEXT),
            "encoder_hidden_states": _random(1, 77, CONTEXT),
        },
        "QwenImage21Transformer2DModel": {
            "img_shapes": [[(1, 4, 4)]],
            "img_mask": torch.tensor([[False] * _WORDS + [True] * 4]),
        },
        "StableAudio3DiTModel": {"global_hidden_states": _random(1, CONTEXT)},
        "StableAudioDiTModel": {"global_hidden_states": _random(1, 1, CONTEXT)},
        "StableCascadeUNet": {"clip_text_pooled": _random(1, 1, CONTEXT)},
        "UNetMotionModel": {"encoder_hidden_states": _random(2, _WORDS, CONTEXT)},
        "UNetControlNetXSModel": hint,
        "UNetSpatioTemporalConditionModel": {"added_time_ids": torch.ones(1, 3)},
        "UVit2DModel": {
            "input_ids": torch.arange(_TOKENS).reshape(1, 4, 4),
            "pooled_text_emb": _random(1, CONTEXT),
            "micro_conds": torch.ones(1, 5),
        },
        "WanAnimateTransformer3DModel": {
            "hidden_states": _random(1, 12, 3, 8, 8),
            "encoder_hidden_states_image": _random(1, _WORDS, CONTEXT),
            "pose_hidden_states": _random(1, CHANNELS, 2, 8, 8),
            "face_pixel_values": _random(1, 3, 8, 8, 8),
        },
        "ZImageTransformer2DModel": {
            "x": [_random(CHANNELS, 1, 8, 8)],
            "t": half,
            "cap_feats": [_random(_WORDS, CONTEXT)],
        },
    }.get(class_name, {})
