"""The type that llama-quantize gives each tensor, by src/llama-quant.cpp of llama.cpp f5e6915."""

import re
from collections import Counter
from enum import Enum
from functools import cached_property

from gguf import Keys, LlamaFileType

from hubconv_core.formats import gguf
from hubconv_core.source.model import Part
from hubconv_core.tables.gguf_architectures import EVERYWHERE, EXCEPTIONS, WIDE_UNLESS_QUANTIZED, Exceptions
from hubconv_core.tables.mixes import VALUE_LIFTS_AT_70B, LanguageModelLifts, Lifts, Mix, Position
from hubconv_core.tables.schemes import FP32, MXFP4, Q8_0, Scheme
from hubconv_core.tensor import Tensor
from hubconv_core.writers.gguf_types import LayerRules, Narrowest

_LAYER = re.compile(r"blk\.(\d{1,6})\.")
_EXPERTS = re.compile(r"_(ch)?exps\.")
_HEAD = "output.weight"
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_SENSITIVE = "llama.cpp does not quantize it"


class _Role(Enum):
    """A matrix has the first role whose pattern is in its name."""

    VALUE = r"attn_(v|qkv|qkv_gate|kv_b)\.weight"
    KEY = r"attn_k\.weight"
    QUERY = r"attn_q\.weight"
    OUTPUT = r"attn_output\.weight"
    UP = "ffn_up"
    GATE = "ffn_gate"
    DOWN = "ffn_down"
    OTHER = ""


class UniformRules(LayerRules):
    """Gives every matrix that llama.cpp can unpack the mix's base scheme."""

    def __init__(self, part: Part, mix: Mix, *, quantizes_every_matrix: bool = False) -> None:
        self.mix = mix
        self._quantizes_every_matrix = quantizes_every_matrix
        self._architecture = gguf.text_of(part.checkpoint.fields.get(Keys.General.ARCHITECTURE, b""))
        self._exceptions = EXCEPTIONS.get(self._architecture, Exceptions())
        file_type = part.weights.checkpoint.fields.get(Keys.General.FILE_TYPE)
        self._source_is_narrow = (
            file_type is not None and gguf.first_integer(file_type) != LlamaFileType.ALL_F32
        )

    def obstacle(self, matrix: Tensor) -> str | None:
        if self._quantizes_every_matrix:
            return None
        name = matrix.name
        is_plain = name.endswith("weight") and len(matrix.shape) < 4
        # Where the maker of a GGUF chose F32 among narrower types, the runtime needs it.
        was_kept_wide = self._source_is_narrow and matrix.read_dtype == FP32.dtype
        if name.endswith(WIDE_UNLESS_QUANTIZED):
            was_kept_wide = not self.mix.base.quantizes
        if not is_plain or was_kept_wide or _has_any(name, (*EVERYWHERE.wide, *self._exceptions.wide)):
            return "read only as F32"
        return _SENSITIVE if _has_any(name, (*EVERYWHERE.sensitive, *self._exceptions.sensitive)) else None

    def narrowest(self, tensor: Tensor, obstacle: str) -> Narrowest:
        return Narrowest.BLOCKS if obstacle == _SENSITIVE else Narrowest.F32

    def scheme_for(self, matrix: Tensor) -> Scheme:
        if self.mix.beside_experts and not _EXPERTS.search(matrix.name):
            return self.mix.beside_experts
        return self.mix.base


class LanguageModelRules(UniformRules):
    """Lifts the sensitive matrices of a language model to the mix's finer schemes."""

    def __init__(self, part: Part, mix: Mix, *, has_importance: bool) -> None:
        super().__init__(part, mix)

        def number(key: str) -> int:
            stored = part.checkpoint.fields.get(key.format(arch=self._architecture))
            return gguf.first_integer(stored) if stored else 0

        self._tensors = part.checkpoint.tensors
        self._has_importance = has_importance
        self._lifts = self._exceptions.lifts.get(mix.name, mix.language_model)
        self._layers = number(Keys.LLM.BLOCK_COUNT)
        self._draft_layers = number(Keys.LLM.NEXTN_PREDICT_LAYERS)
        self._experts = number(Keys.LLM.EXPERT_COUNT)
        key_heads = number(Keys.Attention.HEAD_COUNT_KV)
        self._queries_per_key = number(Keys.Attention.HEAD_COUNT) // key_heads if key_heads else 0
        self._is_70b = (
            self._layers == self._exceptions.layers_at_70b
            and self._queries_per_key >= self._exceptions.queries_per_key_at_70b
        )

    def scheme_for(self, matrix: Tensor) -> Scheme:
        name = matrix.name
        base = self.mix.base
        lifts = self._lifts
        if lifts is None:
            return super().scheme_for(matrix)
        if _has_any(name, self._exceptions.eight_bit):
            return Q8_0
        if name == _HEAD or (name in _EMBEDDINGS and _HEAD not in self._tensors):
            return Q8_0 if matrix.shape[-1] % base.block else lifts.head
        if name in _EMBEDDINGS:
            return lifts.embedding or base
        return self._by_role(name, lifts) or base

    def scheme_to_keep(self, matrix: Tensor) -> Scheme | None:
        # Such experts were trained in MXFP4. A wider type would add only size, and another one error too.
        is_expert = _EXPERTS.search(matrix.name) and not matrix.shape[-1] % MXFP4.block
        if is_expert and self.mix.base is not FP32 and matrix.is_decoded_from(MXFP4.dtype):
            return MXFP4
        return None

    def is_adjustable(self, matrix: Tensor) -> bool:
        return super().is_adjustable(matrix) and not _has_any(matrix.name, self._exceptions.eight_bit)

    def uses_of(self, matrix: Tensor) -> list[str]:
        is_head_too = matrix.name == _EMBEDDINGS[0] and _HEAD not in self._tensors
        return [matrix.name, _HEAD] if is_head_too else [matrix.name]

    def needs_importance(self, matrix: Tensor) -> bool:
        return matrix.name not in (_HEAD, *_EMBEDDINGS)

    def is_measured(self, matrix: Tensor) -> bool:
        # llama-imatrix does not run the last layers if they only draft further tokens.
        layer = self.layer_of(matrix.name)
        return layer >= 0 and (not self._draft_layers or layer < self._layers - self._draft_layers)

    def layer_of(self, name: str) -> int:
        """Gives -1 for a tensor outside `blk`. llama-quantize sorts those by name, as it does T5's layers."""
        return int(found[1]) if (found := _LAYER.match(name)) else -1

    def _by_role(self, name: str, lifts: LanguageModelLifts) -> Scheme | None:
        has_8_experts = self._experts == 8
        match _role_of(name):
            case _Role.VALUE | _Role.KEY if has_8_experts:
                return lifts.key_and_value_with_8_experts
            case _Role.VALUE:
                scheme = self._lifted(lifts.value, self._ranks[name], self._value_count) or self.mix.base
                is_lifted_again = self._is_70b and lifts.lifts_values_at_70b
                return VALUE_LIFTS_AT_70B.get(scheme, scheme) if is_lifted_again else scheme
            case _Role.KEY | _Role.QUERY:
                return lifts.query_and_key
            case _Role.OUTPUT:
                return lifts.output_with_8_experts if has_8_experts else lifts.output
            case _Role.UP | _Role.GATE:
                return self._lifted(lifts.gate_and_up, self._index_of(name, lifts), self._layers)
            case _Role.DOWN:
                return self._lifted(lifts.down, self._index_of(name, lifts), self._layers)
        return None

    def _index_of(self, name: str, lifts: LanguageModelLifts) -> int:
        if self._experts > 1 and lifts.places_experts_by_layer:
            return self.layer_of(name)
        return self._ranks[name]

    def _lifted(self, lifts: Lifts, index: int, count: int) -> Scheme | None:
        position = Position(index, count, self._queries_per_key, self._experts, self._has_importance)
        return next((scheme for scheme, applies in lifts if applies(position)), None)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """Counts, for each tensor, the quantized matrices of its role that come before it."""
        counts: Counter[_Role] = Counter()
        ranks = {}
        for name in sorted(self._tensors, key=lambda name: (self.layer_of(name), name)):
            role = _role_of(name)
            ranks[name] = counts[role]
            tensor = self._tensors[name]
            if role is not _Role.OTHER and len(tensor.shape) > 1 and not self.obstacle(tensor):
                counts[role] += 1
        return ranks

    @cached_property
    def _value_count(self) -> int:
        return sum(_role_of(name) is _Role.VALUE for name in self._tensors)


_ROLE_PATTERNS = {role: re.compile(role.value) for role in _Role}


def _role_of(name: str) -> _Role:
    return next(role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(name))


def _has_any(name: str, patterns: tuple[str, ...]) -> bool:
    return bool(patterns) and re.search("|".join(patterns), name) is not None
