"""What each loader's module provides, as its `LOADER`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, auto
from importlib import import_module
from typing import ClassVar

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.snippets import Location
from hubconv_core.loaders.stored import StoredPart
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.adjustable import Chosen
from hubconv_core.writers.base import NewWriter, Writer
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.order import Order

NO_TRANSFORMS = LoaderTransforms()


class Fit(IntEnum):
    """How naturally a loader takes a model. Of those that take it, the lowest is the default."""

    OWN_LIBRARY = auto()
    AS_IT_IS = auto()
    # Nothing is known against it.
    UNCHECKED = auto()
    AFTER_RENAMING = auto()
    # It works, but is never the default.
    ON_REQUEST = auto()


class Loader(ABC):
    # A writer for each target that it reads. Every other target is refused.
    writers: ClassVar[Mapping[str, NewWriter]]
    layout: ClassVar[Layout]
    # What `library_of` usually gives.
    library_name: ClassVar[str]
    # Whether its outputs are laid out as the source is, so that they need no further name in a repo.
    keeps_source_layout: ClassVar[bool] = False
    # Whether the family's rules decide tensor names, so that `verify` cannot do without them.
    renames_by_family: ClassVar[bool] = False
    # The `quant_method` that config.json must name, for a loader that applies scales only then.
    quant_method: ClassVar[str | None] = None
    # Whether it reads the source's tokenizer files from beside the weights.
    needs_tokenizer_files: ClassVar[bool] = False

    @abstractmethod
    def fit(self, model: Model, target: Target) -> Fit | str:
        """Says how well it takes the model as that kind of target, or else why it does not."""

    @abstractmethod
    def transforms(self, target: Target) -> LoaderTransforms: ...

    @abstractmethod
    def usage(self, record: OutputRecord, location: Location) -> str:
        """Gives Markdown with a snippet that runs as written: against the repo, or in the output's folder."""

    def steps_by_app(self, record: OutputRecord, location: Location) -> dict[str, str]:
        """Gives Markdown on how to start, under the name of each app that runs the output."""
        return {LOADERS[record.loader].title: self.usage(record, location)}

    def remedies(self, model: Model) -> list[Phrase]:
        """Says what would make it take a model that it does not take as it is."""
        return []

    def library_of(self, record: OutputRecord) -> str:
        """Gives the card's `library_name` for an output that is not a GGUF."""
        return self.library_name

    def tags(self, record: OutputRecord) -> list[str]:
        """Gives further tags for the card."""
        return []

    def is_part_of_pipeline(self, record: OutputRecord) -> bool:
        """Tells whether a diffusers pipeline would download these weights from any folder of its repo."""
        return False

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        """Yields each reason why it would not apply these scales. `source` is the unconverted part."""
        yield f"{some_of(scaled)} have scales, which {stored.output.loader} does not apply."


def loader_named(name: str) -> Loader:
    loader: Loader = import_module(f"hubconv_core.loaders.{LOADERS[name].module}").LOADER
    return loader


def writer_for(
    model: Model,
    target: Target,
    loader: str,
    recipe: Recipe[Blob],
    file_name: str | None = None,
    chosen: Sequence[Chosen] = (),
) -> Writer:
    own = loader_named(loader)
    if target.name not in own.writers:
        raise HubconvError(f"{loader} has no such format as {target.name}.", "Convert the source again.")
    return own.writers[target.name](Order(model, target, loader, own.layout, recipe, file_name, chosen))
