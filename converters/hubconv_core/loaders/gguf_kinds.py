"""Tells the two kinds of GGUF apart: language models for llama.cpp, and denoisers."""

from hubconv_core.source.model import Model
from hubconv_core.tables.containers import Container

# ComfyUI-GGUF refuses every other architecture (IMG_ARCH_LIST in its loader.py).
IMAGE_ARCHITECTURES = (
    *("flux", "sd1", "sdxl", "sd3", "aura", "hidream"),
    *("cosmos", "ltxv", "hyvid", "wan", "lumina2", "qwen_image"),
)


def is_for_llama_cpp(model: Model) -> bool:
    part = model.primary_parts[0]
    if part.is_transformers or part.family.gguf_components:
        return True
    if part.weights.container is not Container.GGUF or part.match.is_denoiser:
        return False
    # Other sources never pay for importing gguf.
    from gguf import Keys

    return part.checkpoint.metadata.get(Keys.General.ARCHITECTURE) not in IMAGE_ARCHITECTURES
