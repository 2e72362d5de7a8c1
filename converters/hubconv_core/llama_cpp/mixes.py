"""The type that llama-quantize gives each tensor of a language model, before fallbacks."""

import re
from collections.abc import Mapping

from hubconv_core.dtypes import gguf_block
from hubconv_core.formats import gguf
from hubconv_core.targets.gguf_types import MIXES
from hubconv_core.tensor import Checkpoint, Spec

_LAYER = re.compile(r"blk\.(\d{1,6})\.")
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
_OUTPUT_PROJECTION = {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}


class LanguageModelMix:
    def __init__(self, checkpoint: Checkpoint, mix: str, *, has_importance: bool) -> None:
        self._mix, self._base, self._has_importance = mix, MIXES[mix].base, has_importance
        self._is_tied = "output.weight" not in checkpoint.tensors
        values = sorted(
            (name for name in checkpoint.tensors if name.endswith(_VALUES)),
            key=lambda name: (_layer(name), name),
        )
        self._value_ranks = {name: rank for rank, name in enumerate(values)}
        architecture, numbers = _architecture_numbers(checkpoint.fields)
        self._layers, self._has_8_experts = numbers.get("block_count", 0), numbers.get("expert_count") == 8
        key_heads = numbers.get("attention.head_count_kv", 0)
        self._queries_per_key = numbers.get("attention.head_count", 0) // key_heads if key_heads else 0
        self._is_70b = self._layers == 80 and (
            architecture == "qwen2" or (architecture == "llama" and self._queries_per_key > 1)
        )

    def type_for(self, tensor: Spec) -> str:
        name, base = tensor.name, self._base
        if base[0] != "Q" or base == "Q8_0":
            return base
        if name == "output.weight" or (
            self._is_tied and name in ("token_embd.weight", "per_layer_token_embd.weight")
        ):
            return "Q8_0" if tensor.shape[-1] % gguf_block(base)[0] else "Q6_K"
        if self._has_8_experts and (name in self._value_ranks or name.endswith("attn_k.weight")):
            return "Q8_0"
        if name in self._value_ranks:
            dtype = self._value_type(self._value_ranks[name])
            return "Q5_K" if self._is_70b and dtype in ("Q3_K", "Q4_K") else dtype
        if name.endswith("attn_output.weight"):
            if self._has_8_experts:
                return "Q5_K" if base in ("Q2_K", "Q3_K", "Q4_K") and self._mix != "q3_k_l" else base
            return _OUTPUT_PROJECTION.get(self._mix, base)
        return self._down_type(_layer(name)) if "ffn_down" in name else base

    def _value_type(self, rank: int) -> str:
        lifted = {
            "q2_k": "Q4_K" if self._queries_per_key >= 4 else "Q3_K",
            "q3_k_m": "Q5_K" if rank < 2 else "Q4_K",
            "q3_k_l": "Q5_K",
        }
        if rank < 4:
            lifted["q4_k_s"] = "Q5_K"
        if _is_sensitive(rank, len(self._value_ranks)):
            lifted |= {"q4_k_m": "Q6_K", "q5_k_m": "Q6_K"}
        return lifted.get(self._mix, self._base)

    def _down_type(self, layer: int) -> str:
        lifted = {
            "q2_k": "Q3_K",
            "q3_k_m": "Q5_K" if layer < self._layers // 16 else "Q4_K",
            "q3_k_l": "Q5_K",
        }
        if layer < self._layers // 8:
            lifted |= {"q4_k_s": "Q5_K", **({"q4_0": "Q4_1", "q5_0": "Q5_1"} if self._has_importance else {})}
        if _is_sensitive(layer, self._layers):
            lifted |= {"q4_k_m": "Q6_K", "q5_k_m": "Q6_K"}
        return lifted.get(self._mix, self._base)


def _layer(name: str) -> int:
    return int(found[1]) if (found := _LAYER.match(name)) else 0


def _is_sensitive(index: int, count: int) -> bool:
    """The first and last eighth, and every third between them."""
    first = count // 8
    return not first <= index < 7 * count // 8 or (index - first) % 3 == 2


def _architecture_numbers(fields: Mapping[str, bytes]) -> tuple[str, dict[str, int]]:
    architecture = gguf.text_of(fields.get("general.architecture", b""))
    prefix = f"{architecture}."
    return architecture, {
        key.removeprefix(prefix): gguf.first_integer(value)
        for key, value in fields.items()
        if key.startswith(prefix)
    }
