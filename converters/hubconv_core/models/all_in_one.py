"""What an all-in-one checkpoint holds beside its denoiser: where each component lies, and its names.

The prefixes are those of comfy/supported_models.py in ComfyUI v0.29.0.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from hubconv_core.models.prefixes import USUAL_PREFIX


class Kind(StrEnum):
    DENOISER = "denoiser"
    VAE = "vae"
    TEXT_ENCODER = "text_encoder"


@dataclass(frozen=True)
class Component:
    kind: Kind
    # What people call it. The first is its own name, and a pipeline's folder is among the rest.
    names: tuple[str, ...]
    # The names of its tensors start with one of these. Most components have only one.
    prefixes: tuple[str, ...]
    # Whether ComfyUI expects those prefixes in the component's own file too.
    keeps_prefixes: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_clip(self) -> bool:
        return self.name in ("clip_l", "clip_g", "clip_h")

    def bare_name(self, name: str) -> str | None:
        """Gives a tensor's name in the component's own file, or None if it belongs to something else."""
        for prefix in self.prefixes:
            if name.startswith(prefix):
                return name if self.keeps_prefixes else name.removeprefix(prefix)
        return None


DENOISER_NAMES = ("denoiser", "unet", "transformer", "diffusion_model", "model", "dit")
# A checkpoint keeps these beside its text encoders, and not under the one that they belong to.
TOKENIZER_TENSORS = ("spiece_model", "tekken_model", "tokenizer_json")

_VAE_PREFIXES = ("first_stage_model.", "vae.", "pretransform.model.", "conditioner.embedders.1.encoder.")
# LTX-2 has these two. Its audio VAE is of no use without the vocoder.
_AUDIO_VAE = Component(Kind.VAE, ("audio_vae", "vocoder"), ("audio_vae.", "vocoder."), keeps_prefixes=True)
_TEXT_PROJECTION = Component(
    Kind.TEXT_ENCODER,
    ("text_projection", "text_embedding_projection"),
    ("text_embedding_projection.",),
    keeps_prefixes=True,
)
# Stable Diffusion's text encoders, by a prefix and the modules below it that only a text model has.
_TRANSFORMERS_CLIP = re.compile(
    r"((?:cond_stage_model|conditioner\.embedders\.\d)\.transformer\.)(?:text_model|encoder\.layers)\."
)
_OPEN_CLIP = re.compile(r"((?:cond_stage_model|conditioner\.embedders\.\d)\.model\.)transformer\.resblocks\.")
# Newer models name each one. Stable Cascade's prefix has no `s`.
_NAMED_ENCODER = re.compile(r"(text_encoders?\.(\w{1,40})\.transformer\.)")
_MAX_TEXT_ENCODERS = 16
_OTHER_NAMES = {"t5xxl": ("t5",), "umt5xxl": ("umt5", "t5")}
# The order of the folders text_encoder, text_encoder_2 and so on in the pipelines that have several.
_PIPELINE_ORDERS = (
    ("clip_l", "t5xxl"),
    ("clip_l", "clip_g", "t5xxl", "llama"),
    ("llama", "clip_l"),
    ("qwen25_7b", "clip_l"),
    ("qwen25_7b", "byt5_small"),
    ("hydit_clip", "mt5xl"),
)


def components_in(names: Collection[str]) -> list[Component]:
    """Lists the VAEs and text encoders among a checkpoint's tensors. A plain denoiser has none."""
    vaes = [Component(Kind.VAE, ("vae", "first_stage_model"), (prefix,)) for prefix in _VAE_PREFIXES]
    found = [vae for vae in vaes if _is_among(vae, names)][:1]
    found += text_encoders_in(names)
    return found + [each for each in (_AUDIO_VAE, _TEXT_PROJECTION) if _is_among(each, names)]


def text_encoders_in(names: Collection[str]) -> list[Component]:
    """Lists a checkpoint's text encoders, each with the name of its folder in a pipeline."""
    prefixes: dict[str, str] = {}
    for name, prefix in _text_encoder_prefixes(names):
        prefixes.setdefault(name, prefix)
        if len(prefixes) == _MAX_TEXT_ENCODERS:
            break
    encoders = [
        Component(Kind.TEXT_ENCODER, (name, *_OTHER_NAMES.get(name, ())), (prefix,))
        for name, prefix in sorted(prefixes.items())
    ]
    return _with_folder_names(encoders)


def _is_among(component: Component, names: Collection[str]) -> bool:
    return any(name.startswith(component.prefixes[0]) for name in names)


def _text_encoder_prefixes(names: Collection[str]) -> Iterator[tuple[str, str]]:
    # SD 2 and SDXL's refiner both keep an OpenCLIP model first, and only the refiner has a `label_emb`.
    is_xl = f"{USUAL_PREFIX}label_emb.0.0.weight" in names
    for name in names:
        if found := _NAMED_ENCODER.match(name):
            yield found[2].lower(), found[1]
        elif found := _TRANSFORMERS_CLIP.match(name):
            yield "clip_l", found[1]
        elif found := _OPEN_CLIP.match(name):
            is_second = found[1].startswith("conditioner.embedders.1.")
            is_large = is_second or (is_xl and found[1].startswith("conditioner."))
            yield "clip_g" if is_large else "clip_h", found[1]


def _with_folder_names(encoders: Sequence[Component]) -> list[Component]:
    present = {encoder.name for encoder in encoders}
    order = next((each for each in _PIPELINE_ORDERS if present <= set(each)), ())
    named = []
    for encoder in encoders:
        others = []
        if encoder.name in order and order.index(encoder.name) > 0:
            others.append(f"text_encoder_{order.index(encoder.name) + 1}")
        if len(encoders) == 1 or order[:1] == (encoder.name,):
            others.append("text_encoder")
        if len(encoders) == 1:
            others.append("clip")
        named.append(replace(encoder, names=(*encoder.names, *others)))
    return named
