"""The transform from a transformers model to llama.cpp's language model and its companions."""

from collections.abc import Iterable
from dataclasses import replace

from hubconv_core.errors import some_of
from hubconv_core.loaders.llama_cpp.architectures import architecture_for, known_architecture
from hubconv_core.loaders.llama_cpp.backbone import AS_TEXT_ENCODER, backbone_of
from hubconv_core.loaders.llama_cpp.companion import DRAFT
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.vision.carried import carried_mmproj
from hubconv_core.loaders.llama_cpp.vision.mmproj import Mmproj, mmproj_of
from hubconv_core.phrases import as_flag
from hubconv_core.source.mmproj_files import BACKBONE, MMPROJ, has_tower
from hubconv_core.source.model import Model, Part, refuse_quantized
from hubconv_core.tables.containers import Container

# A pipeline's text encoder of one of these architectures is a whole language model, and written as one.
_WRITTEN_FOR_LLAMA_CPP_IN_PIPELINES = (
    "llama",
    "mistral3",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "gemma3",
    "gemma4",
)


def is_only_a_text_encoder(part: Part) -> bool:
    """Tells whether it is a pipeline's text encoder that goes to ComfyUI by default, such as T5."""
    if not part.family.comfyui_text_encoder or "text_encoder" not in part.weights.folder:
        return False
    if not part.is_transformers:
        return False
    kind = known_architecture(ModelConfig(part.config))
    return kind is None or kind.kind not in _WRITTEN_FOR_LLAMA_CPP_IN_PIPELINES


def as_llama_cpp_model(model: Model) -> Model:
    part = model.parts[0]
    chosen = model.chosen_gguf_component
    if part.weights.container is Container.GGUF:
        return _from_gguf(model, part)
    refuse_quantized(part)
    if chosen == MMPROJ and has_tower(part.config):
        return _mmproj_alone(model, part)
    remedies = [AS_TEXT_ENCODER] if part.family.comfyui_text_encoder else []
    kind = architecture_for(ModelConfig(part.config), *remedies)
    result = model.with_parts([])
    if chosen in (None, BACKBONE):
        backbone = backbone_of(model, part, kind)
        result = model.with_parts([replace(part, checkpoint=backbone.checkpoint)], *backbone.notes)
        mmproj = mmproj_of(model, part) if chosen is None and has_tower(part.config) else Mmproj()
        result = _with_mmproj(result, part, mmproj, backbone.left_out)
        if backbone.draft and chosen is None:
            draft = replace(part, checkpoint=backbone.draft)
            result = replace(result, companions={**result.companions, DRAFT.name: draft})
    companions = {
        companion.name: replace(part, checkpoint=companion.build(part, model))
        for companion in kind.companions
        if chosen in (None, companion.name)
    }
    return replace(result, companions={**result.companions, **companions})


def _from_gguf(model: Model, part: Part) -> Model:
    # Its keys carry over unchanged, so any architecture can be requantized.
    checkpoint = replace(part.checkpoint, fields=part.weights.checkpoint.fields)
    result = model.with_parts([replace(part, checkpoint=checkpoint)])
    if model.chosen_gguf_component is None and (mmproj := carried_mmproj(part)):
        return replace(result, companions={MMPROJ: mmproj})
    return result


def _mmproj_alone(model: Model, part: Part) -> Model:
    mmproj = mmproj_of(model, part)
    if not mmproj.tensors:
        raise mmproj.refusals[0]
    notes = [f"A tower was left out of the mmproj. {cause}" for cause in _causes(mmproj)]
    companions = {MMPROJ: replace(part, checkpoint=mmproj.checkpoint)}
    return replace(model.with_parts([], *notes), companions=companions)


def _with_mmproj(model: Model, part: Part, mmproj: Mmproj, not_in_backbone: Iterable[str]) -> Model:
    """Adds the mmproj if any tower could be written, and a note on what is in neither file."""
    left_out = (name for name in not_in_backbone if name not in mmproj.taken)
    modules = dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in left_out)
    if modules:
        converted = "language model and its mmproj were" if mmproj.tensors else "language model was"
        note = " ".join([f"Only the {converted} converted, without {some_of(modules, 6)}.", *_causes(mmproj)])
        model = model.with_parts(model.parts, note)
    elif not part.differences.absent_towers:
        # Checking the source has noted those that it knows to be absent.
        model = model.with_parts(model.parts, *_causes(mmproj))
    if not mmproj.tensors:
        return model
    return replace(model, companions={MMPROJ: replace(part, checkpoint=mmproj.checkpoint)})


def _causes(mmproj: Mmproj) -> list[str]:
    return list(dict.fromkeys(refusal.cause.worded(as_flag) for refusal in mmproj.refusals))
