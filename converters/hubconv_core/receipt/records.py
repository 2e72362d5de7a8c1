"""The receipt: what was made from what, with hashes and measured error. See docs/outputs.md."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializerFunctionWrapHandler,
    WrapSerializer,
)

from hubconv_core import __version__
from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.formats.versioned import parse_versioned
from hubconv_core.hints import Hints
from hubconv_core.plan import IMATRIX_FORMAT
from hubconv_core.source.tree import is_hidden, is_safe_path
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.lora_syntax import join_lora
from hubconv_core.tables.options import File, Recipe
from hubconv_core.tables.targets import TARGETS, label_of, title_of

RECEIPT_NAME = "hubconv.json"
_LATER_OPTIONS = ("fit", "group_size", "weights_only")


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
        """Gives an address for exactly these weights.

        It is `hf://`, so that a receipt cannot name a local path.
        """
        inner = quote(self.file or self.component or "")
        return f"hf://{self.repo}@{self.commit}/{inner}".rstrip("/") if self.repo else None


class LoraRecord(Record):
    source: SourceRecord
    strength: float
    # The part of the model that it was baked into, if one was named.
    component: str | None = None

    @property
    def pinned(self) -> str:
        """Gives the value of `--lora` for exactly these weights, if they are on the Hub."""
        return join_lora(str(self.source.pinned), f"{self.strength:f}", self.component)


class NamedFile(Record):
    """An input other than weights."""

    name: str
    sha256: str
    # Its `hf://` address, if it came from a public repo.
    address: str | None = None


class Measured(Record):
    # Equal keys mean the same model, text and method.
    key: str
    text_sha256: str
    # None for hubconv's own text.
    text: NamedFile | None = None


class GivenFile(NamedFile):
    """A file of the recipe."""

    # For an importance matrix that `--imatrix auto` made: what it was measured on.
    measured: Measured | None = Field(default=None, exclude_if=lambda measured: measured is None)

    @property
    def origin(self) -> str:
        """Gives what tells two recipes apart. A measured file follows from the model and the text."""
        return self.measured.text_sha256 if self.measured else self.sha256


@dataclass(frozen=True, kw_only=True)
class RecordedRecipe(Recipe[File]):
    """The recipe, and the family if one was chosen."""

    family: str | None = None
    family_sha256: str | None = None
    # A family file's content as JSON, so that `verify` needs no copy of it.
    family_rules: str | None = None


def _read_hints(given: object) -> Hints:
    if isinstance(given, Hints):
        return given
    if not isinstance(given, dict) or not all(isinstance(text, str) for text in given.values()):
        raise ValueError("it is not a map of strings")
    return Hints.from_stored(given)


def _without_unset_additions(options: object, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
    """Leaves out the later options that were not given, so that they change no receipt that lacks them."""
    return {name: value for name, value in dump(options).items() if value or name not in _LATER_OPTIONS}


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
    """The measured error. Each figure is the norm of the error over the norm of the source's values."""

    relative: Ratio
    clamped: int
    worst: dict[str, Ratio]
    layers: dict[str, Ratio]


class Evaluation(Record):
    """How the predictions of an output's weights differ from those of the source's."""

    # The mean KL divergence for a token, in nats.
    kl: Ratio
    # The share of tokens for which both rank the same one first.
    top_token_agreement: Annotated[float, Field(ge=0, le=1)]
    tokens: int
    text_sha256: str
    # None for hubconv's own text.
    text: NamedFile | None = None


class OutputRecord(Record):
    # Equal keys mean equal bytes. It is None only in a plan that reads a local model.
    key: str | None
    # The plan's fingerprint.
    recipe: str
    # Only plans and the receipts of hubconv 0.1.0 have it. Those receipts are matched by it.
    inputs: str | None = None
    # Only plans have it: the SHA-256 of a config.json of hubconv 0.1.0 that would do in place of this one's.
    earlier_config: Annotated[str | None, Field(exclude=True)] = None
    # A hash of the weights of each of `sources`.
    contents: list[str] = []
    # A hash of the settings and tokenizer that a GGUF takes from its source, the same for every type.
    model_keys: str | None = None
    # Whether an output beside it was since made from another version of the source.
    outdated: bool = False
    hubconv: str = __version__
    target: str
    loader: str
    description: str
    source: SourceRecord
    base: SourceRecord | None = None
    loras: Annotated[list[LoraRecord], FailFast()] = []
    skip_unmatched: bool = False
    options: Annotated[RecordedRecipe[GivenFile], WrapSerializer(_without_unset_additions)]
    # The folder that a loader is pointed at, if not the receipt's own.
    folder: RelativePath = ""
    shares_folder: bool
    source_bytes: int
    files: Annotated[list[FileRecord], FailFast()]
    error: ErrorRecord | None = None
    evaluation: Evaluation | None = Field(default=None, exclude_if=lambda evaluation: evaluation is None)
    hints: Annotated[Hints, PlainValidator(_read_hints), PlainSerializer(Hints.as_stored)] = Hints()
    notes: list[str] = []

    @property
    def identity(self) -> tuple[str | None, ...]:
        """Gives a value that is equal for outputs of one model in one format.

        Their options and the source's version may differ.
        """
        return self.title, self.loader, *self.model

    @property
    def fit(self) -> str | None:
        """Gives the size that it was fitted to, if it was."""
        return next(iter(self.options.fit), None)

    @property
    def title(self) -> str:
        return title_of(self.target, self.fit)

    @property
    def label(self) -> str:
        return label_of(self.target, self.fit)

    @property
    def model(self) -> tuple[str | None, ...]:
        """Gives the names of all that it was made from."""
        return tuple(
            text for source in self.sources for text in (source.name.lower(), source.file, source.component)
        )

    @property
    def is_finished(self) -> bool:
        return any(file.sha256 for file in self.files)

    @property
    def is_of_first_release(self) -> bool:
        return not self.contents

    @property
    def sources(self) -> list[SourceRecord]:
        return [self.source, *([self.base] if self.base else []), *(lora.source for lora in self.loras)]

    @property
    def weight_files(self) -> list[FileRecord]:
        return [file for file in self.files if file.part is not None]

    @property
    def main_files(self) -> list[FileRecord]:
        """Lists the files of its first part, as opposed to companions such as an `mmproj`."""
        weights = self.weight_files
        return [file for file in weights if file.part == weights[0].part]

    @property
    def projector(self) -> FileRecord | None:
        """Gives the `mmproj` of a vision model, which all its types share."""
        weights = self.weight_files
        companions = (file for file in weights if file.part != weights[0].part)
        return next(companions, None) if "pictures" in self.hints.takes else None

    @property
    def imatrix_file(self) -> FileRecord | None:
        """Gives the copy of the importance matrix that is beside the weights, if there is one."""
        return next((file for file in self.files if file.format == IMATRIX_FORMAT), None)

    def known_hash(self, file: FileRecord) -> str | None:
        """Gives a file's SHA-256. A plan knows only that of its importance matrix."""
        if file.format == IMATRIX_FORMAT and self.options.imatrix:
            return self.options.imatrix.sha256
        return file.sha256

    @property
    def weight_bytes(self) -> int:
        return sum(file.bytes for file in self.weight_files)

    @property
    def own_bytes(self) -> int:
        """Gives the size of its weights without a shared `mmproj`."""
        return self.weight_bytes - (self.projector.bytes if self.projector else 0)


class Receipt(Record):
    version: Literal[1] = 1
    # The hash of the card as hubconv wrote it, without the owner's text.
    card_sha256: str | None = None
    # The hash of the owner's text, if a push took it from a card on disk.
    pushed_text_sha256: str | None = Field(default=None, exclude_if=lambda sha256: sha256 is None)
    outputs: Annotated[list[OutputRecord], FailFast()]

    def dump(self) -> bytes:
        return json_file.dump(self.model_dump(mode="json"))


def read_receipt(blob: Blob) -> Receipt:
    content = json_file.read_object(blob)
    receipt = parse_versioned(Receipt, content, blob.name, "receipt", "Restore or delete it.")
    for output in receipt.outputs:
        if output.target not in TARGETS or output.loader not in LOADERS:
            raise HubconvError(
                f"{blob.name} lists {output.target[:100]} for {output.loader[:100]}, which this version of "
                "hubconv does not know.",
                "Upgrade hubconv.",
            )
    return receipt
