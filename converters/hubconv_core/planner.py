"""From inputs and a target to planned files: choose the loader, transform, and ask the target."""

from dataclasses import replace
from importlib import import_module

from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import lfs
from hubconv_core.loaders import choose_loader, loaders_for
from hubconv_core.plan import Output, Recipe
from hubconv_core.source.model import Model, refuse_quantized
from hubconv_core.targets import Target
from hubconv_core.targets.job import Job
from hubconv_core.targets.packaging import source_size
from hubconv_core.transforms.chain import Inputs, Wanted, transform


class Planner:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._models: dict[Wanted, Model | HubconvError] = {}

    def loaders(self) -> list[str]:
        return loaders_for(self._as_loaders_see_it())

    def _as_loaders_see_it(self) -> Model:
        """A fine-tune may be recognisable only together with its base."""
        return self._transformed(Wanted(False, True, True, True)) if self._inputs.base else self._inputs.model

    def model_for(self, target: Target, loader: str, *, one_file: bool = False) -> Model:
        """The tensors that the target starts from."""
        for_comfyui = loader == "comfyui"
        if target.is_gguf:
            return self._transformed(Wanted(False, for_comfyui, False, True, loader))
        is_png = target.name == "png"
        primary_only = for_comfyui or one_file or is_png
        return self._transformed(
            Wanted(target.copies, for_comfyui, target.name == "comfy", primary_only, without_counters=is_png)
        )

    def plan(self, target: Target, loader: str | None, recipe: Recipe) -> Output:
        loader = loader or ("modelopt" if recipe.calibration else None)
        loader = choose_loader(
            self._as_loaders_see_it(), target, loader, wants_shards=bool(recipe.max_shard_size)
        )
        model = self.model_for(target, loader, one_file=bool(recipe.file_name))
        for part in model.primary_parts:
            if part.was_quantized or self._inputs.adapters or not target.copies:
                refuse_quantized(part)
        output: Output = import_module(f"hubconv_core.targets.{target.module}").plan(
            Job(model, target, loader, recipe)
        )
        for item in output.items:
            blob = item.tensor.extent.blob
            if isinstance(blob, LocalBlob) and item.tensor.size == blob.size <= lfs.MAX_POINTER_BYTES:
                lfs.refuse_pointer(blob.name, blob.read(0, blob.size))
        changed = [
            "The calibration was made before the merge or LoRAs, which may change the activations."
        ] * bool(recipe.calibration and (self._inputs.base or self._inputs.adapters))
        base_size = sum(map(source_size, self._inputs.base.primary_parts)) if self._inputs.base else 0
        return replace(
            output,
            source_size=max(output.source_size, base_size),
            notes=[*output.notes, *_notes(model, target), *changed],
        )

    def _transformed(self, wanted: Wanted) -> Model:
        if wanted not in self._models:
            try:
                self._models[wanted] = transform(self._inputs, wanted)
            except HubconvError as refusal:
                # Or `inspect` would fetch a refused tokenizer again for each GGUF type.
                self._models[wanted] = refusal
        if isinstance(model := self._models[wanted], HubconvError):
            raise model
        return model


def _notes(model: Model, target: Target) -> list[str]:
    if not any(part.was_quantized for part in model.parts):
        return []
    if target.quantizes:
        return [
            "The source was quantized, so its weights are quantized twice. Errors are against that source."
        ]
    return ["The source was quantized. Its weights are wider now, and no more precise than they were."]
