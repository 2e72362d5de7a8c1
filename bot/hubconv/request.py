"""A conversion's options, checked before anything is read."""

import os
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

from hubconv_core.errors import UsageError, first_problem
from hubconv_core.source.tree import is_hidden, is_safe_path
from hubconv_core.targets import find_loader, find_target
from hubconv_core.units import parse_size

MAX_GLOBS = 1000


def _stripped(value: object) -> object:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return value.strip() or None if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else () if value is None else value


def _repo_path(path: str | None) -> str | None:
    return path and path.replace("\\", "/").removeprefix("./").strip("/")


Text = Annotated[Annotated[str, Field(max_length=4096)] | None, BeforeValidator(_stripped)]
RepoPath = Annotated[Text, AfterValidator(_repo_path)]
Texts = Annotated[
    tuple[Annotated[str, Field(max_length=1000)], ...], Field(max_length=MAX_GLOBS), BeforeValidator(_listed)
]


class Selection(BaseModel):
    """Names one model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: Annotated[str, Field(max_length=4096), BeforeValidator(lambda value: _stripped(value) or "")]
    revision: Text = None
    file: RepoPath = None
    component: RepoPath = None
    loader: Text = None
    family: Text = None

    @classmethod
    def of(cls, **options: Any) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            raise UsageError(f"Invalid option {first_problem(error)}.") from None

    @field_validator("loader")
    @classmethod
    def _known_loader(cls, name: str | None) -> str | None:
        return name and find_loader(name)

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if not self.source:
            raise UsageError("The source is empty. Give a repo ID such as org/model, a URL or a path.")
        if self.file and self.component:
            raise UsageError("--file and --component both choose the weights. Give only one.")
        return self


class Request(Selection):
    to: Texts
    output: Annotated[Path | None, BeforeValidator(_stripped)] = None
    keep: Texts = ()
    exclude: Texts = ()
    max_shard_size: Annotated[int, Field(gt=0)] | None = None
    dry_run: bool = False
    overwrite: bool = False
    threads: Annotated[int, Field(gt=0, le=256)] | None = None

    @property
    def file_name(self) -> str | None:
        """The name of the one weights file, if that is all the output."""
        return self.output.name if self.output and self.output.suffix.lower() == ".safetensors" else None

    @field_validator("to")
    @classmethod
    def _known_targets(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        listed = [name for entry in names for name in entry.split(",") if name.strip()]
        return tuple(dict.fromkeys(find_target(name).name for name in listed or [""]))

    @field_validator("keep", "exclude")
    @classmethod
    def _tidy_globs(cls, globs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({glob.strip() for glob in globs}))

    @field_validator("max_shard_size", mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        return parse_size(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _output_fits(self) -> Self:
        if self.output and self.output.suffix.lower() in (".gguf", ".png"):
            raise UsageError(
                f"{self.to[0]} writes safetensors. End --output in .safetensors, or give a folder."
            )
        if self.file_name and len(self.to) > 1:
            raise UsageError("Several targets do not fit in one file. Give a folder to --output.")
        if self.file_name and (is_hidden(self.file_name) or not is_safe_path(self.file_name)):
            raise UsageError(
                f"{self.file_name!r} is hidden, or not a name on every platform. Choose another."
            )
        return self
