"""Pairs a target with a loader that can read it, and asks the target for its files."""

from importlib import import_module

from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import lfs
from hubconv_core.plan import Output, Recipe
from hubconv_core.source.model import Model, sign_of_quantization
from hubconv_core.targets import TARGETS, Target
from hubconv_core.targets.job import Job

_NEEDS = {
    "transformers": "transformers needs a config.json with a model_type beside model.safetensors",
    "diffusers": "diffusers needs a pipeline, or a component with its config.json and diffusers' names",
    "comfyui": "ComfyUI is not known to detect a model under these tensor names",
}


def loaders_for(model: Model) -> list[str]:
    """The loaders that read this model's names and layout, the default first."""
    parts = model.primary_parts
    library = "diffusers" if model.is_pipeline else parts[0].library
    loaders = [library] if library and (model.is_pipeline or not parts[0].folder) else []
    if all("comfyui" in part.match.loaders for part in parts):
        loaders.append("comfyui")
    return [*loaders, "native"]


def plan_output(model: Model, target: Target, loader: str | None, recipe: Recipe) -> Output:
    if target.name != "safetensors":
        _refuse_quantized(model)
    job = Job(model, target, _choose_loader(model, target, loader, recipe), recipe)
    output: Output = import_module(f"hubconv_core.targets.{target.module}").plan(job)
    for item in output.items:
        blob = item.tensor.extent.blob
        if isinstance(blob, LocalBlob) and item.tensor.size == blob.size <= lfs.MAX_POINTER_BYTES:
            lfs.refuse_pointer(blob.name, blob.read(0, blob.size))
    return output


def _refuse_quantized(model: Model) -> None:
    for part in model.primary_parts:
        if sign := sign_of_quantization(part.weights):
            raise HubconvError(
                f"{part.weights.label} is already quantized ({sign}). Convert the full-precision original."
            )


def _choose_loader(model: Model, target: Target, loader: str | None, recipe: Recipe) -> str:
    fitting = loaders_for(model)
    if loader is None:
        # ComfyUI reads no shards.
        loader = "native" if fitting[0] == "comfyui" and recipe.max_shard_size else fitting[0]
    if loader in fitting and loader in target.loaders:
        return loader
    cause = _NEEDS[loader] if loader not in fitting else f"{loader} has no such format"
    pairs = "; ".join(
        f"--for {name} with --to {', '.join(t.name for t in TARGETS.values() if name in t.loaders)}"
        for name in fitting
    )
    raise HubconvError(f"Cannot write {target.name} for {loader}: {cause}. This source works {pairs}.")
