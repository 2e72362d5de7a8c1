"""Qwen 2, 3 and 3.5."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from gguf import MODEL_ARCH, Keys

from hubconv_core.loaders.llama_cpp.architecture import ModelKeys, check_length, role_of, text_config_of
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, invalid, unsupported
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import Permutation, mapped, reordered


class Qwen2(LlamaLike):
    kind = MODEL_ARCH.QWEN2
    defaults = {"max_position_embeddings": 32768}
    assumes: ClassVar[Mapping[str, object]] = {"hidden_act": "silu"}
    # Whether llama.cpp reads the head size, and does not derive it from the width.
    has_free_head_size = False

    def keys(self) -> ModelKeys:
        self.rope.require("partial_rotary_factor", 1)
        if self.head_size * self.heads != self.width and not self.has_free_head_size:
            raise unsupported(f"head_dim = {self.head_size}")
        if self.settings.values.get("use_sliding_window"):
            self.note_ignored_window()
        return super().keys()


class Qwen3(Qwen2):
    kind = MODEL_ARCH.QWEN3
    defaults = {**Qwen2.defaults, "head_dim": 128}
    assumes = LlamaLike.assumes
    has_free_head_size = True


class Qwen2Vl(Qwen2):
    kind = MODEL_ARCH.QWEN2VL
    defaults = {**Qwen2.defaults, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    rope_types = (*Qwen2.rope_types, "mrope")

    def keys(self) -> ModelKeys:
        return super().keys() | {Keys.Rope.DIMENSION_SECTIONS: [*self.rope.values["mrope_section"], 0]}


class Qwen3Vl(Qwen3):
    kind = MODEL_ARCH.QWEN3VL
    defaults = {**Qwen3.defaults, "rope_theta": 5e5}

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        layers = config.section("vision_config").values.get("deepstack_visual_indexes", [])
        return cls(text_config_of(config).over({"deepstack_layers": len(layers)}))

    def keys(self) -> ModelKeys:
        return super().keys() | {
            Keys.Rope.DIMENSION_SECTIONS: [*self.rope.values["mrope_section"], 0],
            Keys.LLM.NUM_DEEPSTACK_LAYERS: self.settings.count("deepstack_layers", least=0),
        }


class Qwen3Moe(Qwen3):
    kind = MODEL_ARCH.QWEN3MOE
    defaults = {**Qwen2.defaults, "norm_topk_prob": False}
    assumes = {**Qwen3.assumes, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}

    @property
    def experts(self) -> int | None:
        return self.stated_experts()

    def keys(self) -> ModelKeys:
        return super().keys() | self.expert_keys("moe_intermediate_size")


class Qwen35(LlamaLike):
    kind = MODEL_ARCH.QWEN35
    defaults = {**Qwen2.defaults, "head_dim": 256, "partial_rotary_factor": 0.25}
    renames = {"linear_attn.dt_bias": "ssm_dt.bias"}

    def keys(self) -> ModelKeys:
        settings = self.settings
        sections = self.rope.values.get("mrope_section", [11, 11, 10])
        if not isinstance(sections, list) or any(type(n) is not int or not 0 <= n < 4096 for n in sections):
            raise invalid("mrope_section")
        usual_period = settings.count("full_attention_interval", 4)
        return super().keys() | {
            Keys.LLM.FULL_ATTENTION_INTERVAL: self.full_attention_period("linear_attention", usual_period),
            Keys.Rope.DIMENSION_COUNT: int(
                self.head_size * min(self.rope.number("partial_rotary_factor"), 1)
            ),
            Keys.Rope.DIMENSION_SECTIONS: [*sections, 0, 0, 0, 0][:4],
            Keys.SSM.CONV_KERNEL: settings.count("linear_conv_kernel_dim"),
            Keys.SSM.STATE_SIZE: self._linear("key_head_dim"),
            Keys.SSM.GROUP_COUNT: self._linear("num_key_heads"),
            Keys.SSM.TIME_STEP_RANK: self._linear("num_value_heads"),
            Keys.SSM.INNER_SIZE: self._value_rows.size,
        }

    def adapt(self, tensor: Tensor) -> Tensor:
        role = role_of(tensor)
        if role.endswith("norm"):
            return tensor if role == "ssm_norm" else mapped(tensor, lambda values: values + 1)
        if role == "ssm_out":
            check_length(tensor, -1, self._value_rows.size)
            return reordered(tensor, self._linear("value_head_dim"), self._value_heads)
        if (order := self._row_orders.get(role)) is None:
            return tensor
        check_length(tensor, 0, order.size)
        if role == "ssm_a":
            tensor = mapped(tensor, lambda logarithms: -np.exp(logarithms))
        elif role == "ssm_conv1d":
            tensor = replace(tensor, shape=(order.size, tensor.count // order.size))
        return reordered(tensor, math.prod(tensor.shape[1:]), order)

    def _linear(self, key: str) -> int:
        return self.settings.count(f"linear_{key}", most=1024)

    @cached_property
    def _value_heads(self) -> Permutation:
        """Gives the new order of the value heads.

        transformers puts a key head's value heads side by side; ggml broadcasts, so it cycles through.
        """
        keys = self._linear("num_key_heads")
        values = self._linear("num_value_heads")
        if values % keys:
            raise invalid("linear_num_value_heads")
        return np.arange(values).reshape(keys, -1).T.ravel()

    @cached_property
    def _value_rows(self) -> Permutation:
        size = self._linear("value_head_dim")
        return (self._value_heads[:, None] * size + np.arange(size)).ravel()

    @cached_property
    def _row_orders(self) -> dict[str, Permutation]:
        before = 2 * self._linear("num_key_heads") * self._linear("key_head_dim")
        fused = np.concatenate([np.arange(before), before + self._value_rows])
        per_head = dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), self._value_heads)
        return {"attn_qkv": fused, "ssm_conv1d": fused, "attn_gate": self._value_rows, **per_head}


class Qwen35Moe(Qwen35):
    kind = MODEL_ARCH.QWEN35MOE

    @property
    def experts(self) -> int | None:
        return self.stated_experts()

    def feed_forward_length(self) -> int:
        return self.settings.count("shared_expert_intermediate_size")

    def keys(self) -> ModelKeys:
        shared = {Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: self.feed_forward_length()}
        return super().keys() | self.expert_keys("moe_intermediate_size") | shared
