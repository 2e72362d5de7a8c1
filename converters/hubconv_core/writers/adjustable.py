"""What a writer tells `--fit` about a tensor whose type is open, and what it is told in return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hubconv_core.encoder import Encoder
from hubconv_core.formats.imatrix import Importance
from hubconv_core.tensor import Tensor

# The encoders of one part's adjustable tensors, by the tensors' names.
Chosen = Mapping[str, Encoder]


@dataclass(frozen=True, eq=False)
class Adjustable:
    tensor: Tensor
    encoders: Sequence[Encoder]
    # The KL that a relative squared error of 1 would cost. It is 0 if that was not measured.
    sensitivity: float = 0.0
    # How much the error in each column counts.
    column_weights: Importance | None = None
    # How often the output stores it.
    copies: int = 1

    @cached_property
    def sizes(self) -> list[int]:
        return [self.size_with(encoder) for encoder in self.encoders]

    def size_with(self, encoder: Encoder) -> int:
        return self.copies * sum(spec.size for spec in encoder.specs(self.tensor))
