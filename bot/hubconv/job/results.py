"""What the API returns, and what `--json` prints."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from hubconv.card.render import render_documents
from hubconv_core.engine.workers import check_cancel
from hubconv_core.formats.calibration_file import Evidence
from hubconv_core.loaders.snippets import Location
from hubconv_core.phrases import Phrase, Wording, as_flag
from hubconv_core.receipt.records import (
    ErrorRecord,
    Evaluation,
    FileRecord,
    LoraRecord,
    OutputRecord,
    Record,
    SourceRecord,
)
from hubconv_core.tables.targets import format_of, title_of
from hubconv_core.units import format_size

# The unit of progress whose numbers mean nothing but their ratio.
OPERATIONS = "operations"
# The `family` of a part that is no model, and only changes one.
LORA_FAMILY = "LoRA or other adapter"


@dataclass(frozen=True)
class Progress:
    """How far a stage, such as `converting`, `uploading` or `measuring`, has come."""

    stage: str
    done: int
    total: int
    unit: str = "bytes"


OnProgress = Callable[[Progress], None]


def reporter(
    stage: str, progress: OnProgress | None, cancel: threading.Event | None, unit: str = "bytes"
) -> Callable[[int, int], None]:
    """Gives a function that passes progress on, and raises once the caller has cancelled."""

    def report(done: int, total: int) -> None:
        check_cancel(cancel)
        if progress:
            progress(Progress(stage, done, total, unit))

    return report


class TensorGroup(Record):
    """Tensors that are treated alike."""

    # The new dtype, or the reason for keeping them.
    label: str
    tensors: int
    source_bytes: int
    examples: list[str]


class OutputResult(Record):
    # For an output of `fit`, this is the standard mix that it is named after.
    target: str
    # The size that it was fitted to, and the type that each converted matrix then got.
    fit: str | None = Field(default=None, exclude_if=lambda fit: fit is None)
    types: dict[str, str] = Field(default={}, exclude_if=lambda types: not types)
    loader: str
    # The folder that the files' paths are relative to; None if they went to the Hub alone.
    path: Path | None
    url: str | None = None
    # In a dry run, sizes are exact and hashes are None.
    files: list[FileRecord]
    status: Literal["planned", "converted", "published", "up to date"]
    # Whether it took the place of earlier files, or in a dry run would.
    updated: bool = False
    # Those files. One in a repo starts with the repo's ID and a colon, if the output is also on disk.
    replaced: list[str] = []
    deleted: list[str] = []
    # Who can see the repo; None if nothing is published.
    visibility: Literal["public", "gated", "private"] | None = None
    description: str
    family: str
    source_bytes: int
    weight_bytes: int
    # The part of that which is a vision model's `mmproj`.
    projector_bytes: int = Field(default=0, exclude_if=lambda size: not size)
    converted: list[TensorGroup] = []
    kept: list[TensorGroup] = []
    error: ErrorRecord | None
    evaluation: Evaluation | None = Field(default=None, exclude_if=lambda evaluation: evaluation is None)
    # What calibrating measured by running the quantized model. None if there was no calibration.
    evidence: str | None = None
    notes: list[str]
    # What a card is rendered from.
    _record: OutputRecord
    _location: Location = Location()

    def documents(self) -> dict[str, bytes]:
        """Gives this output's model card (`README.md`), error picture and receipt, by file name."""
        return shared_documents([self])

    def _published_as(self, record: OutputRecord, location: Location) -> Self:
        result = self.model_copy()
        result._record = record
        result._location = location
        return result

    @property
    def title(self) -> str:
        return title_of(self.target, self.fit)

    @property
    def outcome(self) -> str:
        """Gives the status as people are told it: "updated" if earlier files gave way."""
        return "updated" if self.updated and self.status != "planned" else self.status

    @property
    def remarks(self) -> list[str]:
        """Gives any measured damage, the notes, and the files that gave way, as sentences."""
        verbs = ("Would replace", "Would delete") if self.status == "planned" else ("Replaced", "Deleted")
        listed = zip(verbs, (self.replaced, self.deleted), strict=True)
        measured = [f"Measured: {self.evidence}."] if self.evidence else []
        return [*measured, *self.notes, *(f"{verb} {', '.join(paths)}." for verb, paths in listed if paths)]

    @classmethod
    def of(cls, record: OutputRecord, **outcome: Any) -> Self:
        facts = record.model_dump(
            include={"target", "loader", "description", "source_bytes", "files", "error", "notes"}
        )
        derived = {
            "fit": record.fit,
            "evaluation": record.evaluation,
            "family": record.hints.family,
            "weight_bytes": record.weight_bytes,
            "projector_bytes": record.weight_bytes - record.own_bytes,
            "evidence": record.hints.evidence or None,
        }
        result = cls(**facts | derived | outcome)
        result._record = record
        return result


def shared_documents(outputs: Sequence[OutputResult]) -> dict[str, bytes]:
    """Gives the documents of a folder or repo that holds these outputs."""
    return render_documents([output._record for output in outputs], outputs[0]._location)


class Result(Record):
    source: SourceRecord
    base: SourceRecord | None = None
    loras: list[LoraRecord] = []
    outputs: list[OutputResult]
    # Source files that no output takes, with the reason.
    left_out: dict[str, str] = {}
    fetch_bytes: int = 0
    scratch_bytes: int = 0


class CalibrationResult(Record):
    source: SourceRecord
    format: str
    algorithm: str
    # How many are quantized in each backbone.
    layers: dict[str, int]
    evidence: Evidence | None
    # The calibration file; None if it was restored and no `output` was given.
    path: Path | None
    checkpoints: list[Path]
    hf_checkpoint: Path | None
    onnx: list[Path]
    notes: list[str]


class ImatrixResult(Record):
    source: SourceRecord
    path: Path
    tokens: int
    chunks: int
    device: str
    # How many weights have an importance.
    entries: int
    # The experts that no token reached, by the number of their layer.
    unreached_experts: dict[int, list[int]]
    notes: list[str]


class JobResult(Record):
    source: str
    to: list[str]
    outputs: list[OutputResult] = []
    error: str | None = None


class BatchResult(Record):
    jobs: list[JobResult]


class TensorSummary(Record):
    name: str
    dtype: str
    shape: list[int]


class PartSummary(Record):
    path: str
    role: Literal["model", "companion"]
    family: str
    files: int
    bytes: int
    parameters: int
    tensor_count: int
    dtypes: dict[str, int]
    quantized: str | None
    metadata: dict[str, str]
    tensors: list[TensorSummary] | None
    # For an all-in-one checkpoint: what `component` can take out of it, and the bytes of each.
    components: dict[str, int] = Field(default={}, exclude_if=lambda components: not components)


class TargetSummary(Record):
    """The size of the weights that a target would write, or why it refuses."""

    target: str
    loader: str | None = None
    bytes: int | None = None
    estimated: bool = False
    refusal: str | None = None
    # The same, for front ends that word options in their own terms.
    _reason: Phrase | None = None

    @classmethod
    def refused(cls, target: str, reason: Phrase) -> Self:
        summary = cls(target=target, refusal=reason.worded(as_flag))
        summary._reason = reason
        return summary

    @property
    def reason(self) -> Phrase | None:
        return self._reason

    @property
    def size(self) -> str:
        """Gives the size in words, with a tilde before an estimate."""
        return f"{'~' if self.estimated else ''}{format_size(self.bytes or 0)}"


class LadderSummary(Record):
    """What `gguf:ladder` would write with no importance matrix."""

    targets: list[str]
    bytes: int


class TargetGroup(Record):
    """The targets that run in one place."""

    # What to give `--for`.
    loader: str
    place: str
    # The target to choose if in doubt. None if the model supports none of the usual ones.
    pick: str | None
    # One names another loader if it was planned for that one, and this one reads the same files.
    targets: list[TargetSummary]
    ladder: LadderSummary | None = Field(default=None, exclude_if=lambda ladder: ladder is None)

    @property
    def available(self) -> list[TargetSummary]:
        return [target for target in self.targets if target.bytes is not None]

    @property
    def picked(self) -> TargetSummary | None:
        return next((target for target in self.targets if target.target == self.pick), None)


class Inspection(Record):
    source: SourceRecord
    # What the source is merged onto, or for an adapter, the model that it is baked into.
    base: SourceRecord | None = Field(default=None, exclude_if=lambda base: base is None)
    parts: list[PartSummary] = []
    loaders: list[str] = []
    targets: list[TargetSummary] = []
    groups: list[TargetGroup] = []
    # Only if the source holds several models: the option that chooses each, and its size.
    candidates: dict[str, int] = {}

    def refusals(self, wording: Wording = as_flag) -> dict[str, str]:
        """Gives each reason once, under the formats that it rules out, or the targets if others are left."""
        reasons: dict[str, str | None] = {}
        by_format: dict[str, set[str | None]] = {}
        for target in self.targets:
            reason = target._reason.worded(wording) if target._reason else target.refusal
            reasons[target.target] = reason
            by_format.setdefault(format_of(target.target), set()).add(reason)
        ruled_out: dict[str, dict[str, None]] = {}
        for name, reason in reasons.items():
            if reason:
                is_whole_format = len(by_format[format_of(name)]) == 1
                ruled_out.setdefault(reason, {})[format_of(name) if is_whole_format else name] = None
        return {", ".join(names): reason for reason, names in ruled_out.items()}


class Verification(Record):
    ok: bool
    problems: list[str]
    files: int
    tensors: int
    # False if the source was local and none was given, so that values could not be compared.
    compared: bool
    # What could not be checked, in sentences. JSON leaves it out when there is nothing.
    not_compared: list[str] = Field(default=[], exclude_if=lambda sentences: not sentences)
