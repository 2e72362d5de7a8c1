"""transformers: a folder with a config.json. It applies scales through compressed-tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hubconv_core.errors import some_of
from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.snippets import Location
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG, StoredPart, differing_keys, flattened
from hubconv_core.loaders.transformers.ignored_layers import ending_of, endings_in
from hubconv_core.loaders.transformers.quantized import EXPANDS_ON_LOAD, QUANT_METHOD, QUANTIZED_WRITERS
from hubconv_core.loaders.transformers.stacked_experts import check_experts_agree
from hubconv_core.loaders.transformers.unscaled import PlainWriter, fp8_writer
from hubconv_core.loaders.transformers.usage import transformers_usage
from hubconv_core.plan import Item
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
        check_experts_agree(source, items)
        expected = QUANTIZED_WRITERS[output.target].quantization_config(
            source, items, has_input_scales=output.options.calibration is not None
        )
        found = _without_optional_settings(stored.quantization_config, expected["ignore"], scaled)
        if keys := differing_keys(_in_any_order(found), _in_any_order(expected)):
            yield (
                f"The {QUANTIZATION_CONFIG} in {stored.config_path} does not fit the tensors, in "
                f"{some_of(keys, 10)}."
            )


def _is_scaled(record: OutputRecord) -> bool:
    return record.target in QUANTIZED_WRITERS and not record.hints.is_unscaled


def _without_optional_settings(
    settings: Mapping[str, Any], needed: Sequence[str], scaled: Iterable[str]
) -> dict[str, Any]:
    """Drops what depends on the catalogue or on hubconv's version, and cannot make a scale be skipped."""
    kept = {key: value for key, value in settings.items() if key != EXPANDS_ON_LOAD}
    if not isinstance(kept.get("ignore"), list):
        return kept
    taken = {ending for name in scaled for ending in endings_in(name.removesuffix(".weight"))}
    taken.update(filter(None, map(ending_of, needed)))
    kept["ignore"] = [entry for entry in kept["ignore"] if not ending_of(entry) or ending_of(entry) in taken]
    return kept


def _in_any_order(settings: Mapping[str, Any]) -> dict[str, str]:
    ignored = settings.get("ignore")
    return flattened(
        {**settings, "ignore": sorted(ignored, key=str) if isinstance(ignored, list) else ignored}
    )


LOADER = Transformers()
