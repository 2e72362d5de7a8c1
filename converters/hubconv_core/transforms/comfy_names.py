"""Gives a denoiser the names and the prefix by which ComfyUI detects it."""

import re
from collections.abc import Collection
from dataclasses import replace

from hubconv_core.models.recognition import recognise
from hubconv_core.source.model import Part
from hubconv_core.tensor import Checkpoint
from hubconv_core.tensor_views import by_new_name
from hubconv_core.transforms.renaming import to_original_names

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
    return bool(part.family.renames) and part.match.is_denoiser and not part.match.has_comfyui_names


def as_comfyui_denoiser(part: Part) -> Part:
    """Gives the denoiser ComfyUI's names and prefix. A second call changes nothing."""
    tensors = part.checkpoint.tensors
    metadata = dict(part.checkpoint.metadata)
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


def without_prefix(part: Part) -> Part:
    """Gives the denoiser's tensors alone, under their bare names, as a GGUF holds them."""
    tensors = part.checkpoint.tensors
    prefix = part.match.prefix
    if not prefix and any(name.startswith(PREFIX) for name in tensors):
        prefix = PREFIX
    inside = ((name, tensor) for name, tensor in tensors.items() if name.startswith(prefix))
    return part.with_tensors(by_new_name((name.removeprefix(prefix), tensor) for name, tensor in inside))
