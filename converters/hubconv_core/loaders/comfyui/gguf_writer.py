"""A denoiser's GGUF for the ComfyUI-GGUF extension."""

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.gguf_kinds import IMAGE_ARCHITECTURES
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part
from hubconv_core.writers.gguf_denoiser import DenoiserGgufWriter


class ComfyGgufWriter(DenoiserGgufWriter):
    max_name_bytes = 127

    def architecture_label(self, part: Part) -> str:
        label = self.known_label(part)
        if label and label in IMAGE_ARCHITECTURES:
            return label
        if label:
            cause = f"ComfyUI-GGUF refuses the architecture {label}."
        else:
            cause = f"hubconv knows no GGUF architecture for {part.weights.label}."
        raise HubconvError(
            cause,
            Phrase(
                "If it is a denoiser that ComfyUI detects, label it with --arch and one of: {}.",
                ", ".join(IMAGE_ARCHITECTURES),
            ),
        )
