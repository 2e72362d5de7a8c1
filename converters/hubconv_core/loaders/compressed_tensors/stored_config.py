"""Checks an output's quantization config, by deriving it again from the stored tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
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
from hubconv_core.tensor import Spec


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
    quantized = [item.tensor for item in items if not item.kept]
    form = _form_of(reader, stored, source, quantized)
    if odd := [weight.name for weight in quantized if not _is_stored_as(form, weight, stored)]:
        yield f"{some_of(odd)} are not stored as {stored.output.target}: {form.description}."
    expected = form.quantization_config(ignore_list(items, source.family))
    found = _without_optional_settings(stored.quantization_config, expected["ignore"], scaled)
    if keys := differing_keys(_in_any_order(found), _in_any_order(expected)):
        yield (
            f"The {QUANTIZATION_CONFIG} in {stored.config_path} does not fit the tensors, in "
            f"{some_of(keys, 10)}."
        )


def _form_of(reader: Reader, stored: StoredPart, source: Part, quantized: Sequence[Spec]) -> Form:
    """Goes by the receipt and the tensors, and never by the config that is to be checked."""
    options = stored.output.options
    kind = FORMS[stored.output.target]
    # The receipt's hint decides for fp8, since the outputs of hubconv 0.1 never have dynamic inputs.
    inputs = kind.usual_inputs(
        generates_text=stored.output.hints.has_dynamic_inputs, weights_only=options.weights_only
    )
    form = kind(
        inputs=inputs if options.calibration is None else Inputs.CALIBRATED,
        group_size=options.group_size,
        searches=options.scale_search is not False,
        avoids_packing=reader.needs_unpacked_weights(source),
        needs_packing=reader.needs_packed_weights(source, quantized),
    )
    if options.group_size or not quantized:
        return form
    sized = (replace(form, group_size=size) for size in kind.scheme.group_sizes)
    return next((each for each in sized if _is_stored_as(each, quantized[0], stored)), form)


def _is_stored_as(form: Form, weight: Spec, stored: StoredPart) -> bool:
    """Tells whether a layer has the codes and scales that the form gives it, by their names and shapes."""
    if len(weight.shape) != 2:
        return False
    tensors = stored.checkpoint.tensors
    specs = form.encoder().specs(weight)
    return all(spec.name in tensors and tensors[spec.name].shape == spec.shape for spec in specs)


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
