"""Tiny pipelines that take text, built by diffusers' and transformers' own code."""

import json
from pathlib import Path

import diffusers as d
import torch
import transformers as hf

from tests.support.diffusers_models import build
from tests.support.llama_cpp import VOCABULARY, byte_level_tokenizer

_T5 = {"vocab_size": VOCABULARY, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def _tokenizer():
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(), pad_token="<pad>", eos_token="</s>", model_max_length=16
    )


def _clip(kind, width):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 32, "num_attention_heads": 2}
    return kind(
        hf.CLIPTextConfig(vocab_size=VOCABULARY, num_hidden_layers=2, bos_token_id=1, eos_token_id=2, **sizes)
    )


def _vae():
    return d.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4, shift_factor=0.1, scaling_factor=1.5)


def _flux():
    transformer = build("flux")[0]
    t5 = hf.T5EncoderModel(hf.T5Config(d_model=32, **_T5))
    encoders = _clip(hf.CLIPTextModel, 32), _tokenizer(), t5, _tokenizer()
    return d.FluxPipeline(d.FlowMatchEulerDiscreteScheduler(), _vae(), *encoders, transformer), {
        "max_sequence_length": 8
    }


def _sdxl():
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 64,
    }
    unet = d.UNet2DConditionModel.from_config(
        {**build("sdxl")[0].config, "_use_default_values": [], "transformer_layers_per_block": 1, **added}
    )
    encoders = (
        _clip(hf.CLIPTextModel, 16),
        _clip(hf.CLIPTextModelWithProjection, 16),
        _tokenizer(),
        _tokenizer(),
    )
    return d.StableDiffusionXLPipeline(_vae(), *encoders, unet, d.DDIMScheduler(steps_offset=1)), {}


def _wan():
    config = {**build("wan")[0].config, "attention_head_dim": 16, "in_channels": 16, "out_channels": 16}
    first, second = (d.WanTransformer3DModel.from_config(config) for _ in range(2))
    vae = d.AutoencoderKLWan(base_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    text = _tokenizer(), hf.UMT5EncoderModel(hf.UMT5Config(d_model=16, **_T5))
    pipeline = d.WanPipeline(
        *text, vae, d.FlowMatchEulerDiscreteScheduler(), first, second, boundary_ratio=0.5
    )
    return pipeline, {"num_frames": 5, "max_sequence_length": 8}


def save_pipeline(name, folder):
    """Returns the arguments that keep a run small."""
    torch.manual_seed(0)
    pipeline, arguments = {"flux": _flux, "sdxl": _sdxl, "wan": _wan}[name]()
    pipeline.save_pretrained(folder)
    return {"height": 16, "width": 16, **arguments}


def load_pipeline(folder, **options):
    name = json.loads(Path(folder, "model_index.json").read_text())["_class_name"]
    return getattr(d, name).from_pretrained(folder, **options)


def generate(folder, arguments, dtype=torch.float32, **components):
    pipeline = load_pipeline(folder, dtype=dtype, **components)
    generator = torch.Generator().manual_seed(5)
    return pipeline(
        ["a kite"],
        num_inference_steps=2,
        generator=generator,
        output_type="pt",
        return_dict=False,
        **arguments,
    )[0]


def quick(arguments, **options):
    """Options for `hubconv.calibrate`."""
    given = [f"{key}={value}" for key, value in arguments.items()]
    return {
        "n_steps": 2,
        "calib_size": 4,
        "model_dtype": "Float",
        "extra_param": given,
        "output": "calibration.safetensors",
        **options,
    }
