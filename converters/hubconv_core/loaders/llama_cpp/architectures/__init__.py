"""Each `model_type` that can be written for llama.cpp."""

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architecture import Architecture, text_config_of
from hubconv_core.loaders.llama_cpp.architectures.gemma import Gemma3, Gemma4
from hubconv_core.loaders.llama_cpp.architectures.lfm2 import Lfm2
from hubconv_core.loaders.llama_cpp.architectures.lfm2_audio import Lfm2Audio
from hubconv_core.loaders.llama_cpp.architectures.llama import Llama, Ministral3, Mistral, Mixtral
from hubconv_core.loaders.llama_cpp.architectures.qwen import (
    Qwen2,
    Qwen2Vl,
    Qwen3,
    Qwen3Moe,
    Qwen3Vl,
    Qwen35,
    Qwen35Moe,
)
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.phrases import Phrase

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen2Vl,
    "qwen3": Qwen3,
    "qwen3_vl": Qwen3Vl,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "lfm2": Lfm2,
}
# For the models whose config.json names only their class.
_BY_CLASS: dict[str, type[Architecture]] = {"Lfm2AudioForConditionalGeneration": Lfm2Audio}


def known_architecture(config: ModelConfig) -> type[Architecture] | None:
    classes = config.values.get("architectures")
    if isinstance(classes, list) and classes and str(classes[0]) in _BY_CLASS:
        return _BY_CLASS[classes[0]]
    return ARCHITECTURES.get(_model_type(config).removesuffix("_text"))


def architecture_for(config: ModelConfig, *further_remedies: Phrase) -> type[Architecture]:
    if architecture := known_architecture(config):
        return architecture
    raise HubconvError(
        f"hubconv cannot write the model type {_model_type(config)[:100]} as GGUF. It writes: "
        f"{', '.join(ARCHITECTURES)}.",
        "For another, make an F16 GGUF with llama.cpp's converter; hubconv can quantize that.",
        *further_remedies,
    )


def _model_type(config: ModelConfig) -> str:
    return str(text_config_of(config).values.get("model_type", config.values.get("model_type")))
