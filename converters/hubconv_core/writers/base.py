"""The interface that the planner drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hubconv_core.plan import Item, Output
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.writers.adjustable import Adjustable
from hubconv_core.writers.order import Order

KEPT_BY_USER = "--keep"


@dataclass(frozen=True, slots=True)
class Candidate:
    """A tensor of the output, and whether the loader could take it converted."""

    tensor: Tensor
    # Why it must stay as it is, whatever the user asks.
    obstacle: str | None = None
    # The tensors that it is cut into when it is converted, as fused experts are.
    pieces: Sequence[Tensor] = ()


class Writer(ABC):
    """Plans one target for one loader. It refuses all that headers can rule out, and reads no weights."""

    def __init__(self, order: Order) -> None:
        self.order = order

    @property
    def parts(self) -> list[Part]:
        """Gives the parts that go through the three steps."""
        return self.order.model.primary_parts

    @abstractmethod
    def candidates(self, part: Part) -> Iterable[Candidate]:
        """Lists the part's tensors, and says which may be converted. It is the first step."""

    @abstractmethod
    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        """Gives each tensor its encoder, by the target and by options such as `--keep`."""

    def adjustable(self, part: Part, candidates: Iterable[Candidate]) -> list[Adjustable]:
        """Lists the tensors whose type `--fit` may choose. Only the writers that it serves have this."""
        raise NotImplementedError

    @abstractmethod
    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        """Lays the tensors out as the loader's files. It is the last step."""


NewWriter = Callable[[Order], Writer]
