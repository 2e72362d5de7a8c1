"""Works out the table between a Stable Diffusion UNet's original (ldm) names and diffusers' names.

The original numbers its blocks straight through, and diffusers numbers them within each level, so the table
depends on the model. It agrees with convert_ldm_unet_checkpoint in loaders/single_file_utils.py of
diffusers 0.43.
"""

import re
from collections.abc import Collection, Iterator

_ALWAYS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
}
_ATTENTION = ("norm", "proj_in", "proj_out")
_TRANSFORMER_BLOCK = (
    *("norm1", "norm2", "norm3", "ff.net.0.proj", "ff.net.2"),
    *("attn1.to_q", "attn1.to_k", "attn1.to_v", "attn1.to_out.0"),
    *("attn2.to_q", "attn2.to_k", "attn2.to_v", "attn2.to_out.0"),
)
# Numbers have at most two digits, which bounds the work whatever the names are.
_ORIGINAL_BLOCK = re.compile(r"(input|output)_blocks\.(\d\d?)\.")
_DIFFUSERS_LAYER = re.compile(r"(down|up)_blocks\.(\d\d?)\.(?:resnets|attentions)\.(\d\d?)\.")
_MAX_DEPTH = 100
# No module that the table asks about has a name of more parts.
_MAX_NAME_PARTS = 6
_USUAL_LAYERS = {"down": 2, "up": 3}


def unet_renames(names: Collection[str]) -> dict[str, str]:
    """Gives the diffusers name of each original module, for the UNet that has these tensors.

    The names have no prefix, and are in either naming. Modules that only some UNets have, such as a block's
    attention, are listed only if this one has them.
    """
    modules = _modules_of(names)
    table = dict(_ALWAYS)
    table.update(_conditioning(modules))
    for original, other in _blocks(names, modules):
        if original in modules or other in modules:
            table.update(_layers(original, other, modules))
    return table


def _modules_of(names: Collection[str]) -> set[str]:
    modules: set[str] = set()
    for name in names:
        parts = name.split(".", _MAX_NAME_PARTS)[:_MAX_NAME_PARTS]
        modules.update(".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return modules


def _conditioning(modules: set[str]) -> dict[str, str]:
    if "label_emb.weight" in modules or "class_embedding.weight" in modules:
        return {"label_emb": "class_embedding"}
    if "add_embedding" in modules:
        other = "add_embedding"
    elif "class_embedding" in modules:
        other = "class_embedding"
    elif "label_emb" in modules:
        # unCLIP has attention in its first level. SDXL and its refiner have none there.
        other = "class_embedding" if "input_blocks.1.1" in modules else "add_embedding"
    else:
        return {}
    return {"label_emb.0.0": f"{other}.linear_1", "label_emb.0.2": f"{other}.linear_2"}


def _blocks(names: Collection[str], modules: set[str]) -> Iterator[tuple[str, str]]:
    """Yields both names of each resnet, attention and resampler that the UNet's levels have room for."""
    number = 1
    for level, layers in enumerate(_layers_by_level("down", names, modules)):
        for layer in range(layers):
            yield f"input_blocks.{number}.0", f"down_blocks.{level}.resnets.{layer}"
            yield f"input_blocks.{number}.1", f"down_blocks.{level}.attentions.{layer}"
            number += 1
        yield f"input_blocks.{number}.0.op", f"down_blocks.{level}.downsamplers.0.conv"
        number += 1

    yield "middle_block.0", "mid_block.resnets.0"
    yield "middle_block.1", "mid_block.attentions.0"
    yield "middle_block.2", "mid_block.resnets.1"

    number = 0
    for level, layers in enumerate(_layers_by_level("up", names, modules)):
        for layer in range(layers):
            block = f"output_blocks.{number}"
            attention = f"up_blocks.{level}.attentions.{layer}"
            has_attention = attention in modules or f"{block}.1.transformer_blocks" in modules
            yield f"{block}.0", f"up_blocks.{level}.resnets.{layer}"
            if has_attention:
                yield f"{block}.1", attention
            if layer == layers - 1:
                place = 2 if has_attention else 1
                yield f"{block}.{place}.conv", f"up_blocks.{level}.upsamplers.0.conv"
            number += 1


def _layers_by_level(side: str, names: Collection[str], modules: set[str]) -> list[int]:
    """Counts the resnets in each level of the side that is called `down` or `up`."""
    counts: dict[int, int] = {}
    for found in filter(None, map(_DIFFUSERS_LAYER.match, names)):
        if found[1] == side:
            level = int(found[2])
            counts[level] = max(counts.get(level, 0), int(found[3]) + 1)
    own_blocks = "input" if side == "down" else "output"
    numbers = [int(each[2]) for each in map(_ORIGINAL_BLOCK.match, names) if each and each[1] == own_blocks]
    if numbers:
        return _layers_between_resamplers(side, max(numbers), modules)
    # A file with only some of the tensors may skip a level.
    return [counts.get(level, _USUAL_LAYERS[side]) for level in range(max(counts, default=-1) + 1)]


def _layers_between_resamplers(side: str, last_block: int, modules: set[str]) -> list[int]:
    counts = [0]
    if side == "down":
        # A downsampler is a block of its own, and the first block is the input convolution.
        for number in range(1, last_block + 1):
            if f"input_blocks.{number}.0.op" in modules:
                counts.append(0)
            else:
                counts[-1] += 1
        return counts
    # An upsampler ends the last block of its level.
    for number in range(last_block + 1):
        counts[-1] += 1
        if f"output_blocks.{number}.1.conv" in modules or f"output_blocks.{number}.2.conv" in modules:
            counts.append(0)
    return counts


def _layers(original: str, other: str, modules: set[str]) -> Iterator[tuple[str, str]]:
    """Yields both names of each layer in one resnet, attention or resampler."""
    if ".resnets." in other:
        for own, theirs in _RESNET.items():
            yield f"{original}.{own}", f"{other}.{theirs}"
        if f"{original}.skip_connection" in modules or f"{other}.conv_shortcut" in modules:
            yield f"{original}.skip_connection", f"{other}.conv_shortcut"
    elif ".attentions." in other:
        layers = list(_ATTENTION)
        for depth in range(_MAX_DEPTH):
            block = f"transformer_blocks.{depth}"
            if f"{original}.{block}" in modules or f"{other}.{block}" in modules:
                layers += [f"{block}.{layer}" for layer in _TRANSFORMER_BLOCK]
        for layer in layers:
            yield f"{original}.{layer}", f"{other}.{layer}"
    else:
        yield original, other
