"""The transform from a transformers model to llama.cpp's language model and its companions."""

from dataclasses import replace

from hubconv_core.errors import some_of
from hubconv_core.loaders.llama_cpp.architectures import architecture_for, known_architecture
from hubconv_core.loaders.llama_cpp.backbone import backbone_of
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part, refuse_quantized
from hubconv_core.tables.containers import Container

# What `--component` calls the language model, where it has companions.
BACKBONE = "backbone"
_AS_TEXT_ENCODER = Phrase("For a text encoder in ComfyUI, add --for=comfyui.")


def is_only_a_text_encoder(part: Part) -> bool:
    """Tells whether it is a pipeline's text encoder that hubconv cannot write for llama.cpp, such as T5."""
    if not part.family.comfyui_text_encoder or "text_encoder" not in part.weights.folder:
        return False
    return part.is_transformers and known_architecture(ModelConfig(part.config)) is None


def as_llama_cpp_model(model: Model) -> Model:
    part = model.parts[0]
    if part.weights.container is Container.GGUF:
        # Its keys carry over unchanged, so any architecture can be requantized.
        checkpoint = replace(part.checkpoint, fields=part.weights.checkpoint.fields)
        return model.with_parts([replace(part, checkpoint=checkpoint)])
    refuse_quantized(part)
    config = ModelConfig(part.config)
    remedies = [_AS_TEXT_ENCODER] if part.family.comfyui_text_encoder else []
    kind = architecture_for(config, *remedies)
    chosen = model.chosen_gguf_component
    result = model.with_parts([])
    if chosen in (None, BACKBONE):
        backbone = backbone_of(model, part, kind)
        notes = list(backbone.notes)
        if backbone.left_out:
            modules = dict.fromkeys(
                name.removeprefix("model.").partition(".")[0] for name in backbone.left_out
            )
            notes.append(f"Only the language model was converted, without {some_of(modules, 6)}.")
        result = model.with_parts([replace(part, checkpoint=backbone.checkpoint)], *notes)
    companions = {
        companion.name: replace(part, checkpoint=companion.build(part, model))
        for companion in kind.companions
        if chosen in (None, companion.name)
    }
    return replace(result, companions=companions)
