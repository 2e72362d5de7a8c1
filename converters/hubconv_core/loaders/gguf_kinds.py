"""Tells the kinds of GGUF apart: language models for llama.cpp, denoisers, and text encoders."""

from hubconv_core.source.model import Model, Part
from hubconv_core.tables.containers import Container

# ComfyUI-GGUF refuses every other architecture (IMG_ARCH_LIST in its loader.py).
IMAGE_ARCHITECTURES = (
    *("flux", "sd1", "sdxl", "sd3", "aura", "hidream"),
    *("cosmos", "ltxv", "hyvid", "wan", "lumina2", "qwen_image"),
)
# Those that it loads as text encoders (TXT_ARCH_LIST there).
TEXT_ARCHITECTURES = ("t5", "t5encoder", "llama", "qwen2vl", "qwen3", "qwen3vl", "gemma3")


def is_for_llama_cpp(model: Model) -> bool:
    part = model.primary_parts[0]
    # A few denoisers, such as ACE-Step 1.5, have a config in transformers' style.
    if part.match.is_denoiser:
        return False
    if part.is_transformers or part.family.gguf_components:
        return True
    if part.weights.container is not Container.GGUF:
        return False
    return _architecture_of(part) not in IMAGE_ARCHITECTURES


def is_text_encoder_gguf(part: Part) -> bool:
    return part.weights.container is Container.GGUF and _architecture_of(part) in TEXT_ARCHITECTURES


def _architecture_of(part: Part) -> str | None:
    # Other sources never pay for importing gguf.
    from gguf import Keys

    return part.weights.checkpoint.metadata.get(Keys.General.ARCHITECTURE)
