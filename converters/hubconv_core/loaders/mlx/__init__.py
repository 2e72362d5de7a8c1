"""MLX: a folder for mlx-lm, mlx-vlm and the apps built on them, such as LM Studio."""

from collections.abc import Iterator, Mapping

from hubconv_core.errors import some_of
from hubconv_core.loaders.base import Fit, Loader
from hubconv_core.loaders.mlx.usage import in_lm_studio, mlx_usage
from hubconv_core.loaders.mlx.writers import MODE, QUANTIZATION, WRITERS
from hubconv_core.loaders.snippets import Location
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG, StoredPart
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tree import join
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.transforms.to_mlx import for_mlx, why_not_generating, why_unknown, with_twin_head
from hubconv_core.transforms.to_mlx.towers import for_mlx_vlm
from hubconv_core.writers.layout import Layout


class _ModelFiles(Layout):
    def stem(self, model: Model, part: Part, suffix: str) -> str:
        # mlx-lm reads `model*.safetensors`, and no other name.
        return join(part.folder, "model") if part.primary else super().stem(model, part, suffix)


class Mlx(Loader):
    writers = WRITERS
    layout = _ModelFiles()
    library_name = "mlx"
    needs_tokenizer_files = True

    def fit(self, model: Model, target: Target) -> Fit | str:
        if not _is_transformers_folder(model):
            return "MLX needs a config.json with a model_type beside model.safetensors"
        part = model.primary_parts[0]
        return why_not_generating(part) or why_unknown(part.config) or Fit.ON_REQUEST

    def remedies(self, model: Model) -> list[Phrase]:
        part = model.primary_parts[0]
        if _is_transformers_folder(model) and not why_not_generating(part) and why_unknown(part.config):
            return [Phrase("mlx-lm's own `mlx_lm.convert` may know it.")]
        return []

    def transforms(self, target: Target) -> LoaderTransforms:
        steps = (for_mlx, for_mlx_vlm)
        return LoaderTransforms(finishing=(*steps, with_twin_head) if target.quantizes else steps)

    def usage(self, record: OutputRecord, location: Location) -> str:
        return mlx_usage(record, location)

    def steps_by_app(self, record: OutputRecord, location: Location) -> dict[str, str]:
        return {"LM Studio": in_lm_studio(location), **super().steps_by_app(record, location)}

    def tags(self, record: OutputRecord) -> list[str]:
        # The Hub's filter and LM Studio's search both go by this tag.
        return [self.library_name]

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        """Checks what decoding does not. That has already held each layer to its bits and group size."""
        settings = stored.config.get(QUANTIZATION)
        if not isinstance(settings, dict):
            yield f"{stored.config_path} has no {QUANTIZATION}, so MLX applies no scale."
            return
        if settings != stored.quantization_config:
            yield f"The {QUANTIZATION} and the {QUANTIZATION_CONFIG} in {stored.config_path} differ."
        overrides = {path: each for path, each in settings.items() if each is True or isinstance(each, dict)}
        if stray := [path for path in overrides if f"{path}.weight" not in scaled]:
            yield f"{stored.config_path} says that {some_of(stray)} have scales, and they have none."
        if any(
            each is not True and each.get("mode", MODE) != MODE for each in (settings, *overrides.values())
        ):
            yield f"The {QUANTIZATION} in {stored.config_path} has another mode than {MODE}."


def _is_transformers_folder(model: Model) -> bool:
    part = model.primary_parts[0]
    return part.is_transformers and not part.folder and not model.is_pipeline


LOADER = Mlx()
