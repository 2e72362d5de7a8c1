"""The receipt: what was made from what, with hashes and measured error. See docs/outputs.md."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import quote

from pydantic import AfterValidator, BaseModel, ConfigDict, FailFast, Field

from hubconv_core import __version__
from hubconv_core.blob import Blob
from hubconv_core.encoders.base import Deviation
from hubconv_core.engine.sink import Written
from hubconv_core.formats import json_file
from hubconv_core.formats.versioned import parse_versioned
from hubconv_core.plan import Output, PlannedFile
from hubconv_core.source.tree import is_hidden, is_safe_path

RECEIPT_NAME = "hubconv.json"
_WORST_TENSORS = 5
_MAX_LAYERS = 400
_LAYER = re.compile(r".*?(?:^|\.)\d+(?=\.)")
_ALARMING_ERROR = 0.25


def _inside_output(path: str) -> str:
    if path and (not is_safe_path(path) or is_hidden(path)):
        raise ValueError("the path is hidden, or leaves the output folder")
    return path


RelativePath = Annotated[str, AfterValidator(_inside_output)]
Ratio = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class SourceRecord(Record):
    """Where the weights came from. A local source has only its name: outputs hold no local paths."""

    name: str
    repo: str | None = None
    commit: str | None = None
    file: str | None = None
    component: RelativePath | None = None
    # Private or gated, or not known to be neither.
    restricted: bool = False
    # The fields of the source's card that carry over.
    card: dict[str, str | list[str]] = {}

    @property
    def pinned(self) -> str | None:
        """An address for exactly these weights. It is `hf://`, so that a receipt cannot name a local path."""
        inner = quote(self.file or self.component or "")
        return f"hf://{self.repo}@{self.commit}/{inner}".rstrip("/") if self.repo else None


class LoraRecord(Record):
    source: SourceRecord
    strength: float


class GivenFile(Record):
    """An input other than weights."""

    name: str
    sha256: str
    # Its `hf://` address, if it came from a public repo.
    address: str | None = None


class OptionsRecord(Record):
    keep: list[str] = []
    exclude: list[str] = []
    family: str | None = None
    family_sha256: str | None = None
    max_shard_size: int | None = None
    tensor_type: list[str] = []
    arch: str | None = None
    imatrix: GivenFile | None = None
    calibration: GivenFile | None = None
    scale_search: bool | None = None


class FileRecord(Record):
    path: Annotated[RelativePath, Field(min_length=1)]
    bytes: int
    sha256: str | None
    format: str = ""
    # True only in a plan, for a size that headers cannot tell.
    estimated: bool = False
    # For a weights file: the source's weights that it comes from.
    part: str | None = None


class ErrorRecord(Record):
    """Each figure is the norm of the error over the norm of the source values."""

    relative: Ratio
    clamped: int
    worst: dict[str, Ratio]
    layers: dict[str, Ratio]


class OutputRecord(Record):
    key: str
    recipe: str
    inputs: str | None = None
    hubconv: str = __version__
    target: str
    loader: str
    description: str
    source: SourceRecord
    base: SourceRecord | None = None
    loras: Annotated[list[LoraRecord], FailFast()] = []
    options: OptionsRecord
    # The folder that a loader is pointed at, if not the receipt's own.
    folder: RelativePath = ""
    shares_folder: bool
    source_bytes: int
    files: Annotated[list[FileRecord], FailFast()]
    error: ErrorRecord | None = None
    hints: dict[str, str] = {}
    notes: list[str] = []

    @property
    def identity(self) -> tuple[str | None, ...]:
        """Equal for an output and its update from a newer commit or with other options."""
        named = (
            text for source in self.sources for text in (source.name.lower(), source.file, source.component)
        )
        return self.target, self.loader, *named

    @property
    def sources(self) -> list[SourceRecord]:
        return [self.source, *([self.base] if self.base else []), *(lora.source for lora in self.loras)]

    @property
    def weight_files(self) -> list[FileRecord]:
        return [file for file in self.files if file.part is not None]

    @property
    def weight_bytes(self) -> int:
        return sum(file.bytes for file in self.weight_files)


class Receipt(Record):
    version: Literal[1] = 1
    card_sha256: str | None = None
    outputs: Annotated[list[OutputRecord], FailFast()]

    def dump(self) -> bytes:
        return json_file.dump(self.model_dump(mode="json"))


def read_receipt(blob: Blob) -> Receipt:
    return parse_versioned(
        Receipt, json_file.read_object(blob), blob.name, "receipt", "Restore or delete it."
    )


@dataclass(frozen=True)
class Origin:
    """A job's inputs, as the receipt names them."""

    source: SourceRecord
    base: SourceRecord | None
    loras: list[LoraRecord]
    # The Hub's own hashes of the source's files, by path.
    hashes: Mapping[str, str]


def planned_record(output: Output, origin: Origin, options: OptionsRecord) -> OutputRecord:
    """The record as far as headers tell: no hashes and no error."""
    source = origin.source
    blobs = {extent.blob for item in output.items for extent in item.tensor.planned_reads()}
    others = [(origin.base, 1.0)] if origin.base else []
    others += [(lora.source, lora.strength) for lora in origin.loras]
    recipe = {
        "target": output.target,
        "loader": output.loader,
        "options": options.model_dump(exclude_defaults=True, exclude={"family"}),
        "weights": sorted(file.path for file in output.files if file.part),
        "selection": [source.name, source.file, source.component],
        "others": [[other.name, other.commit, other.file, other.component, share] for other, share in others],
    }
    key = _digest([recipe, source.commit or sorted((blob.name, blob.size) for blob in blobs)])
    heads = [hashlib.sha256(file.head).hexdigest() for file in output.files]
    used = {blob.name: origin.hashes.get(blob.name) for blob in blobs}
    all_pinned = origin.hashes and all(other.commit for other, _ in others)
    return OutputRecord(
        key=key,
        recipe=key,
        inputs=_digest([recipe, heads, used]) if all_pinned else None,
        target=output.target,
        loader=output.loader,
        description=output.description,
        source=source,
        base=origin.base,
        loras=origin.loras,
        options=options,
        shares_folder=output.shares_folder,
        source_bytes=output.source_size,
        files=[
            FileRecord(
                path=f.path,
                bytes=f.size,
                sha256=None,
                format=f.format,
                estimated=bool(f.estimate),
                part=f.part,
            )
            for f in output.files
        ],
        hints=dict(output.hints),
        notes=list(output.notes),
    )


def finished_record(
    planned: OutputRecord, output: Output, written: Mapping[PlannedFile, Written]
) -> OutputRecord:
    results = [written[file] for file in output.files]
    facts = {
        result.file.path: {"bytes": result.size, "sha256": result.sha256, "estimated": False}
        for result in results
    }
    files = [file.model_copy(update=facts.get(file.path)) for file in planned.files]
    # A local input has no commit. Its content shows in the result's hashes, at no second read.
    all_pinned = all(source.commit for source in planned.sources)
    key = planned.key if all_pinned else _digest([planned.key, [file.sha256 for file in files]])
    error = _error_record(results)
    notes = [*planned.notes, *(_error_notes(error) if error else ())]
    return planned.model_copy(update={"key": key, "files": files, "error": error, "notes": notes})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _error_record(results: Sequence[Written]) -> ErrorRecord | None:
    measured = [result for result in results if result.deviations]
    several_parts = len({result.file.part for result in measured}) > 1
    tensors = {
        f"{str(result.file.part).rpartition('/')[0] or result.file.part}/" * several_parts + name: deviation
        for result in measured
        for name, deviation in result.deviations.items()
    }
    if not tensors:
        return None
    layers: dict[str, Deviation] = defaultdict(Deviation)
    for name, deviation in tensors.items():
        block = _LAYER.match(name)
        layers[block[0] if block else name.partition(".")[0]] += deviation
    total = sum(tensors.values(), Deviation())
    return ErrorRecord(
        relative=_rounded(total),
        clamped=total.clamped,
        worst={name: _rounded(tensors[name]) for name in _worst(tensors)[:_WORST_TENSORS]},
        layers={name: _rounded(layers[name]) for name in _in_layer_order(_worst(layers)[:_MAX_LAYERS])},
    )


def _worst(deviations: Mapping[str, Deviation]) -> list[str]:
    return sorted(deviations, key=lambda name: -deviations[name].relative)


def _in_layer_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))


def _rounded(deviation: Deviation) -> float:
    # The order of sums differs between CPUs; four digits rarely do.
    return float(f"{deviation.relative:.4g}")


def _error_notes(error: ErrorRecord) -> Iterable[str]:
    if error.clamped:
        yield f"{error.clamped:,} values were beyond the format's range and were clamped."
    name, worst = next(iter(error.worst.items()))
    if worst > _ALARMING_ERROR:
        yield f"{name} has an error of {worst:.0%}. Test the model, or convert again with --keep."
