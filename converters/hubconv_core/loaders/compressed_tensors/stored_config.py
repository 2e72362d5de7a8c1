"""Checks an output's quantization config, by deriving it again from the stored tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hubconv_core.errors import some_of
from hubconv_core.loaders.compressed_tensors.forms import FORMS, Form, Inputs
from hubconv_core.loaders.compressed_tensors.ignored_layers import ending_of, endings_in, ignore_list
from hubconv_core.loaders.compressed_tensors.reader import Reader
from hubconv_core.loaders.compressed_tensors.stacked_experts import partly_kept_stacks
from hubconv_core.loaders.compressed_tensors.transformers_reader import EXPANDS_ON_LOAD
from hubconv_core.loaders.stored import QUANTIZATION_CONFIG, StoredPart, differing_keys, flattened
from hubconv_core.plan import Item
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Part


def config_problems(
    reader: Reader, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part
) -> Iterator[str]:
    """Yields what is wrong with the config of an output for this reader. Its expressions are never run."""
    items = [
        Item(tensor, kept=None if name in scaled else "stored without a scale")
        for name, tensor in stored.decoded.tensors.items()
    ]
    if refusal := next(partly_kept_stacks(source, items), None):
        raise refusal
    expected = _form_of(reader, stored, source).quantization_config(ignore_list(items, source.family))
    found = _without_optional_settings(stored.quantization_config, expected["ignore"], scaled)
    if keys := differing_keys(_in_any_order(found), _in_any_order(expected)):
        yield (
            f"The {QUANTIZATION_CONFIG} in {stored.config_path} does not fit the tensors, in "
            f"{some_of(keys, 10)}."
        )


def _form_of(reader: Reader, stored: StoredPart, source: Part) -> Form:
    output = stored.output
    return FORMS[output.target](
        inputs=Inputs.UNTOUCHED if output.options.calibration is None else Inputs.CALIBRATED,
        avoids_packing=reader.needs_unpacked_weights(source),
    )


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
