"""transformers: a folder with a config.json. It applies scales through compressed-tensors."""

from collections.abc import Iterator, Mapping

from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.compressed_tensors.forms import QUANT_METHOD
from hubconv_core.loaders.compressed_tensors.stored_config import config_problems
from hubconv_core.loaders.compressed_tensors.transformers_reader import TRANSFORMERS_READER
from hubconv_core.loaders.snippets import Location
from hubconv_core.loaders.stored import StoredPart
from hubconv_core.loaders.transformers.quantized import QUANTIZED_WRITERS
from hubconv_core.loaders.transformers.unscaled import PlainWriter, fp8_writer
from hubconv_core.loaders.transformers.usage import transformers_usage
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.source.sentence_models import SENTENCE_LIBRARY
from hubconv_core.tables.schemes import FP8, FP8_PLAIN
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS


class Transformers(Loader):
    writers = {
        **QUANTIZED_WRITERS,
        FP8.name: fp8_writer,
        FP8_PLAIN.name: PlainWriter,
        **COPY_AND_CAST_WRITERS,
    }
    layout = Layout()
    library_name = "transformers"
    keeps_source_layout = True
    quant_method = QUANT_METHOD
    needs_tokenizer_files = True

    def fit(self, model: Model, target: Target) -> Fit | str:
        part = model.primary_parts[0]
        if part.is_transformers and not part.folder and not model.is_pipeline:
            return Fit.OWN_LIBRARY
        return "transformers needs a config.json with a model_type beside model.safetensors"

    def transforms(self, target: Target) -> LoaderTransforms:
        return NO_TRANSFORMS

    def usage(self, record: OutputRecord, location: Location) -> str:
        return transformers_usage(record, location, is_scaled=_is_scaled(record))

    def library_of(self, record: OutputRecord) -> str:
        return SENTENCE_LIBRARY if record.hints.sentence_class else self.library_name

    def tags(self, record: OutputRecord) -> list[str]:
        return [QUANT_METHOD] if _is_scaled(record) else []

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        if stored.output.target not in QUANTIZED_WRITERS:
            yield from super().scale_problems(stored, scaled, source)
        elif source is not None:
            yield from config_problems(TRANSFORMERS_READER, stored, scaled, source)


def _is_scaled(record: OutputRecord) -> bool:
    return record.target in QUANTIZED_WRITERS and not record.hints.is_unscaled


LOADER = Transformers()
