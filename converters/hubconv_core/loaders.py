"""Which loaders a model can be written for. A pair that would load as garbage is refused here."""

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.source import lfm2_audio
from hubconv_core.source.model import Model, Part
from hubconv_core.targets import TARGETS, Target
from hubconv_core.targets.gguf_types import IMAGE_ARCHITECTURES
from hubconv_core.transforms.comfy_names import needs_renaming
from hubconv_core.transforms.text_encoders import is_text_encoder

_NEEDS = {
    "transformers": "transformers needs a config.json with a model_type beside model.safetensors",
    "diffusers": "diffusers needs a pipeline, or a component with its config.json and diffusers' names",
    "modelopt": "modelopt needs a transformers or diffusers model with its config.json",
    "llama.cpp": "llama.cpp reads only GGUF",
    "comfyui": "ComfyUI is not known to detect a model under these tensor names",
}


class WrongLoader(HubconvError):
    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.reason = cause


def loaders_for(model: Model) -> list[str]:
    """The default comes first."""
    parts = model.primary_parts
    library = "diffusers" if model.is_pipeline else parts[0].library
    loaders = [library] if library and (model.is_pipeline or not parts[0].folder) else []
    if all("comfyui" in part.match.loaders for part in parts):
        return [*loaders, "comfyui", "native"]
    return [*loaders, "native", *["comfyui"] * all(map(_can_be_renamed, parts))]


def choose_loader(model: Model, target: Target, loader: str | None, *, wants_shards: bool) -> str:
    if target.is_gguf:
        return _gguf_loader(model, loader)
    _check_has_plain_tensors(model.primary_parts[0])
    fitting = loaders_for(model)
    if loader == "modelopt" and fitting[0] in ("transformers", "diffusers"):
        fitting.append("modelopt")
    if target.name == "comfy" and all(map(_is_unknown, model.primary_parts)):
        # It adds a prefix and no scales, so a model that we do not know cannot come to harm.
        fitting.append("comfyui")
    if loader is None and len(target.loaders) == 1:
        loader = target.loaders[0]
    elif loader is None:
        # ComfyUI reads no shards.
        loader = "native" if fitting[0] == "comfyui" and wants_shards else fitting[0]
    if loader in fitting and loader in target.loaders:
        return loader
    cause = _NEEDS[loader] if loader not in fitting else f"{loader} has no such format"
    plain = [each for each in TARGETS.values() if not each.is_gguf]
    pairs = "; ".join(
        f"--for {name} with --to {', '.join(each.name for each in plain if name in each.loaders)}"
        for name in fitting
    )
    raise WrongLoader(f"Cannot write {target.name} for {loader}: {cause}. This source works {pairs}.", cause)


def _gguf_loader(model: Model, loader: str | None) -> str:
    part = model.primary_parts[0]
    is_image_model = (
        part.match.is_denoiser or part.checkpoint.metadata.get("general.architecture") in IMAGE_ARCHITECTURES
    )
    is_language_model = part.library == "transformers" or lfm2_audio.is_lfm2_audio(part.config)
    if is_language_model or (part.weights.format == "gguf" and not is_image_model):
        fitting, default = ["llama.cpp"], "llama.cpp"
    else:
        # For a model that we do not know, the user vouches with --arch that ComfyUI detects it.
        detected = "comfyui" in loaders_for(model) or not part.match.is_denoiser
        fitting, default = ["comfyui"] * detected + ["diffusers"], "comfyui"
    if (loader := loader or default) in fitting:
        return loader
    cause = _NEEDS[loader] if loader == "comfyui" else f"{loader} does not read this model as GGUF"
    raise HubconvError(
        f"Cannot write GGUF for {loader}: {cause}.", Phrase("It works --for {}.", " or ".join(fitting))
    )


def _check_has_plain_tensors(part: Part) -> None:
    if part.role:
        raise HubconvError(
            f"The {part.role} is a component only in GGUF.",
            Phrase("Use --to=gguf, or leave --component out."),
        )
    if any(key.startswith("comfy.gguf.orig_shape.") for key in part.weights.checkpoint.fields):
        raise HubconvError(
            f"{part.weights.label} holds reshaped tensors, so it can only be requantized.",
            Phrase("Use --to=gguf."),
        )


def _can_be_renamed(part: Part) -> bool:
    return needs_renaming(part) or is_text_encoder(part) or part.match.wrapped_comfyui


def _is_unknown(part: Part) -> bool:
    return not part.library and not part.match.is_denoiser
