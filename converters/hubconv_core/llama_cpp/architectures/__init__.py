"""Each `model_type` that can be written for llama.cpp."""

from hubconv_core.llama_cpp.architectures.base import Architecture
from hubconv_core.llama_cpp.architectures.gemma import Gemma3, Gemma4
from hubconv_core.llama_cpp.architectures.lfm2 import Lfm2
from hubconv_core.llama_cpp.architectures.llama import Llama, Ministral3, Mistral, Mixtral
from hubconv_core.llama_cpp.architectures.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "lfm2": Lfm2,
}
