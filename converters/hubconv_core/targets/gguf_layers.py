"""Chooses the stored type of each tensor in a GGUF."""

import math
import re
from collections import Counter

from hubconv_core.dtypes import BITS, FULL_PRECISION
from hubconv_core.encoders.gguf import GgufEncoder
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf
from hubconv_core.globs import Globs
from hubconv_core.llama_cpp.imatrix import ImportanceMatrix
from hubconv_core.llama_cpp.mixes import LanguageModelMix
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Part
from hubconv_core.targets.gguf_types import MIXES, fitting
from hubconv_core.targets.job import KEPT_BY_USER, Job
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor

_SMALL_ELEMENTS = 1024
_INTEGERS = ("I8", "I16", "I32", "I64")
_READ_ONLY_AS_F32 = re.compile(
    r"norm|ffn_gate_inp|conv(?!\.(in|out)_proj)|pos_embd|position_embd|token_types|time_mix|altup|laurel|rel_b"
)
_SENSITIVE = "llama.cpp does not quantize it"
_TABLE = re.compile(r"(emb(ed|edding|eddings)?|table|tokens)\.weight$")


class Layers:
    """One file's items, in the order that the engine makes them."""

    def __init__(self, job: Job, part: Part, imatrix: ImportanceMatrix | None) -> None:
        self._part, self._imatrix, self._for_llama_cpp = part, imatrix, job.loader == "llama.cpp"
        self._mix = MIXES[job.target.variant]
        self._language_mix = LanguageModelMix(
            part.checkpoint, job.target.variant, has_importance=bool(imatrix)
        )
        self._overrides = [(Globs([pattern]), dtype) for pattern, dtype in reversed(job.recipe.tensor_types)]
        self._misfits: Counter[str] = Counter()
        self._without_importance: list[str] = []
        ordered = sorted(job.tensors(part), key=lambda pair: pair[0].position)
        self.items = [self._item(tensor, keep) for tensor, keep in ordered]

    @property
    def notes(self) -> list[str]:
        notes = [
            f"{count:,} tensors have rows that are not whole blocks, and fell back to {dtype}."
            for dtype, count in self._misfits.items()
        ]
        if self._imatrix and self._without_importance:
            notes.append(
                f"{self._imatrix.name} has nothing for {some_of(self._without_importance)}, which got the "
                "plain fit."
            )
        return notes

    def _item(self, tensor: Tensor, keep: bool) -> Item:
        if tensor.dtype not in FULL_PRECISION:
            if tensor.dtype not in _INTEGERS:
                raise HubconvError(
                    f"GGUF has no type for {tensor.name} ({tensor.dtype}).",
                    Phrase("Leave it out with --exclude."),
                )
            return Item(tensor, GgufEncoder(tensor.dtype), "not floating point")
        reason = self._reason_to_keep(tensor)
        is_weight = (
            not self._for_llama_cpp
            and len(tensor.shape) > 1
            and tensor.name.endswith("weight")
            and tensor.count > _SMALL_ELEMENTS
        )
        # Whatever --tensor-type says, a loader unpacks only the matrices that it multiplies by.
        is_linear = reason == _SENSITIVE or (
            is_weight and len(tensor.shape) == 2 and not _TABLE.search(tensor.name)
        )
        may_narrow = is_linear or (is_weight and len(tensor.shape) < 5)
        if keep:
            dtype = _type_as_it_is(tensor, is_unpacked=reason is None or is_linear, may_narrow=may_narrow)
            return Item(tensor, GgufEncoder(dtype), KEPT_BY_USER)
        chosen = next((dtype for globs, dtype in self._overrides if globs.match(tensor.name)), None)
        if reason is None or (chosen and is_linear):
            return Item(tensor, self._encoder(tensor, chosen or self._type_in_mix(tensor)))
        narrows = may_narrow and (chosen or self._mix.base) not in ("F32", "BF16")
        return Item(tensor, GgufEncoder("F16" if narrows else "F32"), reason)

    def _type_in_mix(self, tensor: Tensor) -> str:
        if not self._for_llama_cpp:
            return self._mix.type_for(tensor.name)
        return (
            self._mix.base
            if self._part.role in ("mmproj", "vocoder")
            else self._language_mix.type_for(tensor)
        )

    def _encoder(self, tensor: Tensor, wanted: str) -> GgufEncoder:
        if (dtype := fitting(wanted, tensor.shape[-1])) != wanted:
            self._misfits[dtype] += 1
        importance = self._imatrix.for_tensor(tensor) if self._imatrix else None
        if not importance and dtype[0] == "Q" and tensor.name.startswith("blk."):
            self._without_importance.append(tensor.name)
        return GgufEncoder(dtype, importance)

    def _reason_to_keep(self, tensor: Tensor) -> str | None:
        if math.prod(tensor.shape[:-1]) < 2 or not tensor.count or ".bias" in tensor.name:
            return "bias, norm or other vector"
        if tensor.shape[-1] > MAX_ROW_ELEMENTS:
            return "rows too long"
        if not self._for_llama_cpp:
            is_small = tensor.count <= _SMALL_ELEMENTS
            return "small matrix" if is_small else self._part.match.family.reason_to_keep(tensor, "")
        if self._part.role == "vocoder":
            return None
        is_plain = (
            tensor.name.endswith("weight")
            and len(tensor.shape) < 4
            and not _READ_ONLY_AS_F32.search(tensor.name)
        )
        # Where the maker of a GGUF chose F32 among narrower types, the runtime needs it.
        file_type = self._part.weights.checkpoint.fields.get("general.file_type", gguf.field(0))
        if not is_plain or (tensor.read_dtype == "F32" and gguf.first_integer(file_type)):
            return "read only as F32"
        return _SENSITIVE if tensor.name == "per_layer_model_proj.weight" else None


def _type_as_it_is(tensor: Tensor, *, is_unpacked: bool, may_narrow: bool) -> str:
    """For `--keep`: the tensor's own type if the loader reads it there, and else F32, which is exact."""
    is_in_blocks = tensor.read_dtype not in BITS
    own = tensor.read_dtype if is_in_blocks else tensor.dtype
    if is_unpacked and own != "F64":
        return own
    return "F16" if may_narrow and own == "F16" else "F32"
