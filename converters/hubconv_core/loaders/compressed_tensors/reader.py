"""What each loader of compressed-tensors must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.compressed_tensors.forms import Form
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tensor import Spec


@dataclass(frozen=True)
class Draft:
    """A planned output, for a loader to judge."""

    part: Part
    items: Sequence[Item]
    form: Form


class Reader(ABC):
    """One loader's rules. They shape its own outputs, and judge those that were made for the other."""

    # Its name in the table of loaders, and in a sentence.
    loader: ClassVar[str]
    title: ClassVar[str]

    @abstractmethod
    def refusals(self, draft: Draft) -> Iterator[HubconvError]:
        """Yields each reason why it would fail on this output, or compute wrongly with it."""

    def knows(self, part: Part) -> bool:
        """Tells whether it has code for this model at all. If not, nobody expects it to read an output."""
        return True

    def fused_group(self, part: Part, weight_name: str) -> str | None:
        """Gives a label that is the same for all the weights that it needs in one form, with one scale."""
        return None

    def misfit(self, part: Part, form: Form, weight: Spec) -> str | None:
        """Says why it cannot compute with this weight quantized, although the format could hold it."""
        return None

    def reads_overall_scale(self, part: Part, weight: Spec) -> bool:
        """Tells whether it applies NVFP4's overall scale to this weight."""
        return True

    def needs_unpacked_weights(self, part: Part) -> bool:
        """Tells whether its code for this model reads a layer's `weight` itself."""
        return False

    def needs_packed_weights(self, part: Part, weights: Iterable[Spec]) -> bool:
        """Tells whether it reads some of these weights as integers only if they are packed."""
        return False

    def further_ignored(self, part: Part, items: Sequence[Item], ignored: Sequence[str]) -> list[str]:
        """Gives entries of `ignore` for the kept layers that `ignored` misses under its names for them."""
        return []

    def completed(self, draft: Draft, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Gives config.json with whatever else it needs there."""
        return config

    def notes(self, draft: Draft) -> list[str]:
        return []
