"""What most decoders share with Llama: its names, RMS norms, rope, and a gated feed-forward in every block.

The keys and tensor changes in this package follow convert_hf_to_gguf.py and src/llama-model.cpp of
llama.cpp b9222.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Architecture, ModelKeys, check_length
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig, invalid, unsupported
from hubconv_core.tensor import MAX_EXPERTS, MAX_ROW_ELEMENTS, Tensor
from hubconv_core.tensor_views import joined


class LlamaLike(Architecture):
    body = "model"
    embedding = "embed_tokens"
    blocks = "layers"
    head = "lm_head"
    assumes: ClassVar[Mapping[str, object]] = {"hidden_act": "silu", "attention_bias": False}
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        settings = self.settings
        self._layers = settings.count("num_hidden_layers", most=MAX_LAYERS)
        self.width = settings.count("hidden_size", most=MAX_ROW_ELEMENTS)
        self.heads = settings.count("num_attention_heads", most=4096)
        self.key_heads = settings.count("num_key_value_heads", self.heads, most=4096)
        self.head_size = settings.count("head_dim", self.width // self.heads, least=2, most=4096)
        if self.head_size % 2:
            raise invalid("head_dim")

    @property
    def layers(self) -> int:
        return self._layers

    @property
    def experts(self) -> int | None:
        """Gives the number of experts in each block, or None for a dense model."""
        return None

    def block_tensors(self) -> Iterable[str]:
        ending = "_exps.weight" if self.experts else ".weight"
        return ["attn_norm.weight", *(f"ffn_{role}{ending}" for role in ("gate", "up", "down"))]

    def check_shapes(self, tensors: Mapping[str, Tensor]) -> None:
        check_length(tensors["token_embd.weight"], -1, self.width)
        if experts := self.experts:
            for name, tensor in tensors.items():
                if name.endswith("_exps.weight"):
                    check_length(tensor, 0, experts)

    def split(self, name: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Parts each expert's gate from its up projection, where all are saved as one tensor."""
        module, found, _ = name.partition("experts.gate_up_proj")
        if not found or len(tensor.shape) != 3 or not 0 < tensor.shape[0] <= MAX_EXPERTS:
            return [(name, tensor)]
        experts, rows, columns = tensor.shape
        size = rows // 2 * columns
        halves = [(tensor, range(number * size, (number + 1) * size)) for number in range(2 * experts)]
        shape = (experts, rows // 2, columns)
        return [
            (f"{module}experts.gate_proj", joined(name, shape, halves[0::2])),
            (f"{module}experts.up_proj", joined(name, shape, halves[1::2])),
        ]

    def keys(self) -> ModelKeys:
        settings = self.settings
        return {
            Keys.LLM.BLOCK_COUNT: self.layers,
            Keys.LLM.CONTEXT_LENGTH: settings.count("max_position_embeddings"),
            Keys.LLM.EMBEDDING_LENGTH: self.width,
            Keys.LLM.FEED_FORWARD_LENGTH: self.feed_forward_length(),
            Keys.Attention.HEAD_COUNT: self.heads,
            Keys.Attention.HEAD_COUNT_KV: self.key_heads,
            Keys.Attention.KEY_LENGTH: self.head_size,
            Keys.Attention.VALUE_LENGTH: self.head_size,
            Keys.Attention.LAYERNORM_RMS_EPS: settings.number("rms_norm_eps", 1e-6),
            **self._rope_keys(),
        }

    def feed_forward_length(self) -> int | list[int]:
        return self.settings.count("intermediate_size")

    @cached_property
    def rope(self) -> ModelConfig:
        """Gives the rope settings of the layers with full attention, from a config of transformers 4 or 5."""
        given = self.stated_rope()
        stated = self.settings.values
        defaults = {"rope_type": given.values.get("type", "default"), "rope_theta": 1e4}
        defaults |= {key: stated[key] for key in stated.keys() & {"rope_theta", "partial_rotary_factor"}}
        # This one alone wins over the rope's own.
        overriding = {key: stated[key] for key in stated.keys() & {"original_max_position_embeddings"}}
        return ModelConfig({**defaults, **given.values, **overriding})

    def stated_rope(self) -> ModelConfig:
        """Gives the block that transformers reads. The older `rope_scaling` replaces all of the newer one."""
        older = self.settings.section("rope_scaling")
        newer = self.settings.section("rope_parameters")
        theta = older.values.get("rope_theta", self.settings.values.get("rope_theta", 1e4))
        if older.values and newer.values.get("rope_theta", theta) != theta:
            self.notes.append(
                "config.json has a rope_scaling, so transformers ignores its rope_parameters and the "
                "rope_theta in them. So does this file. To keep that theta, move the scaling into "
                "rope_parameters."
            )
        given = older if older.values else newer
        return given.section("full_attention") if "full_attention" in given.values else given

    def _rope_keys(self) -> ModelKeys:
        rope = self.rope
        rope.require("rope_type", *self.rope_types)
        keys: ModelKeys = {Keys.Rope.FREQ_BASE: rope.number("rope_theta")}
        if (kind := rope.values["rope_type"]) in ("linear", "yarn"):
            keys |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: rope.number("factor")}
        if kind == "yarn":
            keys |= self._yarn_keys()
        return keys

    def _yarn_keys(self) -> ModelKeys:
        rope = self.rope
        for key, value in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            rope.require(key, value)

        def magnitude(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(rope.number("factor"), 1))

        wanted = magnitude(1)
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            wanted = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
        original = rope.count(
            "original_max_position_embeddings", self.settings.count("max_position_embeddings")
        )
        return {
            Keys.Rope.SCALING_ORIG_CTX_LEN: original,
            # llama.cpp applies the usual magnitude by itself.
            Keys.Rope.SCALING_ATTN_FACTOR: rope.number("attention_factor", wanted) / magnitude(1),
        }

    def layer_types(self, *known: str, default: Sequence[str] | None = None) -> list[str]:
        types = self.settings.values.get("layer_types", default)
        if not isinstance(types, list) or len(types) != self.layers or any(t not in known for t in types):
            raise invalid("layer_types")
        return types

    def full_attention_period(self, other: str, usual: int) -> int:
        """Finds the N for which every Nth layer has full attention.

        llama.cpp can express no other pattern.
        """

        def pattern(period: int) -> list[str]:
            return [other if layer % period else "full_attention" for layer in range(1, self.layers + 1)]

        types = self.layer_types(other, "full_attention", default=pattern(usual))
        for period in (usual, *range(1, self.layers + 2)):
            if pattern(period) == types:
                return period
        raise unsupported("layer_types that follow no fixed period")

    def note_ignored_window(self) -> None:
        settings = self.settings
        if "sliding_window" not in settings.values:
            return
        window = settings.count("sliding_window")
        if window < settings.count("max_position_embeddings"):
            self.notes.append(
                f"llama.cpp has no sliding window for this architecture, so beyond {window:,} tokens its "
                "results differ from the original's."
            )

    def stated_experts(self) -> int:
        return self.settings.count(
            "num_experts" if "num_experts" in self.settings.values else "num_local_experts"
        )

    def expert_keys(self, size_key: str, used_key: str = "num_experts_per_tok") -> ModelKeys:
        return {
            Keys.LLM.EXPERT_COUNT: self.stated_experts(),
            Keys.LLM.EXPERT_USED_COUNT: self.settings.count(used_key),
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: self.settings.count(size_key),
        }
