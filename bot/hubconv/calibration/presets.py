"""Model-Optimizer's twelve models: where they are, how to run them, and which layers to leave alone.

They follow models_utils.py and utils.py in examples/diffusers/quantization of Model-Optimizer 0.49.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_EMBEDDERS = "time_text_embed|context_embedder|norm_out|x_embedder"
_USUAL = f"time_emb_proj|time_embedding|conv_in|conv_out|conv_shortcut|add_embedding|pos_embed|{_EMBEDDERS}"
_FLUX = f"{_EMBEDDERS}|time_guidance_embed|stream_modulation|^proj_out"
_LTX = "proj_in|proj_out|time_embed|caption_projection|patchify_proj|adaln_single"
_WAN = "patch_embedding|condition_embedder|proj_out"
VAE_KEPT = r"^(?!.*resnets\.\d+\.conv[12](\.conv)?$)"


@dataclass(frozen=True)
class Preset:
    repo: str
    # The pipeline classes whose layer filter this is, when no --model is given, start with this.
    pipelines: str
    # A regular expression, searched for in each layer's name.
    kept: str
    # Negative numbers count from the last block.
    kept_blocks: tuple[int, ...] = ()
    # Quantized by max even under SVDQuant.
    unsmoothed: str = "(?!)"
    arguments: Mapping[str, object] = field(default_factory=dict)
    # With fp4 and --quantize-mha, attention's output is quantized too.
    quantizes_attention_output: bool = False


def _video(height: int, width: int, frames: int, **others: float) -> dict[str, object]:
    return {
        "height": height,
        "width": width,
        "num_frames": frames,
        "negative_prompt": "blurry, distorted, low quality",
        **others,
    }


_SQUARE = {"height": 1024, "width": 1024}
_FLUX_CALL = {**_SQUARE, "guidance_scale": 3.5, "max_sequence_length": 512}
_LTX_BLOCKS = (0, 1, 2, 45, 46, 47)
_WAN_BLOCKS = (0, 1, 2, 37, 38, 39)
PRESETS = {
    "sdxl-1.0": Preset("stabilityai/stable-diffusion-xl-base-1.0", "StableDiffusion", _USUAL),
    "sdxl-turbo": Preset("stabilityai/sdxl-turbo", "StableDiffusion", _USUAL),
    "sd3-medium": Preset("stabilityai/stable-diffusion-3-medium-diffusers", "StableDiffusion", _USUAL),
    "sd3.5-medium": Preset("stabilityai/stable-diffusion-3.5-medium", "StableDiffusion", _USUAL),
    "flux-dev": Preset(
        "black-forest-labs/FLUX.1-dev", "Flux", _FLUX, arguments=_FLUX_CALL, quantizes_attention_output=True
    ),
    "flux-schnell": Preset(
        "black-forest-labs/FLUX.1-schnell",
        "Flux",
        _USUAL,
        arguments=_FLUX_CALL,
        quantizes_attention_output=True,
    ),
    "flux2-dev": Preset(
        "black-forest-labs/FLUX.2-dev", "Flux", _FLUX, arguments=_SQUARE, quantizes_attention_output=True
    ),
    "ltx-video-dev": Preset(
        "Lightricks/LTX-Video-0.9.7-dev", "LTX", _LTX, _LTX_BLOCKS, arguments=_video(512, 704, 121)
    ),
    "ltx-2": Preset(
        "Lightricks/LTX-2", "LTX", _LTX, _LTX_BLOCKS, arguments=_video(768, 1280, 121, frame_rate=24.0)
    ),
    "wan2.2-t2v-14b": Preset(
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
        "Wan",
        _WAN,
        _WAN_BLOCKS,
        arguments=_video(720, 1280, 81, guidance_scale=4.0, guidance_scale_2=3.0),
    ),
    "wan2.2-t2v-5b": Preset(
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        "Wan",
        _WAN,
        _WAN_BLOCKS,
        arguments=_video(512, 768, 81, guidance_scale=5.0),
    ),
    "qwen-image": Preset(
        "Qwen/Qwen-Image",
        "QwenImage",
        r"^(?!transformer_blocks\.)",
        (0, 1, -2, -1),
        r"add_[qkv]_proj|to_add_out|txt_mlp|(img|txt)_mod",
        _SQUARE,
    ),
}
_UNKNOWN = Preset("", "", f"{_USUAL}|embed|^proj_(in|out)|final_layer|modulation")


def preset_for(pipeline_class: str) -> Preset:
    """Finds the layer filter for a pipeline's class. Sizes and guidance stay the pipeline's own."""
    return replace(
        next((each for each in PRESETS.values() if pipeline_class.startswith(each.pipelines)), _UNKNOWN),
        arguments={},
    )
