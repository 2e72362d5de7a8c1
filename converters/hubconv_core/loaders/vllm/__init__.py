"""vLLM: a folder as transformers has it, with the layers scaled and named as vLLM's own models need."""

from collections.abc import Iterator, Mapping

from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.compressed_tensors.forms import FORMS, QUANT_METHOD
from hubconv_core.loaders.compressed_tensors.stored_config import config_problems
from hubconv_core.loaders.compressed_tensors.transformers_reader import TRANSFORMERS_READER
from hubconv_core.loaders.compressed_tensors.vllm_reader import VLLM_READER, unknown_class
from hubconv_core.loaders.snippets import Location
from hubconv_core.loaders.stored import StoredPart
from hubconv_core.loaders.vllm.usage import vllm_usage
from hubconv_core.loaders.vllm.writer import VllmWriter
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS


class Vllm(Loader):
    writers = {**dict.fromkeys(FORMS, VllmWriter), **COPY_AND_CAST_WRITERS}
    layout = Layout()
    library_name = "vllm"
    quant_method = QUANT_METHOD
    needs_tokenizer_files = True

    def fit(self, model: Model, target: Target) -> Fit | str:
        part = model.primary_parts[0]
        if not part.is_transformers or part.folder or model.is_pipeline:
            return "vLLM needs a config.json with a model_type beside model.safetensors"
        return Fit.ON_REQUEST if VLLM_READER.knows(part) else unknown_class(part)

    def transforms(self, target: Target) -> LoaderTransforms:
        return NO_TRANSFORMS

    def usage(self, record: OutputRecord, location: Location) -> str:
        return vllm_usage(record, location)

    def library_of(self, record: OutputRecord) -> str:
        other = TRANSFORMERS_READER.loader
        return other if other in record.hints.also_read_by else self.library_name

    def tags(self, record: OutputRecord) -> list[str]:
        return [QUANT_METHOD, self.library_name] if record.target in FORMS else [self.library_name]

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        if stored.output.target not in FORMS:
            yield from super().scale_problems(stored, scaled, source)
        elif source is not None:
            yield from config_problems(VLLM_READER, stored, scaled, source)


LOADER = Vllm()
