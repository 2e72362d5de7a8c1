"""Copies and casts. They take every part of a model, and not just its denoiser."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.encoder import Cast
from hubconv_core.globs import Globs
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.tables.schemes import BF16, FP16, FP32, Scheme, Scope
from hubconv_core.tables.targets import PLAIN_COPY, targets_for
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate, NewWriter
from hubconv_core.writers.safetensors import SafetensorsWriter

ALREADY_QUANTIZED = "already quantized"


class CopyWriter(SafetensorsWriter):
    """Stores the tensors that the transforms give, each in its own type."""

    description = "every tensor in its own dtype"

    @property
    def parts(self) -> list[Part]:
        return list(self.order.model.parts)

    def candidates(self, part: Part) -> Iterable[Candidate]:
        return map(Candidate, self.order.tensors(part))

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        return Item(tensor, kept="copied")


class CastWriter(SafetensorsWriter):
    """Casts every floating-point tensor to the target's type."""

    @property
    def description(self) -> str:
        return f"floating-point tensors cast to {self.order.scheme.torch_name}"

    @property
    def parts(self) -> list[Part]:
        return list(self.order.model.parts)

    def candidates(self, part: Part) -> Iterable[Candidate]:
        if _stays_quantized(part):
            return [Candidate(tensor, ALREADY_QUANTIZED) for tensor in self.order.tensors(part)]
        scheme = self.order.scheme
        never_narrowed = Globs(part.family.never_cast)

        def obstacle(tensor: Tensor) -> str | None:
            if tensor.dtype not in FULL_PRECISION:
                return "not floating point"
            if tensor.dtype == scheme.dtype:
                return f"already {scheme.dtype}"
            if scheme is not FP32 and never_narrowed.match(tensor.name, part.match.prefix):
                return "needs its precision"
            return None

        return [Candidate(tensor, obstacle(tensor)) for tensor in self.order.tensors(part)]

    def item_for(self, part: Part, tensor: Tensor) -> Item:
        return Item(tensor, self._cast)

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        if not self._has_dtype_in_config(part):
            return part.config
        return with_dtype(part.config, BF16 if self._would_overflow(part) else self.order.scheme)

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        if self._would_overflow(part) and self._has_dtype_in_config(part):
            return [
                f"{part.config['model_type']} overflows when it computes in fp16, so its config asks for "
                "bf16."
            ]
        return []

    @cached_property
    def _cast(self) -> Cast:
        return Cast(self.order.scheme.dtype)

    def _has_dtype_in_config(self, part: Part) -> bool:
        return part.is_transformers and not _stays_quantized(part)

    def _would_overflow(self, part: Part) -> bool:
        return self.order.scheme is FP16 and part.family.overflows_in_fp16


def _stays_quantized(part: Part) -> bool:
    """Tells whether it is a quantized part beside the model. The model itself was dequantized or refused."""
    return not part.primary and part.sign_of_quantization is not None


def with_dtype(config: Mapping[str, Any], scheme: Scheme) -> dict[str, Any]:
    """Sets the dtype that transformers loads in, for the model and for each sub-model with its own config."""
    updated = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            updated[key] = scheme.torch_name
        elif key.endswith("_config") and isinstance(value, dict):
            updated[key] = with_dtype(value, scheme)
    return updated


# Every loader of plain safetensors reads these.
COPY_AND_CAST_WRITERS: dict[str, NewWriter] = {
    **{target.name: CastWriter for target in targets_for(Scope.ALL_FLOATS)},
    PLAIN_COPY.name: CopyWriter,
}
