"""The plan: every file to write, to the byte, and the reason for each tensor's type."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from hubconv_core.blob import Blob
from hubconv_core.dtypes import Bytes, is_in_blocks
from hubconv_core.encoder import COPY, Encoder
from hubconv_core.hints import Hints
from hubconv_core.tensor import Spec, Tensor

# The `format` of an importance matrix that is published beside the weights.
IMATRIX_FORMAT = "importance matrix"


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """One source tensor on its way into one file."""

    tensor: Tensor
    encoder: Encoder = COPY
    # Why it is stored as it was.
    kept: str | None = None
    # The tensors whose largest value sets its scale, if not it alone.
    scale_group: tuple[Tensor, ...] = ()
    specs: tuple[Spec, ...] = field(init=False)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "specs", self.encoder.specs(self.tensor))
        object.__setattr__(self, "size", sum(spec.size for spec in self.specs))

    @property
    def peak_inputs(self) -> tuple[Tensor, ...]:
        return (self.scale_group or (self.tensor,)) if self.encoder.needs_peak else ()


class Assembler(ABC):
    """Turns encoded chunks, in order, into a file's bytes."""

    @abstractmethod
    def due(self, item: Item, pieces: Sequence[Bytes]) -> list[Bytes]:
        """Gives the bytes that come next in the file, now that these pieces have arrived."""

    @abstractmethod
    def ending(self) -> bytes: ...

    def by_products(self) -> Mapping[str, bytes]:
        return {}


class Head(Protocol):
    """The start of a file. A large one is put together only when it is needed."""

    def __bytes__(self) -> bytes: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class PlannedFile:
    """A file of the output: `head`, and then the bytes of each of `specs`, which `items` produce."""

    path: str
    head: Head = b""
    items: Sequence[Item] = ()
    specs: Sequence[Spec] = ()
    # For a weights file: the label of the source's weights that it comes from, and its types in words.
    part: str | None = None
    format: str = ""
    # For a file that is not just its specs' bytes, and whose size can only be estimated.
    assembler: Callable[[], Assembler] | None = None
    estimate: int | None = None
    # Its content is known only once that other file is written.
    by_product: "tuple[PlannedFile, str] | None" = None
    # Its head without the metadata that says where the model and its importance matrix come from.
    bare_head: Head | None = None

    @classmethod
    def copy_of(cls, blob: Blob, path: str, part: str | None = None, format: str = "") -> "PlannedFile":
        item = Item(Tensor.of_file(blob))
        return cls(path, b"", (item,), item.specs, part, format)

    @cached_property
    def size(self) -> int:
        return self.estimate or len(self.head) + sum(spec.size for spec in self.specs)


@dataclass(frozen=True, eq=False)
class Output:
    """One target's files."""

    target: str
    loader: str
    description: str
    files: Sequence[PlannedFile]
    # Its names are unique to it, so other outputs can share its folder.
    shares_folder: bool
    # The size of the source weights that it stands for.
    source_size: int
    hints: Hints
    notes: Sequence[str]
    # For GGUF: a hash of the settings and tokenizer that it takes from the source.
    model_keys: str | None = None

    @property
    def items(self) -> Iterator[Item]:
        return (item for file in self.files for item in file.items)

    def bare(self) -> "Output":
        """Gives the output without what only describes it, which never makes it out of date."""
        files = [
            replace(file, head=file.bare_head, bare_head=None) if file.bare_head is not None else file
            for file in self.without_imatrix_file().files
        ]
        return replace(self, files=files)

    def without_imatrix_file(self) -> "Output":
        return replace(self, files=[file for file in self.files if file.format != IMATRIX_FORMAT])


def describe_types(specs: Sequence[Spec]) -> str:
    """Names the element types that hold the bytes, the largest share first."""
    sizes: Counter[str] = Counter()
    for spec in specs:
        sizes[spec.dtype] += spec.size
    ranked = sizes.most_common()
    return " + ".join(dtype for dtype, size in ranked if size * 1000 >= ranked[0][1])


def typical_parts(files: Sequence[PlannedFile]) -> set[str | None]:
    """Names the parts that an output's figures are about. A 16-bit `mmproj` says nothing of a GGUF's type."""
    in_blocks = {file.part for file in files if any(is_in_blocks(spec.dtype) for spec in file.specs)}
    return in_blocks or {file.part for file in files}
