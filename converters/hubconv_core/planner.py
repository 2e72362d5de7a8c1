"""Pairs a target with a loader that can read it, and asks the target for its files."""

from dataclasses import replace
from importlib import import_module

from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import lfs
from hubconv_core.plan import Output, Recipe
from hubconv_core.source.model import Model, Part, sign_of_quantization
from hubconv_core.targets import TARGETS, Target
from hubconv_core.targets.job import Job
from hubconv_core.targets.packaging import source_size
from hubconv_core.transforms.chain import Inputs, Wanted, transform
from hubconv_core.transforms.comfy_names import needs_renaming
from hubconv_core.transforms.text_encoders import is_text_encoder

_NEEDS = {
    "transformers": "transformers needs a config.json with a model_type beside model.safetensors",
    "diffusers": "diffusers needs a pipeline, or a component with its config.json and diffusers' names",
    "comfyui": "ComfyUI is not known to detect a model under these tensor names",
}


class Planner:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._models: dict[Wanted, Model] = {}

    def loaders(self) -> list[str]:
        """The loaders that the model can be written for, the default first."""
        if self._inputs.base:
            (merged,) = self._transformed(Wanted(False, True, True, True)).parts
            return ["comfyui", "native"] if "comfyui" in merged.match.loaders else ["native"]
        model = self._inputs.model
        parts = model.primary_parts
        library = "diffusers" if model.is_pipeline else parts[0].library
        loaders = [library] if library and (model.is_pipeline or not parts[0].folder) else []
        if all("comfyui" in part.match.loaders for part in parts):
            return [*loaders, "comfyui", "native"]
        return [*loaders, "native", *["comfyui"] * all(map(_can_be_renamed, parts))]

    def model_for(self, target: Target, loader: str, *, one_file: bool = False) -> Model:
        """The tensors that the target starts from."""
        for_comfyui = loader == "comfyui"
        primary_only = for_comfyui or one_file or target.name == "png"
        return self._transformed(Wanted(target.copies, for_comfyui, target.name == "comfy", primary_only))

    def plan(self, target: Target, loader: str | None, recipe: Recipe) -> Output:
        loader = self._choose_loader(target, loader, recipe)
        model = self.model_for(target, loader, one_file=bool(recipe.file_name))
        for part in model.primary_parts:
            changed = part.was_quantized or self._inputs.adapters
            if (changed or not target.copies) and (
                sign := sign_of_quantization(part.checkpoint, part.config)
            ):
                raise HubconvError(
                    f"{part.weights.label} is already quantized ({sign}), and not as scaled fp8, which "
                    "hubconv can read. Convert the full-precision original."
                )
        output: Output = import_module(f"hubconv_core.targets.{target.module}").plan(
            Job(model, target, loader, recipe)
        )
        for item in output.items:
            blob = item.tensor.extent.blob
            if isinstance(blob, LocalBlob) and item.tensor.size == blob.size <= lfs.MAX_POINTER_BYTES:
                lfs.refuse_pointer(blob.name, blob.read(0, blob.size))
        base_size = sum(map(source_size, self._inputs.base.primary_parts)) if self._inputs.base else 0
        return replace(
            output,
            source_size=max(output.source_size, base_size),
            notes=[*output.notes, *_notes(model, target)],
        )

    def _transformed(self, wanted: Wanted) -> Model:
        if wanted not in self._models:
            self._models[wanted] = transform(self._inputs, wanted)
        return self._models[wanted]

    def _choose_loader(self, target: Target, loader: str | None, recipe: Recipe) -> str:
        fitting = self.loaders()
        if target.name == "comfy" and (
            self._inputs.base or all(map(_is_unknown, self._inputs.model.primary_parts))
        ):
            # It adds a prefix and no scales, so a model that we do not know cannot come to harm.
            fitting = [*fitting, "comfyui"]
        if loader is None and len(target.loaders) == 1:
            loader = target.loaders[0]
        elif loader is None:
            # ComfyUI reads no shards.
            loader = "native" if fitting[0] == "comfyui" and recipe.max_shard_size else fitting[0]
        if loader in fitting and loader in target.loaders:
            return loader
        cause = _NEEDS[loader] if loader not in fitting else f"{loader} has no such format"
        pairs = "; ".join(
            f"--for {name} with --to {', '.join(t.name for t in TARGETS.values() if name in t.loaders)}"
            for name in dict.fromkeys(fitting)
        )
        raise HubconvError(f"Cannot write {target.name} for {loader}: {cause}. This source works {pairs}.")


def _can_be_renamed(part: Part) -> bool:
    return needs_renaming(part) or is_text_encoder(part) or part.match.wrapped_comfyui


def _is_unknown(part: Part) -> bool:
    return not part.library and not part.match.is_denoiser


def _notes(model: Model, target: Target) -> list[str]:
    if not any(part.was_quantized for part in model.parts):
        return []
    if target.quantizes:
        return [
            "The weights were fp8 already, so they are quantized twice. The error is measured against that "
            "fp8."
        ]
    return ["The weights were scaled fp8. They are wider now, and no more precise than they were."]
