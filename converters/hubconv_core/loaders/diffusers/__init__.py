"""diffusers: pipelines and their components, and a denoiser's GGUF. It applies no scales."""

from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.diffusers.usage import gguf_usage, safetensors_usage
from hubconv_core.loaders.gguf_kinds import is_for_llama_cpp
from hubconv_core.loaders.snippets import Location
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.model import Model, Part
from hubconv_core.tables.containers import Container
from hubconv_core.tables.schemes import ONLY_FOR_LLAMA_CPP
from hubconv_core.tables.targets import GGUF_TARGETS, TARGETS, Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.transforms.comfy_names import needs_renaming, without_prefix
from hubconv_core.transforms.head_order import with_stacked_heads
from hubconv_core.transforms.renaming import to_diffusers_names
from hubconv_core.transforms.tidying import as_diffusers_loads
from hubconv_core.writers.base import Writer
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.order import Order
from hubconv_core.writers.unscaled import UNSCALED_FP8_WRITERS
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS


def _gguf_writer(order: Order) -> Writer:
    # Other targets never pay for importing gguf.
    from hubconv_core.loaders.diffusers.gguf_writer import DiffusersGgufWriter

    return DiffusersGgufWriter(order)


def _with_bare_diffusers_names(model: Model) -> Model:
    parts = []
    for part in map(without_prefix, map(with_stacked_heads, model.parts)):
        if _needs_diffusers_names(part):
            renamed = to_diffusers_names(part.checkpoint.tensors, part.family)
            # diffusers keeps these layers in components of their own.
            siblings = tuple(part.family.absorbs.values())
            part = part.with_tensors(
                {name: each for name, each in renamed.items() if not name.startswith(siblings)}
            )
        parts.append(as_diffusers_loads(part))
    return model.with_parts(parts)


def _needs_diffusers_names(part: Part) -> bool:
    # Other names stay, and diffusers converts them as it loads.
    if not part.family.has_name_table or part.family.diffusers_reads_original_names:
        return False
    return not part.match.has_diffusers_names and not needs_renaming(part)


class Diffusers(Loader):
    writers = {
        **UNSCALED_FP8_WRITERS,
        **COPY_AND_CAST_WRITERS,
        **{target.name: _gguf_writer for target in GGUF_TARGETS if target.scheme not in ONLY_FOR_LLAMA_CPP},
    }
    layout = Layout()
    library_name = "diffusers"
    keeps_source_layout = True

    def fit(self, model: Model, target: Target) -> Fit | str:
        if target.scheme in ONLY_FOR_LLAMA_CPP:
            return "diffusers unpacks the K and IQ4 types, but not the IQ2, IQ3 and MXFP4 types"
        if target.container is Container.GGUF:
            return "diffusers does not read this model as GGUF" if is_for_llama_cpp(model) else Fit.ON_REQUEST
        part = model.primary_parts[0]
        if model.is_pipeline or (part.is_diffusers and not part.folder):
            return Fit.OWN_LIBRARY
        return "diffusers needs a pipeline, or a component with its config.json and diffusers' names"

    def remedies(self, model: Model) -> list[Phrase]:
        part = model.primary_parts[0]
        if model.is_pipeline or part.is_diffusers or not part.match.is_denoiser:
            return []
        return [Phrase("Name the diffusers pipeline or component that it was made from with --onto.")]

    def transforms(self, target: Target) -> LoaderTransforms:
        if target.container is Container.GGUF:
            return LoaderTransforms(finishing=(_with_bare_diffusers_names,), writes_denoisers_only=True)
        return NO_TRANSFORMS

    def usage(self, record: OutputRecord, location: Location) -> str:
        if TARGETS[record.target].container is Container.GGUF:
            return gguf_usage(record, location)
        return safetensors_usage(record, location)

    def is_part_of_pipeline(self, record: OutputRecord) -> bool:
        return True


LOADER = Diffusers()
