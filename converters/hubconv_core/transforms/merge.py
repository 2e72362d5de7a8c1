"""Lays a fine-tune over its base."""

from dataclasses import replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.recognition import recognise
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model
from hubconv_core.tensor import Checkpoint
from hubconv_core.tensor_views import stored_as
from hubconv_core.transforms.comfy_names import as_comfyui_denoiser
from hubconv_core.transforms.dequantize import QUANTIZER_SUFFIXES, dequantized

_RESTORED = ("F32", "F16", "BF16")


def merged_onto(model: Model, base: Model) -> Model:
    """Gives the fine-tune's denoiser under ComfyUI's names, with the base's tensors where it has none."""
    if len(model.primary_parts) > 1 or len(base.primary_parts) > 1:
        raise HubconvError(
            Phrase("--onto merges one denoiser onto one."),
            Phrase("Choose them with --component, and with the base's URL."),
        )
    (tuned,) = model.primary_parts
    (old,) = base.primary_parts
    if tuned.is_transformers or old.is_transformers:
        raise HubconvError(
            Phrase("--onto is for a denoiser and its checkpoint, not for a transformers model."),
            "Leave it out.",
        )
    tuned = as_comfyui_denoiser(tuned)
    old = as_comfyui_denoiser(dequantized(old))
    checkpoint, report = _merge(tuned.checkpoint, old.checkpoint, base.name)
    match = recognise(checkpoint.tensors, {}, None if tuned.match.guessed else tuned.family)
    was_quantized = tuned.was_quantized or old.was_quantized
    merged = replace(tuned, checkpoint=checkpoint, match=match, was_quantized=was_quantized)
    return model.with_parts([merged], report)


def _merge(tuned: Checkpoint, base: Checkpoint, base_name: str) -> tuple[Checkpoint, str]:
    """Returns the result, and a report of what came from where."""
    shared = [name for name in tuned.tensors if name in base.tensors]
    if not shared:
        examples = " and ".join(next(iter(side.tensors), "none") for side in (tuned, base))
        raise HubconvError(
            f"The fine-tune shares no tensor names with {base_name}; theirs look like {examples}.",
            Phrase("Check that --onto is the model that it was trained from."),
        )
    tensors = dict(tuned.tensors)
    restored = 0
    for name in shared:
        new = tuned.tensors[name]
        old = base.tensors[name]
        if new.shape != old.shape:
            raise HubconvError(
                f"{name} has shape {list(new.shape)} in the fine-tune and {list(old.shape)} in {base_name}.",
                Phrase("Check that --onto is the model that it was trained from, and is not packed."),
            )
        # A quantized base does not say what the layer's dtype was.
        if (
            new.dtype != old.dtype
            and old.dtype in _RESTORED
            and new.dtype in (*_RESTORED, "F64")
            and not old.computed
        ):
            tensors[name] = stored_as(new, old.dtype)
            restored += 1
    # The base's scales for a replaced weight would be applied to the new one.
    stale = {
        name.removesuffix("weight") + suffix
        for name in shared
        if name.endswith("weight")
        for suffix in QUANTIZER_SUFFIXES
    }
    copied = {
        name: tensor for name, tensor in base.tensors.items() if name not in tensors and name not in stale
    }
    if undecoded := [name for name in copied if name.rpartition(".")[2] in QUANTIZER_SUFFIXES]:
        raise HubconvError(
            f"{base_name} is quantized in a form that hubconv cannot read ({some_of(undecoded)}).",
            "Merge onto the full-precision base.",
        )
    new_names = [name for name in tuned.tensors if name not in base.tensors]
    report = (
        f"Merged onto {base_name}: {len(shared):,} tensors replaced ({restored:,} given the base's dtype), "
        f"{len(copied):,} copied, {len(new_names):,} new"
        + (f" ({some_of(new_names)})." if new_names else ".")
    )
    config = {"config": base.metadata["config"]} if "config" in base.metadata else {}
    return Checkpoint({**tensors, **copied}, {**config, **tuned.metadata}), report
