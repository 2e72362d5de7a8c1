"""transformers: a folder with a config.json. It applies scales through compressed-tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.snippets import (
    Location,
    class_name,
    model_id_line,
    python_block,
    subfolder_argument,
)
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG, StoredPart, differing_keys, flattened
from hubconv_core.loaders.transformers.ignored_layers import check_experts_agree
from hubconv_core.loaders.transformers.quantized import QUANT_METHOD, QUANTIZED_WRITERS
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tree import join
from hubconv_core.tables.schemes import FP8_PLAIN
from hubconv_core.tables.targets import TARGETS, Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.unscaled import LargeTensorWriter
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS


class _UnscaledWriter(LargeTensorWriter):
    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        cast = [item.tensor for item in items if not item.kept]
        convolutions = sum(tensor.size for tensor in cast if len(tensor.shape) == 4)
        if convolutions > 0.9 * sum(tensor.size for tensor in cast):
            raise HubconvError(
                f"{part.weights.label} is nearly all convolutions, and unscaled fp8 can ruin such a network.",
                Phrase("Use --to=fp16, or --for=native to cast it anyway."),
            )
        return items


class Transformers(Loader):
    writers = {**QUANTIZED_WRITERS, FP8_PLAIN.name: _UnscaledWriter, **COPY_AND_CAST_WRITERS}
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
        remarks = []
        if record.target in QUANTIZED_WRITERS:
            remarks.append(
                "Install `compressed-tensors` beside `transformers`. It expands the weights at the first "
                "forward pass; vLLM reads the same format and keeps them small."
            )
        elif TARGETS[record.target].quantizes:
            remarks.append("transformers upcasts these weights on load, so they save disk and no memory.")
        if record.hints.custom_code:
            remarks.append(
                "The repo has model code of its own. Read it before you pass `trust_remote_code=True`."
            )
        name = class_name(record)
        subfolder = subfolder_argument(join(location.folder, record.folder))
        lines = [
            f"from transformers import {name}",
            "",
            model_id_line(location),
            f"model = {name}.from_pretrained(model_id{subfolder})",
        ]
        return "\n\n".join([*remarks, python_block(lines)])

    def tags(self, record: OutputRecord) -> list[str]:
        return [QUANT_METHOD] if record.target in QUANTIZED_WRITERS else []

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        """Derives the config again from the stored tensors. Its own regular expressions are never run."""
        output = stored.output
        if output.target not in QUANTIZED_WRITERS:
            yield from super().scale_problems(stored, scaled, source)
            return
        if source is None:
            return
        items = [
            Item(tensor, kept=None if name in scaled else "stored without a scale")
            for name, tensor in stored.decoded.tensors.items()
        ]
        check_experts_agree(items)
        expected = QUANTIZED_WRITERS[output.target].quantization_config(
            source.family, items, has_input_scales=output.options.calibration is not None
        )
        if keys := differing_keys(_in_any_order(stored.quantization_config), _in_any_order(expected)):
            yield (
                f"The {QUANTIZATION_CONFIG} in {stored.config_path} does not fit the tensors, in "
                f"{some_of(keys, 10)}."
            )


def _in_any_order(settings: Mapping[str, Any]) -> dict[str, str]:
    ignored = settings.get("ignore")
    return flattened(
        {**settings, "ignore": sorted(ignored, key=str) if isinstance(ignored, list) else ignored}
    )


LOADER = Transformers()
