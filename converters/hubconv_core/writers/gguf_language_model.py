"""The type that llama-quantize gives each tensor, by src/llama-quant.cpp of llama.cpp b9222."""

import math
import re

from gguf import Keys, LlamaFileType

from hubconv_core.formats import gguf
from hubconv_core.source.model import Part
from hubconv_core.tables.mixes import VALUE_LIFTS_AT_70B, Lifts, Mix, Position
from hubconv_core.tables.schemes import FP32, Q8_0, Scheme
from hubconv_core.tensor import Tensor
from hubconv_core.writers.gguf_types import LayerRules, Narrowest

# Text encoders for ComfyUI have the other two.
_LAYER = re.compile(r"(?:blk|enc\.blk|model\.language_model\.layers)\.(\d{1,6})\.")
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_READ_ONLY_AS_F32 = re.compile(
    r"norm|ffn_gate_inp|conv(?!\.(in|out)_proj)|pos_embd|position_embd|token_types|time_mix|altup|laurel|rel_b"
)
# llama.cpp can read these quantized, but llama-quantize leaves them alone.
_SENSITIVE_TENSORS = ("per_layer_model_proj.weight",)
_SENSITIVE = "llama.cpp does not quantize it"
# llama.cpp takes a model for one of 70B parameters if it has 80 layers, one of these architectures, and at
# least this many queries for each key.
_LAYERS_AT_70B = 80
_QUERIES_PER_KEY_AT_70B = {"qwen2": 0, "llama": 2}


class UniformRules(LayerRules):
    """Gives every matrix that llama.cpp can unpack the mix's base scheme."""

    def __init__(self, part: Part, mix: Mix, *, quantizes_every_matrix: bool = False) -> None:
        self.mix = mix
        self._quantizes_every_matrix = quantizes_every_matrix
        file_type = part.weights.checkpoint.fields.get(Keys.General.FILE_TYPE)
        self._source_is_narrow = (
            file_type is not None and gguf.first_integer(file_type) != LlamaFileType.ALL_F32
        )

    def obstacle(self, matrix: Tensor) -> str | None:
        if self._quantizes_every_matrix:
            return None
        is_plain = matrix.name.endswith("weight") and len(matrix.shape) < 4
        # Where the maker of a GGUF chose F32 among narrower types, the runtime needs it.
        was_kept_wide = self._source_is_narrow and matrix.read_dtype == FP32.dtype
        if not is_plain or was_kept_wide or _READ_ONLY_AS_F32.search(matrix.name):
            return "read only as F32"
        return _SENSITIVE if matrix.name in _SENSITIVE_TENSORS else None

    def narrowest(self, tensor: Tensor, obstacle: str) -> Narrowest:
        return Narrowest.BLOCKS if obstacle == _SENSITIVE else Narrowest.F32

    def scheme_for(self, matrix: Tensor) -> Scheme:
        return self.mix.base


class LanguageModelRules(UniformRules):
    """Lifts the sensitive matrices of a language model to the mix's finer schemes."""

    def __init__(self, part: Part, mix: Mix, *, has_importance: bool) -> None:
        super().__init__(part, mix)
        tensors = part.checkpoint.tensors
        fields = part.checkpoint.fields
        architecture = gguf.text_of(fields.get(Keys.General.ARCHITECTURE, b""))

        def number(key: str) -> int:
            stored = fields.get(key.format(arch=architecture))
            return gguf.first_integer(stored) if stored else 0

        self._has_importance = has_importance
        self._is_tied = "output.weight" not in tensors
        values = sorted(
            (name for name in tensors if name.endswith(_VALUES)), key=lambda name: (_layer(name), name)
        )
        self._value_ranks = {name: rank for rank, name in enumerate(values)}
        self._layers = number(Keys.LLM.BLOCK_COUNT)
        self._has_8_experts = number(Keys.LLM.EXPERT_COUNT) == 8
        key_heads = number(Keys.Attention.HEAD_COUNT_KV)
        self._queries_per_key = number(Keys.Attention.HEAD_COUNT) // key_heads if key_heads else 0
        least_queries = _QUERIES_PER_KEY_AT_70B.get(architecture, math.inf)
        self._is_70b = self._layers == _LAYERS_AT_70B and self._queries_per_key >= least_queries

    def scheme_for(self, matrix: Tensor) -> Scheme:
        name = matrix.name
        base = self.mix.base
        lifts = self.mix.language_model
        if lifts is None:
            return base
        if name == "output.weight" or (self._is_tied and name in _EMBEDDINGS):
            return Q8_0 if matrix.shape[-1] % base.block else lifts.head
        if self._has_8_experts and (name in self._value_ranks or name.endswith("attn_k.weight")):
            return Q8_0
        if name in self._value_ranks:
            scheme = self._lifted(lifts.value, self._value_ranks[name], len(self._value_ranks))
            return VALUE_LIFTS_AT_70B.get(scheme, scheme) if self._is_70b else scheme
        if name.endswith("attn_output.weight"):
            return (lifts.output_with_8_experts if self._has_8_experts else lifts.output) or base
        if "ffn_down" in name:
            return self._lifted(lifts.down, _layer(name), self._layers)
        return base

    def _lifted(self, lifts: Lifts, index: int, count: int) -> Scheme:
        position = Position(index, count, self._queries_per_key, self._has_importance)
        return next((scheme for scheme, applies in lifts if applies(position)), self.mix.base)


def _layer(name: str) -> int:
    return int(found[1]) if (found := _LAYER.match(name)) else 0
