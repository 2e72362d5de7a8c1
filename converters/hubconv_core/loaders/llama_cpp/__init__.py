"""llama.cpp, and the apps that are built on it: language models as GGUF.

Its parts are imported at first use, so that other targets never pay for importing gguf.
"""

from hubconv_core.loaders.base import Fit, Loader
from hubconv_core.loaders.gguf_kinds import is_for_llama_cpp
from hubconv_core.loaders.llama_cpp.usage import llama_cpp_usage, steps_in_apps
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.model import Model
from hubconv_core.tables.containers import Container
from hubconv_core.tables.targets import GGUF_TARGETS, Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.base import Writer
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.order import Order


def _writer(order: Order) -> Writer:
    from hubconv_core.loaders.llama_cpp.gguf_writer import LlamaCppWriter

    return LlamaCppWriter(order)


class LlamaCpp(Loader):
    writers = {target.name: _writer for target in GGUF_TARGETS}
    layout = Layout()
    library_name = "gguf"

    def fit(self, model: Model, target: Target) -> Fit | str:
        if target.container is not Container.GGUF:
            return "llama.cpp reads only GGUF"
        if not is_for_llama_cpp(model):
            return "llama.cpp does not read this model as GGUF"
        from hubconv_core.loaders.llama_cpp.conversion import is_only_a_text_encoder

        return Fit.ON_REQUEST if is_only_a_text_encoder(model.primary_parts[0]) else Fit.AS_IT_IS

    def transforms(self, target: Target) -> LoaderTransforms:
        from hubconv_core.loaders.llama_cpp.conversion import as_llama_cpp_model

        return LoaderTransforms(finishing=(as_llama_cpp_model,))

    def usage(self, record: OutputRecord, location: Location) -> str:
        return llama_cpp_usage(record, location)

    def steps_by_app(self, record: OutputRecord, location: Location) -> dict[str, str]:
        return steps_in_apps(record, location) or super().steps_by_app(record, location)


LOADER = LlamaCpp()
