"""The table between diffusers' names for an AutoencoderKL and the original (ldm) ones.

It agrees with convert_ldm_vae_checkpoint in loaders/single_file_utils.py of diffusers 0.43.
"""

import re
from collections.abc import Collection

_SIDE = r"(encoder|decoder)\."
_NUMBER = r"(\d\d?)"
_RESNET = re.compile(rf"{_SIDE}(down|up)_blocks\.{_NUMBER}\.resnets\.{_NUMBER}\.(\w+)")
_RESAMPLER = re.compile(rf"{_SIDE}(down|up)_blocks\.{_NUMBER}\.(?:down|up)samplers\.0\.conv")
_MIDDLE_RESNET = re.compile(rf"{_SIDE}mid_block\.resnets\.([01])\.(\w+)")
_ATTENTION = re.compile(rf"{_SIDE}mid_block\.attentions\.0\.(.+)")
_ATTENTION_WEIGHT = re.compile(rf"{_SIDE}mid\.attn_1\.(q|k|v|proj_out)\.weight")
_IN_RESNET = {
    "norm1": "norm1",
    "norm2": "norm2",
    "conv1": "conv1",
    "conv2": "conv2",
    "conv_shortcut": "nin_shortcut",
}
_IN_ATTENTION = {
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
    # Stable Diffusion's own repos still have these older names.
    "query": "q",
    "key": "k",
    "value": "v",
    "proj_attn": "proj_out",
}
_OUTSIDE_BLOCKS = {
    "quant_conv": "quant_conv",
    "post_quant_conv": "post_quant_conv",
    "encoder.conv_in": "encoder.conv_in",
    "encoder.conv_out": "encoder.conv_out",
    "encoder.conv_norm_out": "encoder.norm_out",
    "decoder.conv_in": "decoder.conv_in",
    "decoder.conv_out": "decoder.conv_out",
    "decoder.conv_norm_out": "decoder.norm_out",
}


def original_vae_names(names: Collection[str]) -> dict[str, str]:
    """Gives the original name of each of diffusers' tensors that has one."""
    resnets = filter(None, map(_RESNET.match, names))
    last_level = max((int(found[3]) for found in resnets if found[2] == "up"), default=0)
    originals = {}
    for name in names:
        module, _, kind = name.rpartition(".")
        if original := _original_module(module, last_level):
            originals[name] = f"{original}.{kind}"
    return originals


def is_attention_weight(original: str) -> bool:
    """Tells whether this is a 1x1 convolution in the original, and a Linear layer in diffusers."""
    return bool(_ATTENTION_WEIGHT.fullmatch(original))


def _original_module(module: str, last_level: int) -> str | None:
    def level(found: re.Match[str]) -> str:
        # The original numbers the decoder's levels from the image inwards.
        number = last_level - int(found[3]) if found[2] == "up" else int(found[3])
        return f"{found[1]}.{found[2]}.{number}"

    if (found := _RESNET.fullmatch(module)) and found[5] in _IN_RESNET:
        return f"{level(found)}.block.{found[4]}.{_IN_RESNET[found[5]]}"
    if found := _RESAMPLER.fullmatch(module):
        return f"{level(found)}.{found[2]}sample.conv"
    if (found := _MIDDLE_RESNET.fullmatch(module)) and found[3] in _IN_RESNET:
        return f"{found[1]}.mid.block_{int(found[2]) + 1}.{_IN_RESNET[found[3]]}"
    if (found := _ATTENTION.fullmatch(module)) and found[2] in _IN_ATTENTION:
        return f"{found[1]}.mid.attn_1.{_IN_ATTENTION[found[2]]}"
    return _OUTSIDE_BLOCKS.get(module)
