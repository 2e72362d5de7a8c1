"""The towers of each multimodal model, by the `model_type` at the top of its config.json."""

from hubconv_core.loaders.llama_cpp.vision.gemma4 import Gemma4, Gemma4Unified
from hubconv_core.loaders.llama_cpp.vision.gemma4_audio import Gemma4Audio, Gemma4UnifiedAudio
from hubconv_core.loaders.llama_cpp.vision.pixtral import Pixtral
from hubconv_core.loaders.llama_cpp.vision.qwen import Qwen2Vl, Qwen3Vl, Qwen25Vl, Qwen35
from hubconv_core.loaders.llama_cpp.vision.siglip import Gemma3, Idefics3, Lfm2Vl
from hubconv_core.loaders.llama_cpp.vision.tower import Tower

TOWERS: dict[str, tuple[type[Tower], ...]] = {
    "qwen2_vl": (Qwen2Vl,),
    "qwen2_5_vl": (Qwen25Vl,),
    "qwen3_vl": (Qwen3Vl,),
    "qwen3_vl_moe": (Qwen3Vl,),
    "qwen3_5": (Qwen35,),
    "qwen3_5_moe": (Qwen35,),
    "qwen4_exp": (Qwen35,),
    "gemma3": (Gemma3,),
    "gemma4": (Gemma4, Gemma4Audio),
    "gemma4_unified": (Gemma4Unified, Gemma4UnifiedAudio),
    "mistral3": (Pixtral,),
    "idefics3": (Idefics3,),
    "smolvlm": (Idefics3,),
    "lfm2_vl": (Lfm2Vl,),
}
