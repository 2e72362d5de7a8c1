"""vLLM: a folder as transformers has it, with the layers scaled and named as vLLM's own models need."""

from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.snippets import Location, shell
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.model import Model
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS


class Vllm(Loader):
    writers = COPY_AND_CAST_WRITERS
    layout = Layout()
    library_name = "vllm"
    keeps_source_layout = True
    needs_tokenizer_files = True

    def fit(self, model: Model, target: Target) -> Fit | str:
        part = model.primary_parts[0]
        if part.is_transformers and not part.folder and not model.is_pipeline:
            return Fit.ON_REQUEST
        return "vLLM needs a config.json with a model_type beside model.safetensors"

    def transforms(self, target: Target) -> LoaderTransforms:
        return NO_TRANSFORMS

    def usage(self, record: OutputRecord, location: Location) -> str:
        return shell(["vllm", "serve", location.repo or "."])


LOADER = Vllm()
