"""What ComfyUI needs for an all-in-one checkpoint, and for a VAE or text encoder taken out of one."""

from hubconv_core.loaders.base import Fit
from hubconv_core.models.all_in_one import Kind
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.components import kind_of
from hubconv_core.source.model import Model, Part
from hubconv_core.tables.containers import Container
from hubconv_core.tables.schemes import FP8_PLAIN
from hubconv_core.tables.targets import Target

# By `Hints.holds`: the folder in ComfyUI/models, and how to load a file from there.
_USAGE = {
    "checkpoint": ("checkpoints", "Load it with the **Load Checkpoint** node."),
    "vae": ("vae", "Load it with the **Load VAE** node."),
    "audio_vae": ("vae", "Load it with the **Load VAE** node."),
    "text_projection": (
        "text_encoders",
        "Load it beside the Gemma text encoder with the **DualCLIPLoader** node, as type `ltxv`.",
    ),
}


def is_plain_component(part: Part) -> bool:
    """Tells whether it came out of a checkpoint as a VAE, or as a text encoder whose layers are not known."""
    kind = kind_of(part)
    return kind is Kind.VAE or (kind is Kind.TEXT_ENCODER and part.match.guessed)


def fit_of_plain_component(model: Model, target: Target) -> Fit | str | None:
    """Says how ComfyUI takes such a component, or gives None for any other model."""
    part = model.primary_parts[0]
    if not is_plain_component(part):
        return None
    has_scales = target.quantizes and target.scheme is not FP8_PLAIN
    if not has_scales and target.container is not Container.GGUF:
        return Fit.AS_IT_IS
    if kind_of(part) is Kind.VAE:
        return "ComfyUI reads a VAE only as plain safetensors, such as fp16 or bf16"
    return "hubconv does not know this text encoder's layers, so it can only copy or cast it"


def with_note_on_prediction(model: Model) -> Model:
    """Warns that ComfyUI reads the markers of v-prediction only in SDXL's base model."""
    part = model.primary_parts[0]
    is_marked = "v_pred" in part.family.outer_markers and "v_pred" in part.checkpoint.tensors
    if not is_marked or not part.config or part.config.get("addition_embed_type"):
        return model
    note = (
        "This model predicts v, and ComfyUI reads that from the file only for SDXL. Put a "
        "ModelSamplingDiscrete node with `v_prediction` after the loader."
    )
    return model.with_parts(model.parts, note)


def folder_and_advice(record: OutputRecord) -> tuple[str, str] | None:
    """Gives the folder in ComfyUI/models for a checkpoint or a VAE, and the sentence that names its node."""
    return _USAGE.get(record.hints.holds)
