"""Makes an output's entry in the receipt: first from its plan, then with what the engine measured."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hubconv_core.encoder import Deviation
from hubconv_core.engine.store import Written
from hubconv_core.plan import Output, PlannedFile, typical_parts
from hubconv_core.receipt.fingerprint import digest_of, fingerprint_of
from hubconv_core.receipt.first_release import config_as_first_released, inputs_as_first_released
from hubconv_core.receipt.records import (
    ErrorRecord,
    FileRecord,
    GivenFile,
    LoraRecord,
    OutputRecord,
    RecordedRecipe,
    SourceRecord,
)
from hubconv_core.units import counted

_WORST_TENSORS = 5
_MAX_LAYERS = 400
_LAYER = re.compile(r".*?(?:^|\.)\d+(?=\.)")
_ALARMING_ERROR = 0.25


@dataclass(frozen=True)
class Origin:
    """A job's inputs, as the receipt names them."""

    source: SourceRecord
    base: SourceRecord | None
    loras: list[LoraRecord]
    # The Hub's own hashes of the source's files, by path.
    hashes: Mapping[str, str]
    # A hash of each input's weights: the source's, the base's, then each LoRA's.
    contents: Sequence[str] = ()
    skip_unmatched: bool = False


def planned_record(output: Output, origin: Origin, options: RecordedRecipe[GivenFile]) -> OutputRecord:
    """Gives the record as far as headers tell, which is without hashes and error."""
    fingerprint = fingerprint_of(output)
    record = OutputRecord(
        key=fingerprint.digest if fingerprint.is_exact else None,
        recipe=fingerprint.digest,
        earlier_config=config_as_first_released(output),
        contents=list(origin.contents),
        model_keys=output.model_keys,
        target=output.target,
        loader=output.loader,
        description=output.description,
        source=origin.source,
        base=origin.base,
        loras=origin.loras,
        skip_unmatched=origin.skip_unmatched,
        options=options,
        shares_folder=output.shares_folder,
        source_bytes=output.source_size,
        files=[
            FileRecord(
                path=file.path,
                bytes=file.size,
                sha256=None,
                format=file.format,
                estimated=bool(file.estimate),
                part=file.part,
            )
            for file in output.files
        ],
        hints=output.hints,
        notes=list(output.notes),
    )
    if fingerprint.is_revised:
        return record
    return record.model_copy(update={"inputs": inputs_as_first_released(record, output, origin.hashes)})


def finished_record(
    planned: OutputRecord, output: Output, written: Mapping[PlannedFile, Written]
) -> OutputRecord:
    results = [written[file] for file in output.files]
    facts = {
        result.file.path: {"bytes": result.size, "sha256": result.sha256, "estimated": False}
        for result in results
    }
    files = [file.model_copy(update=facts.get(file.path)) for file in planned.files]
    key = planned.key or digest_of([planned.recipe, [file.sha256 for file in files]])
    error = _error_record(results)
    notes = [*planned.notes, *(_error_notes(error, planned) if error else ())]
    changes = {"key": key, "inputs": None, "files": files, "error": error, "notes": notes}
    return planned.model_copy(update=changes)


def _error_record(results: Sequence[Written]) -> ErrorRecord | None:
    # GGUF widens its norms, with no error. Counting them would hide part of the converted tensors' error.
    # Where nothing is converted, what remains is the rounding after a LoRA or a merge.
    tensors = _deviations(results, of_kept=False) or _deviations(results, of_kept=True)
    if not tensors:
        return None
    layers: dict[str, Deviation] = defaultdict(Deviation)
    for name, deviation in tensors.items():
        block = _LAYER.match(name)
        layers[block[0] if block else name.partition(".")[0]] += deviation
    total = sum(tensors.values(), Deviation())
    parts = typical_parts([result.file for result in results])
    typical = _deviations([result for result in results if result.file.part in parts], of_kept=False)
    return ErrorRecord(
        relative=_rounded(sum(typical.values(), Deviation()) if typical else total),
        clamped=total.clamped,
        worst={name: _rounded(tensors[name]) for name in _worst(tensors)[:_WORST_TENSORS]},
        layers={name: _rounded(layers[name]) for name in _in_layer_order(_worst(layers)[:_MAX_LAYERS])},
    )


def _deviations(results: Sequence[Written], *, of_kept: bool) -> dict[str, Deviation]:
    """Gives the measured errors by tensor name. With several parts, each name starts with its folder."""
    found = [
        (str(result.file.part), item.tensor.name, result.deviations[item.tensor.name])
        for result in results
        for item in result.file.items
        if bool(item.kept) == of_kept and item.tensor.name in result.deviations
    ]
    if len({part for part, _, _ in found}) == 1:
        return {name: deviation for _, name, deviation in found}
    return {f"{part.rpartition('/')[0] or part}/{name}": deviation for part, name, deviation in found}


def _worst(deviations: Mapping[str, Deviation]) -> list[str]:
    return sorted(deviations, key=lambda name: -deviations[name].relative)


def _in_layer_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))


def _rounded(deviation: Deviation) -> float:
    # The order of sums differs between CPUs; four digits rarely do.
    return float(f"{deviation.relative:.4g}")


def _error_notes(error: ErrorRecord, planned: OutputRecord) -> Iterable[str]:
    if error.clamped:
        yield f"{counted(error.clamped, 'value was', 'values were')} beyond the format's range, and clamped."
    name, worst = next(iter(error.worst.items()))
    # `--fit` leaves a large error on purpose, where it measured that the output does not depend on it.
    is_intended = planned.fit and planned.options.imatrix
    if worst > _ALARMING_ERROR and not is_intended:
        yield f"{name} has an error of {worst:.0%}. Test the model, or convert again with --keep."
