"""Gemma 3 and 4."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from gguf import MODEL_ARCH, Keys

from hubconv_core.loaders.llama_cpp.architecture import ModelKeys, role_of
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import TokenizerRules
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant, mapped

# llama.cpp tells Gemma 3 27B, whose attention is scaled differently, by its depth.
_LAYERS_OF_27B = 62
_CAUSAL_FOR_TEXT = (False, "vision")


class _Gemma(LlamaLike):
    defaults = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    assumes = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}

    def keys(self) -> ModelKeys:
        settings = self.settings
        settings.require("use_bidirectional_attention", *_CAUSAL_FOR_TEXT)
        local = settings.section("rope_parameters").section("sliding_attention")
        local.require("rope_type", "default")
        keys = super().keys() | {
            Keys.Attention.SLIDING_WINDOW: settings.count("sliding_window"),
            Keys.Rope.FREQ_BASE_SWA: local.number("rope_theta", settings.number("rope_local_base_freq", 1e4)),
        }
        if "final_logit_softcapping" in settings.values:
            keys[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = settings.number("final_logit_softcapping")
        return keys


class Gemma3(_Gemma):
    kind = MODEL_ARCH.GEMMA3
    defaults = {**_Gemma.defaults, "num_hidden_layers": 26, "sliding_window": 4096}
    assumes = {**_Gemma.assumes, "attn_logit_softcapping": None}

    def stated_rope(self) -> ModelConfig:
        """Lays `rope_scaling` over the settings for full attention, as Gemma 3's config does."""
        newer = self.settings.section("rope_parameters").section("full_attention")
        return self.settings.section("rope_scaling").over(newer.values or {"rope_type": "default"})

    def keys(self) -> ModelKeys:
        period = self.full_attention_period(
            "sliding_attention", self.settings.count("sliding_window_pattern", 6)
        )
        return super().keys() | {Keys.Attention.SLIDING_WINDOW_PATTERN: period}

    def adapt(self, tensor: Tensor) -> Tensor:
        if not (role := role_of(tensor)).endswith("norm"):
            return tensor
        # llama.cpp has no key for the attention's scale, so any other goes into the queries.
        assumed = self.width // self.heads if self.layers == _LAYERS_OF_27B else self.head_size
        ratio = assumed / self.settings.number("query_pre_attn_scalar", 256) if role == "attn_q_norm" else 1
        return mapped(tensor, lambda values: (values + 1) * math.sqrt(ratio))


class Gemma4(_Gemma):
    kind = MODEL_ARCH.GEMMA4
    defaults = {**_Gemma.defaults, "sliding_window": 512}
    rope_types = ("proportional",)
    renames = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    tokenizer_rules = TokenizerRules(has_own_bpe=True)

    @property
    def experts(self) -> int | None:
        return self.stated_experts() if self.settings.values.get("enable_moe_block") else None

    def keys(self) -> ModelKeys:
        settings = self.settings
        size, key_heads = self._full_attention
        self.rope.require("factor", 1)
        return {
            **super().keys(),
            **(self.expert_keys("moe_intermediate_size", "top_k_experts") if self.experts else {}),
            Keys.Attention.SLIDING_WINDOW_PATTERN: self._sliding,
            Keys.Attention.HEAD_COUNT_KV: [
                self.key_heads if slides else key_heads for slides in self._sliding
            ],
            Keys.Attention.SHARED_KV_LAYERS: self._shared_layers,
            Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: settings.count("hidden_size_per_layer_input", 256, least=0),
            **dict.fromkeys(
                (Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH, Keys.Rope.DIMENSION_COUNT), size
            ),
            **dict.fromkeys(
                (
                    Keys.Attention.KEY_LENGTH_SWA,
                    Keys.Attention.VALUE_LENGTH_SWA,
                    Keys.Rope.DIMENSION_COUNT_SWA,
                ),
                self.head_size,
            ),
        }

    def feed_forward_length(self) -> list[int]:
        doubled = self._shared_layers if self.settings.values.get("use_double_wide_mlp") else 0
        size = self.settings.count("intermediate_size", most=1 << 24)
        return [size] * (self.layers - doubled) + [2 * size] * doubled

    def extra_tensors(self) -> Iterator[Tensor]:
        pairs = self._full_attention[0] // 2
        rotated = np.arange(pairs) < int(pairs * self.rope.number("partial_rotary_factor", 1))
        # A frequency is divided by its factor, so a huge one leaves the pair unrotated.
        yield constant("rope_freqs.weight", np.where(rotated, 1, 1e30))

    @cached_property
    def _sliding(self) -> list[bool]:
        return [kind != "full_attention" for kind in self.layer_types("sliding_attention", "full_attention")]

    @cached_property
    def _shared_layers(self) -> int:
        shared = self.settings.count("num_kv_shared_layers", 0, least=0, most=self.layers)
        if shared and self._sliding[:-shared][-2:] != [True, False]:
            raise unsupported("shared keys that do not come from a sliding and then a full layer")
        return shared

    @cached_property
    def _full_attention(self) -> tuple[int, int]:
        """Gives the head size and the number of key heads of the layers with full attention.

        transformers has saved them in two ways.
        """
        settings = self.settings
        if "per_layer_config" not in settings.values:
            heads = self.key_heads
            if settings.values.get("attention_k_eq_v"):
                heads = settings.count("num_global_key_value_heads", self.key_heads)
            return settings.count("global_head_dim", 512, most=4096), heads
        given = {
            number.lstrip("0") or "0": own
            for number, own in settings.section("per_layer_config").values.items()
        }
        layers = [given.get(str(layer)) for layer in range(self.layers)]
        full = next((own for own, slides in zip(layers, self._sliding, strict=True) if not slides), None)
        if layers != [None if slides else full for slides in self._sliding]:
            raise unsupported("this per_layer_config")
        own = ModelConfig(full)
        size = own.count("head_dim", self.head_size, most=4096)
        return size, own.count("num_key_value_heads", self.key_heads)
