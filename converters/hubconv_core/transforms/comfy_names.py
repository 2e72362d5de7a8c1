"""Gives a denoiser the names and the prefix by which ComfyUI detects it."""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from hubconv_core.models.recognition import recognise
from hubconv_core.source.model import Part
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.renaming import to_original_names
from hubconv_core.transforms.views import by_new_name

PREFIX = "model.diffusion_model."
_WRAPPERS = re.compile(r"(model\.)?(module\.)?(diffusion_model\.)*")
_OTHER_PARTS = (
    "vae.",
    "audio_vae.",
    "vocoder.",
    "text_embedding_projection.",
    "text_encoders.",
    "first_stage_model.",
    "cond_stage_model.",
    "conditioner.",
    "model_ema.",
)


def needs_renaming(part: Part) -> bool:
    return bool(part.match.family.renames) and part.match.is_denoiser and "comfyui" not in part.match.loaders


def as_comfyui_denoiser(part: Part) -> Part:
    """Harmless on its own result."""
    tensors, metadata = part.checkpoint.tensors, dict(part.checkpoint.metadata)
    names = _with_prefix(tensors, part.match.prefix)
    tensors = by_new_name((names[name], tensor) for name, tensor in tensors.items())
    chosen = None if part.match.guessed else part.match.family
    bare = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items() if name.startswith(PREFIX)}
    match = recognise(bare, {}, chosen)
    if needs_renaming(replace(part, match=match)):
        renamed = to_original_names(bare, match.family)
        beside = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(PREFIX)]
        tensors = by_new_name([*((PREFIX + name, tensor) for name, tensor in renamed.items()), *beside])
    return replace(part, checkpoint=Checkpoint(tensors, metadata), match=recognise(tensors, {}, chosen))


def with_sizes_in_metadata(part: Part) -> Part:
    """Some sizes cannot be told from shapes, and ComfyUI looks for them in the `config` metadata."""
    sizes = {key: part.config[key] for key in part.match.family.comfyui_config if key in part.config}
    if not sizes:
        return part
    metadata = {"config": json.dumps({"transformer": sizes}), **part.checkpoint.metadata}
    return replace(part, checkpoint=Checkpoint(part.checkpoint.tensors, metadata))


def _with_prefix(names: Collection[str], known_prefix: str) -> dict[str, str]:
    # torch.compile's wrapper can sit at any depth, and DDP's is outermost.
    plain = {name: re.sub(r"^(module\.)+", "", re.sub(r"(^|(?<=\.))_orig_mod\.", "", name)) for name in names}
    own = known_prefix if known_prefix in ("transformer.", "unet.", "net.") else ""
    # Once some names have the denoiser's wrapper, those without it belong to something else.
    wrapped = bool(own) or any(name.startswith(("model.", "diffusion_model.")) for name in plain.values())
    result = {}
    for name, bare in plain.items():
        inner = _WRAPPERS.sub("", bare.removeprefix(own), count=1)
        result[name] = (
            bare if inner == bare and (wrapped or bare.startswith(_OTHER_PARTS)) else PREFIX + inner
        )
    return result
