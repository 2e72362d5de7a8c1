"""The table between OpenCLIP's names for a text model and those of transformers.

It agrees with convert_open_clip_checkpoint in loaders/single_file_utils.py of diffusers 0.43. Names here have
no checkpoint's prefix, and transformers' names start with `text_model.`, as ComfyUI wants them.
"""

import re

TEXT_MODEL = "text_model."
PROJECTION = "text_projection.weight"
# OpenCLIP multiplies by this matrix, so it is the transpose of the Linear layer's weight.
TRANSPOSED_PROJECTION = "text_projection"

_OUTSIDE_LAYERS = {
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
    "token_embedding.weight": "text_model.embeddings.token_embedding.weight",
    "ln_final.weight": "text_model.final_layer_norm.weight",
    "ln_final.bias": "text_model.final_layer_norm.bias",
    TRANSPOSED_PROJECTION: PROJECTION,
}
_IN_LAYER = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "attn.out_proj": "self_attn.out_proj",
}
_FUSED = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_OPEN_CLIP_LAYER = re.compile(r"transformer\.resblocks\.(\d+)\.(.+)")
_TRANSFORMERS_LAYER = re.compile(r"text_model\.encoder\.layers\.(\d+)\.(.+)\.(\w+)")
# Old checkpoints, and transformers 5, leave `text_model.` out before these.
_TEXT_MODULES = ("embeddings.", "encoder.", "final_layer_norm.")


def transformers_names(name: str) -> list[str]:
    """Gives transformers' names for a CLIP tensor that is named in either way.

    OpenCLIP's fused attention gives three, for its first, second and last third of rows. Any other tensor
    gives one, and `TRANSPOSED_PROJECTION` must also be transposed.
    """
    if name.startswith(_TEXT_MODULES):
        return [TEXT_MODEL + name]
    found = _OPEN_CLIP_LAYER.fullmatch(name)
    if not found:
        return [_OUTSIDE_LAYERS.get(name, name)]
    layer = f"text_model.encoder.layers.{found[1]}"
    if found[2] in ("attn.in_proj_weight", "attn.in_proj_bias"):
        kind = found[2].removeprefix("attn.in_proj_")
        return [f"{layer}.{module}.{kind}" for module in _FUSED]
    module, _, kind = found[2].rpartition(".")
    return [f"{layer}.{_IN_LAYER[module]}.{kind}"] if module in _IN_LAYER else [name]


def open_clip_name(name: str) -> str | None:
    """Gives the OpenCLIP tensor that holds this one of transformers', or None if there is none."""
    found = _TRANSFORMERS_LAYER.fullmatch(name)
    if not found:
        return next((own for own, other in _OUTSIDE_LAYERS.items() if other == name), None)
    number, module, kind = found.groups()
    if module in _FUSED:
        return f"transformer.resblocks.{number}.attn.in_proj_{kind}"
    own = next((own for own, other in _IN_LAYER.items() if other == module), None)
    return f"transformer.resblocks.{number}.{own}.{kind}" if own else None
