"""Gemma 3n and 4, which give each layer an embedding of its own, and share keys between layers."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np
from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import OwnNames
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.gemma import (
    GEMMA3_BLOCK,
    GEMMA3_DEFAULTS,
    GEMMA_ASSUMES,
)
from hubconv_core.loaders.llama_cpp.architectures.llama_like import (
    EXPERTS,
    SLIDING,
    WithTwoRopes,
    restored_layer_types,
)
from hubconv_core.loaders.llama_cpp.changes import check_length
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.name_table import weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Settings, StoredModel
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import MAX_TOKENS, TokenizerRules
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import constant, some_rows, stacked

_PER_LAYER_EMBEDDING = weights(
    {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    }
)
_PER_LAYER_INPUT = weights(
    {
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    }
)
_ALTERNATING_UPDATES = {
    "altup.correct_output_scale": "altup_correct_scale.weight",
    **weights(
        {
            "altup.correction_coefs": "altup_correct_coef",
            "altup.prediction_coefs": "altup_predict_coef",
            "altup.modality_router": "altup_router",
            "altup.router_norm": "altup_router_norm",
            "laurel.linear_left": "laurel_l",
            "laurel.linear_right": "laurel_r",
            "laurel.post_laurel_norm": "laurel_post_norm",
        }
    ),
}
_EXPERTS = {
    **names.FUSED_EXPERTS,
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **weights(
        {
            "router.proj": "ffn_gate_inp",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        }
    ),
}
_USUAL_SOFTCAPPING = 30.0
# Gemma 3n's graph in llama.cpp has these built in.
_LAYERS_WITH_OWN_KEYS = 20
_SPARSE_LAYERS = 10
_SPARSITY = 0.95


class Gemma3n(WithTwoRopes):
    kind = "gemma3n"
    outer_names = {
        **names.EMBEDDING_AND_NORM,
        **_PER_LAYER_EMBEDDING,
        **weights({"altup_projections.*": "altup_proj", "altup_unembed_projections.*": "altup_unembd_proj"}),
    }
    block_names = GEMMA3_BLOCK | _PER_LAYER_INPUT | _ALTERNATING_UPDATES
    defaults = {
        **GEMMA3_DEFAULTS,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "num_kv_shared_layers": 15,
        "final_logit_softcapping": _USUAL_SOFTCAPPING,
    }
    assumes = {
        **GEMMA_ASSUMES,
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
        "altup_num_inputs": 4,
        "altup_active_idx": 0,
        "altup_correct_scale": True,
    }
    ignored_keys = (
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING,
        Keys.LLM.ALTUP_ACTIVE_IDX,
        Keys.LLM.ALTUP_NUM_INPUTS,
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP,
        Keys.LLM.ACTIVATION_SPARSITY_SCALE,
        Keys.Attention.SHARED_KV_LAYERS,
    )
    window_period = 5

    def keys(self) -> ModelKeys:
        settings = self.settings
        if settings.values.get("final_logit_softcapping") != _USUAL_SOFTCAPPING:
            raise unsupported("this final_logit_softcapping")
        settings.require("num_kv_shared_layers", max(self.layers - _LAYERS_WITH_OWN_KEYS, 0))
        settings.require("activation_sparsity_pattern", _sparsity_pattern(self.layers))
        keys = super().keys()
        if keys[Keys.Attention.SLIDING_WINDOW_PATTERN] != self.window_period:
            raise unsupported("full attention in other layers than every fifth")
        return keys

    def feed_forward_length(self) -> int | list[int]:
        if isinstance(self.settings.values.get("intermediate_size"), list):
            sizes = self.settings.counts("intermediate_size")
            if len(set(sizes)) != 1:
                raise unsupported("an intermediate_size that differs between layers")
            return sizes[0]
        return super().feed_forward_length()

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        layers = settings["num_hidden_layers"]
        return settings | {
            "num_kv_shared_layers": max(layers - _LAYERS_WITH_OWN_KEYS, 0),
            "activation_sparsity_pattern": _sparsity_pattern(layers),
            "vocab_size_per_layer_input": stored.tensors["per_layer_token_embd.weight"].shape[0],
        }

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        prepared = _with_a_row_for_each_token(tensors)
        # llama.cpp wants these in every layer, though it does not use them where keys are shared.
        for layer in range(_LAYERS_WITH_OWN_KEYS, self.layers):
            for module in ("k_proj", "v_proj", "k_norm"):
                if first := tensors.get(f"layers.0.self_attn.{module}.weight"):
                    prepared.setdefault(f"layers.{layer}.self_attn.{module}.weight", first)
        return prepared


def _with_a_row_for_each_token(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the embedding for each layer as many rows as the first has, which llama.cpp insists on."""
    name = "embed_tokens_per_layer.weight"
    table = tensors.get(name)
    embedding = tensors.get("embed_tokens.weight")
    if not table or not embedding or len(table.shape) != 2 or len(embedding.shape) != 2:
        return dict(tensors)
    rows = embedding.shape[0]
    lacking = rows - table.shape[0]
    if lacking < 0:
        table = some_rows(table.name, table, range(rows))
    elif 0 < lacking < min(table.shape[0], MAX_TOKENS):
        # transformers takes the first row for the tokens of pictures and sound.
        table = stacked(table.name, [table, *[some_rows(table.name, table, range(1))] * lacking])
    check_length(table, 0, rows)
    return {**tensors, name: table}


def _sparsity_pattern(layers: int) -> list[float]:
    return [_SPARSITY if layer < _SPARSE_LAYERS else 0.0 for layer in range(layers)]


class Gemma4(WithTwoRopes):
    kind = "gemma4"
    outer_names = names.EMBEDDING_AND_NORM | _PER_LAYER_EMBEDDING
    block_names = GEMMA3_BLOCK | _PER_LAYER_INPUT | _EXPERTS | {"layer_scalar": "layer_output_scale.weight"}
    own_setting_names: ClassVar[OwnNames] = {"num_experts_per_tok": ("top_k_experts",)}
    defaults = {
        **GEMMA3_DEFAULTS,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    assumes = {**GEMMA_ASSUMES, "use_bidirectional_attention": (None, False, "vision")}
    stated = {
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: Count("hidden_size_per_layer_input", least=0),
    }
    rope_types = ("proportional",)
    rotates_part = True
    tokenizer_rules = TokenizerRules(has_own_bpe=True)

    def keys(self) -> ModelKeys:
        size, key_heads = self._full_attention
        self.rope.parameters.require("factor", 1)
        keys: ModelKeys = {
            **super().keys(),
            Keys.Attention.SLIDING_WINDOW: self.settings.count("sliding_window"),
            Keys.Attention.SLIDING_WINDOW_PATTERN: self._sliding,
            Keys.Attention.HEAD_COUNT_KV: [
                self.key_heads if slides else key_heads for slides in self._sliding
            ],
            Keys.Attention.SHARED_KV_LAYERS: self._shared_layers,
            # Without this key llama.cpp would cap the logits at its usual value.
            Keys.LLM.FINAL_LOGIT_SOFTCAPPING: 0.0,
            Keys.Attention.KEY_LENGTH: size,
            Keys.Attention.VALUE_LENGTH: size,
            Keys.Rope.DIMENSION_COUNT: size,
            Keys.Attention.KEY_LENGTH_SWA: self.head_size,
            Keys.Attention.VALUE_LENGTH_SWA: self.head_size,
            Keys.Rope.DIMENSION_COUNT_SWA: self.head_size,
        }
        if "final_logit_softcapping" in self.settings.values:
            keys[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = self.settings.number("final_logit_softcapping")
        if self.settings.values.get("enable_moe_block"):
            keys |= {key: setting.read(self.settings) for key, setting in EXPERTS.items()}
        return keys

    def feed_forward_length(self) -> list[int]:
        doubled = self._shared_layers if self.settings.values.get("use_double_wide_mlp") else 0
        size = self.settings.count("intermediate_size", most=1 << 24)
        return [size] * (self.layers - doubled) + [2 * size] * doubled

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        layers = settings["num_hidden_layers"]
        types = restored_layer_types(stored.get(Keys.Attention.SLIDING_WINDOW_PATTERN), layers)
        table = stored.tensors.get("per_layer_token_embd.weight", stored.tensors["token_embd.weight"])
        first_full = types.index("full_attention")
        key_heads = stored.for_each_layer(Keys.Attention.HEAD_COUNT_KV, layers)
        sizes = stored.for_each_layer(Keys.LLM.FEED_FORWARD_LENGTH, layers)
        factors = np.array(settings["rope_parameters"]["full_attention"]["long_factor"])
        settings["rope_parameters"]["full_attention"] = {
            "rope_type": "proportional",
            "rope_theta": stored.get(Keys.Rope.FREQ_BASE),
            "partial_rotary_factor": float(np.mean(factors == 1)),
        }
        if stored.get(Keys.LLM.EXPERT_COUNT, 0):
            settings |= {"enable_moe_block": True, **stored.settings(EXPERTS)}
        return settings | {
            "layer_types": types,
            "final_logit_softcapping": stored.get(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, _USUAL_SOFTCAPPING)
            or None,
            "sliding_window": stored.get(Keys.Attention.SLIDING_WINDOW),
            "head_dim": stored.get(Keys.Attention.KEY_LENGTH_SWA),
            "global_head_dim": settings["head_dim"],
            "num_key_value_heads": key_heads[types.index(SLIDING)],
            "num_global_key_value_heads": key_heads[first_full],
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in stored.tensors,
            "num_kv_shared_layers": stored.get(Keys.Attention.SHARED_KV_LAYERS, 0),
            "intermediate_size": sizes[0],
            "use_double_wide_mlp": sizes[-1] != sizes[0],
            "vocab_size_per_layer_input": table.shape[0],
        }

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return _with_a_row_for_each_token(tensors)

    def extra_tensors(self) -> Iterator[Tensor]:
        pairs = self._full_attention[0] // 2
        rotated = np.arange(pairs) < int(pairs * self.rope.parameters.number("partial_rotary_factor", 1))
        # A frequency is divided by its factor, so a huge one leaves the pair unrotated.
        yield constant("rope_freqs.weight", np.where(rotated, 1, 1e30))

    @cached_property
    def _sliding(self) -> list[bool]:
        return [kind == SLIDING for kind in self.layer_types(SLIDING, "full_attention")]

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


class Gemma4Unified(Gemma4):
    own_setting_names = {
        **Gemma4.own_setting_names,
        "hidden_size_per_layer_input": (),
        "enable_moe_block": (),
    }
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
