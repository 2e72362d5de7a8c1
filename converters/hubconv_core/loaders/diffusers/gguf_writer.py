"""A denoiser's GGUF for diffusers' `from_single_file`."""

from dataclasses import replace

from hubconv_core.hints import Hints
from hubconv_core.source.model import Part
from hubconv_core.writers.gguf_denoiser import DenoiserGgufWriter


class DiffusersGgufWriter(DenoiserGgufWriter):
    max_name_bytes = 1000
    reads_architecture = False

    def architecture_label(self, part: Part) -> str:
        # Every GGUF must have one.
        return self.known_label(part) or "diffusion"

    def name_words(self, part: Part) -> list[str]:
        # The file for ComfyUI has other tensor names, and may lie beside this one.
        return [*super().name_words(part), "diffusers"]

    def hints(self) -> Hints:
        part = self.parts[0]
        return replace(
            super().hints(),
            config_folder=part.weights.folder if part.is_diffusers else None,
            had_name_table=part.family.has_name_table,
        )
