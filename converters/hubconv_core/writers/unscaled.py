"""FP8 with no scales, for loaders that only cast it back."""

from collections.abc import Iterable

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.encoder import Encoder
from hubconv_core.models.layer_choice import FUSED_EXPERTS
from hubconv_core.plan import Item
from hubconv_core.schemes.fp8 import UnscaledFp8
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import FP8, FP8_E5M2, FP8_PLAIN
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate, NewWriter
from hubconv_core.writers.linear import LinearWriter
from hubconv_core.writers.safetensors import SafetensorsWriter

_SMALLEST_TENSOR = 1024


class UnscaledLinearWriter(LinearWriter):
    """Casts the Linear weights that the family lists."""

    @property
    def weights_description(self) -> str:
        return f"{self.order.scheme.torch_name}, with no scales"

    def candidates(self, part: Part) -> Iterable[Candidate]:
        for candidate in super().candidates(part):
            # diffusers casts any tensor back as it loads, and these need no scale here.
            is_castable = part.denoiser_fit and candidate.obstacle == FUSED_EXPERTS
            yield Candidate(candidate.tensor) if is_castable else candidate

    def encoder_for(self, part: Part, weight: Tensor) -> Encoder:
        return UnscaledFp8(self.order.scheme.dtype)


class LargeTensorWriter(SafetensorsWriter):
    """Casts by one rule for every model, that of JoyAI-Image's convert_to_fp8.py."""

    description = "unscaled float8_e4m3fn for every tensor with 2+ dimensions and 1024+ elements"

    def candidates(self, part: Part) -> Iterable[Candidate]:
        return (Candidate(tensor, _obstacle(tensor)) for tensor in self.order.tensors(part))

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        return Item(tensor, UnscaledFp8(self.order.scheme.dtype))


def _obstacle(tensor: Tensor) -> str | None:
    if tensor.dtype not in FULL_PRECISION:
        return "not floating point"
    if len(tensor.shape) < 2 or tensor.count < _SMALLEST_TENSOR:
        return f"under 2 dimensions or {_SMALLEST_TENSOR} elements"
    return None


UNSCALED_FP8_WRITERS: dict[str, NewWriter] = {
    FP8.name: UnscaledLinearWriter,
    FP8_E5M2.name: UnscaledLinearWriter,
    FP8_PLAIN.name: LargeTensorWriter,
}
