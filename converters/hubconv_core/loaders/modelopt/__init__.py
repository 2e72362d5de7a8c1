"""NVIDIA Model-Optimizer's layout for calibrated models, which `hubconv.load_quantized` reads too."""

from collections.abc import Iterator, Mapping

from hubconv_core.errors import some_of
from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.modelopt.writer import STORAGES, ModelOptWriter
from hubconv_core.loaders.snippets import (
    Location,
    denoiser_folders,
    literal,
    model_id_line,
    pipeline_name,
    python_block,
)
from hubconv_core.loaders.stored import StoredPart
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tree import join
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.transforms.dequantize import MODEL_OPTIMIZER_METHOD
from hubconv_core.writers.layout import Layout


class ModelOpt(Loader):
    writers = {scheme.name: ModelOptWriter for scheme in STORAGES}
    layout = Layout()
    library_name = "safetensors"
    quant_method = MODEL_OPTIMIZER_METHOD

    def fit(self, model: Model, target: Target) -> Fit | str:
        part = model.primary_parts[0]
        if model.is_pipeline or ((part.is_transformers or part.is_diffusers) and not part.folder):
            return Fit.ON_REQUEST
        return "modelopt needs a transformers or diffusers model with its config.json"

    def transforms(self, target: Target) -> LoaderTransforms:
        return NO_TRANSFORMS

    def usage(self, record: OutputRecord, location: Location) -> str:
        folder = join(location.folder, record.folder)
        names = denoiser_folders(record)
        lines = ["import hubconv"]
        if names:
            lines.append(f"from diffusers import {pipeline_name(record)}")
        lines += ["", model_id_line(location)]
        for name in names or [""]:
            component = f", component={literal(join(folder, name))}" if folder or name else ""
            lines.append(f"{name or 'model'} = hubconv.load_quantized(model_id{component})")
        if names:
            rest = literal(record.source.repo) if folder and record.source.repo else "model_id"
            given = "".join(f", {name}={name}" for name in names)
            lines.append(
                f"pipe = {pipeline_name(record)}.from_pretrained({rest}{given}, dtype={names[0]}.dtype)"
            )
        advice = "hubconv's `calibrate` extra simulates it in torch:"
        return f"{advice}\n\n{python_block(lines)}"

    def is_part_of_pipeline(self, record: OutputRecord) -> bool:
        return bool(record.hints.pipeline)

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        algorithm = str(stored.quantization_config.get("quant_algo"))
        for scheme in {layer.codes.scheme for layer in scaled.values()}:
            if scheme not in STORAGES or not any(word in algorithm for word in STORAGES[scheme].words):
                yield (
                    f"{stored.config_path} gives the quant_algo {algorithm[:100]} for weights in "
                    f"{scheme.dtype}."
                )
        ignored = stored.quantization_config.get("ignore")
        names = {f"{module}.weight" for module in ignored} if isinstance(ignored, list) else set()
        if both := sorted(names & scaled.keys()):
            yield f"{stored.config_path} tells the loader to ignore the scales of {some_of(both)}."


LOADER = ModelOpt()
