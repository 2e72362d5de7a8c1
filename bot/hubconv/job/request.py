"""A conversion's options, checked before anything is read."""

import difflib
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from hubconv.hub.address import parse_address
from hubconv_core.errors import UsageError, first_problem
from hubconv_core.phrases import Phrase
from hubconv_core.source.tree import is_hidden, is_safe_path
from hubconv_core.targets import TARGETS, find_loader, find_target, format_of
from hubconv_core.targets.gguf_types import TENSOR_TYPES
from hubconv_core.units import parse_size

MAX_GLOBS = 1000
MAX_LORAS = 32
_MAX_LENGTH = 4096
_FILE_SUFFIXES = (".safetensors", ".png", ".gguf")


def long_option(key: str) -> str:
    return key.strip().lower().removeprefix("--").replace("_", "-")


def split_lora(text: str) -> tuple[str, float]:
    """`SOURCE[:STRENGTH]`. The source may hold colons of its own."""
    source, colon, strength = text.strip().rpartition(":")
    if not colon or not re.fullmatch(r"[-+\d.,e\s]*|\s*[-+]?(nan|inf)", strength, re.IGNORECASE):
        source, strength = text, "1"
    if not source.strip() or not re.fullmatch(r"[-+]?(\d{1,6}\.?\d*|\.\d+)([eE]-\d)?", strength.strip()):
        raise UsageError(
            Phrase("--lora takes a source and perhaps a strength, with a decimal point, as in org/style:0.8.")
        )
    return source.strip(), float(strength)


def takes_calibration(target: str) -> bool:
    return "modelopt" in TARGETS[target].loaders


def _stripped(value: object) -> object:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return value.strip() or None if isinstance(value, str) else value


def _listed(value: object) -> object:
    values = [value] if isinstance(value, str | os.PathLike) else () if value is None else value
    return (
        [os.fspath(v) if isinstance(v, os.PathLike) else v for v in values]
        if isinstance(values, list | tuple)
        else values
    )


def _repo_path(path: str | None) -> str | None:
    return path and path.replace("\\", "/").removeprefix("./").strip("/")


def _short_enough(text: str) -> str:
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is over {_MAX_LENGTH:,} characters")
    return text


# A local path may hold bytes that are not UTF-8, which pydantic's own constraints refuse.
_PathOrAddress = Annotated[str, AfterValidator(_short_enough)]
Input = Annotated[_PathOrAddress | None, BeforeValidator(_stripped)]
Text = Annotated[Annotated[str, Field(max_length=_MAX_LENGTH)] | None, BeforeValidator(_stripped)]
RepoPath = Annotated[Text, AfterValidator(_repo_path)]
Texts = Annotated[
    tuple[Annotated[str, Field(max_length=1000)], ...], Field(max_length=MAX_GLOBS), BeforeValidator(_listed)
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def of(cls, **options: Any) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "string_unicode":
                raise UsageError(
                    f"The value of --{long_option(str(problem['loc'][0]))} is not UTF-8 text.",
                    "Type it in a UTF-8 terminal, and rename any file that it names.",
                ) from None
            raise UsageError(f"Invalid option {first_problem(error)}.") from None


class Publishing(Options):
    """Where on the Hub a result goes."""

    push: bool = False
    pr: bool = False
    repo: Text = None
    private: bool = False
    public: bool = False
    gated: bool = False
    overwrite: bool = False
    dry_run: bool = False

    @property
    def publishes(self) -> bool:
        return self.push or self.pr

    @property
    def visibility(self) -> str | None:
        return next((name for name in ("private", "public", "gated") if getattr(self, name)), None)

    @field_validator("repo")
    @classmethod
    def _repo_id(cls, text: str | None) -> str | None:
        address = parse_address(text) if text else None
        is_valid = address and not address.path and address.revision in (None, "main")
        if text and not (address and is_valid and not re.search(r"--|\.\.|[.-](/|$)", address.repo)):
            raise UsageError(
                Phrase("--repo is not a valid repo ID."), "Give one such as your-name/model-FP8."
            )
        return address.repo if address else None

    @model_validator(mode="after")
    def _one_destination(self) -> Self:
        if self.push and self.pr:
            raise UsageError(Phrase("--push and --pr are two ways to publish."), "Give only one.")
        if self.private + self.public + self.gated > 1:
            raise UsageError(Phrase("Give only one of --private, --public and --gated."))
        if (self.repo or self.visibility) and not self.publishes:
            raise UsageError(
                f"--{self.visibility or 'repo'} does nothing by itself.", Phrase("Add --push or --pr.")
            )
        return self


class Selection(Options):
    """Names one model."""

    source: Annotated[_PathOrAddress, BeforeValidator(lambda value: _stripped(value) or "")]
    revision: Text = None
    file: RepoPath = None
    component: RepoPath = None
    loader: Text = None
    family: Input = None
    onto: Input = None
    lora: Annotated[tuple[_PathOrAddress, ...], Field(max_length=MAX_LORAS), BeforeValidator(_listed)] = ()

    @property
    def inputs(self) -> list[str]:
        return [
            self.source,
            *([self.onto] if self.onto else []),
            *(split_lora(lora)[0] for lora in self.lora),
        ]

    @field_validator("lora")
    @classmethod
    def _readable_strengths(cls, loras: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(lora.strip() for lora in loras if split_lora(lora))

    @field_validator("loader")
    @classmethod
    def _known_loader(cls, name: str | None) -> str | None:
        return name and find_loader(name)

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if not self.source:
            raise UsageError("The source is empty.", "Give a repo ID such as org/model, a URL or a path.")
        if self.file and self.component:
            raise UsageError(Phrase("--file and --component both choose the weights."), "Give only one.")
        return self


class Request(Selection, Publishing):
    to: Texts
    output: Annotated[Path | None, BeforeValidator(_stripped)] = None
    keep: Texts = ()
    exclude: Texts = ()
    tensor_type: Texts = ()
    arch: Annotated[Text, AfterValidator(lambda name: name and name.lower())] = None
    imatrix: Input = None
    calibration: Input = None
    scale_search: bool | None = None
    max_shard_size: Annotated[int, Field(gt=0)] | None = None
    threads: Annotated[int, Field(gt=0, le=256)] | None = None

    @classmethod
    def from_long_options(cls, options: Mapping[str, object]) -> Self:
        """Keys are `source` and the command line's long options. An empty value counts as not given."""
        arguments = {}
        for key, value in options.items():
            name = long_option(key)
            if name == "no-scale-search" and str(value).lower() in ("true", "false"):
                name, value = "scale-search", str(value).lower() == "false"
            if name not in cls.long_options():
                guesses = difflib.get_close_matches(name, cls.long_options(), 1)
                remedy = (
                    f"Did you mean {guesses[0]}?"
                    if guesses
                    else f"The options are: {', '.join(cls.long_options())}."
                )
                raise UsageError(f"There is no option called {key[:100]!r}.", remedy)
            if value not in (None, ""):
                arguments["loader" if name == "for" else name.replace("-", "_")] = value
        return cls.of(**arguments)

    @classmethod
    def long_options(cls) -> list[str]:
        return sorted("for" if name == "loader" else name.replace("_", "-") for name in cls.model_fields)

    def as_long_options(self) -> dict[str, Any]:
        given = self.model_dump(mode="json", exclude_defaults=True)
        return {"for" if name == "loader" else name.replace("_", "-"): value for name, value in given.items()}

    def as_command(self) -> str:
        options = self.as_long_options()
        words = ["hubconv", "convert", options.pop("source")]
        for name, given in sorted(options.items(), key=lambda option: option[0] != "to"):
            for value in given if isinstance(given, list) else [given]:
                words += (
                    [f"--{'' if value else 'no-'}{name}"]
                    if isinstance(value, bool)
                    else [f"--{name}", str(value)]
                )
        return shlex.join(words)

    @property
    def file_name(self) -> str | None:
        """The name of the one weights file, if that is all the output."""
        return self.output.name if self.output and self.output.suffix.lower() in _FILE_SUFFIXES else None

    @field_validator("to")
    @classmethod
    def _known_targets(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        listed = [name for entry in names for name in entry.split(",") if name.strip()]
        if not listed:
            raise UsageError("No target was chosen.", f"The targets are: {', '.join(TARGETS)}.")
        return tuple(dict.fromkeys(find_target(name).name for name in listed))

    @field_validator("keep", "exclude")
    @classmethod
    def _tidy_globs(cls, globs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({glob.strip() for glob in globs}))

    @field_validator("tensor_type")
    @classmethod
    def _known_types(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        pairs = [
            (glob.strip(), dtype.strip().upper()) for glob, _, dtype in (e.rpartition("=") for e in entries)
        ]
        if not all(glob and dtype in TENSOR_TYPES for glob, dtype in pairs):
            raise UsageError(
                Phrase("--tensor-type takes GLOB=TYPE, with one of: {}.", ", ".join(TENSOR_TYPES))
            )
        return tuple(f"{glob}={dtype}" for glob, dtype in pairs)

    @field_validator("max_shard_size", mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        return parse_size(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _output_fits(self) -> Self:
        if (self.tensor_type or self.arch or self.imatrix) and "gguf" not in map(format_of, self.to):
            raise UsageError(
                Phrase("--tensor-type, --arch and --imatrix are for GGUF."),
                Phrase("Leave them out, or add --to=gguf."),
            )
        if self.calibration and not any(map(takes_calibration, self.to)):
            raise UsageError(
                Phrase("--calibration is for int8, fp8 and nvfp4."), "Leave it out, or add one of them."
            )
        if self.scale_search is not None and "nvfp4" not in self.to:
            raise UsageError(
                Phrase("--scale-search and --no-scale-search are for NVFP4."),
                Phrase("Leave it out, or add --to=nvfp4."),
            )
        suffix = {"png": ".png", "gguf": ".gguf"}.get(format_of(self.to[0]), ".safetensors")
        if self.file_name and not self.file_name.lower().endswith(suffix):
            raise UsageError(Phrase("For {}, --output must end in {}, or be a folder.", self.to[0], suffix))
        given = [Path(text).expanduser().resolve() for text in (self.imatrix, self.calibration) if text]
        if self.output and self.output.expanduser().resolve() in given:
            raise UsageError(
                Phrase("--output would overwrite a file that another option names."), "Choose another."
            )
        if self.file_name and len(self.to) > 1:
            raise UsageError("Several targets do not fit in one file.", Phrase("Give a folder to --output."))
        if self.file_name and (is_hidden(self.file_name) or not is_safe_path(self.file_name)):
            raise UsageError(
                f"{self.file_name!r} is hidden, or not a name on every platform.", "Choose another."
            )
        return self
