"""Qwen 2, 3 and 3.5."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from hubconv_core.llama_cpp.architectures.base import Architecture, Keys, check_length, role_of
from hubconv_core.llama_cpp.settings import invalid, unsupported
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.views import Permutation, mapped, reordered


class Qwen2(Architecture):
    name = "qwen2"
    defaults = {"max_position_embeddings": 32768}
    assumes: ClassVar[Mapping[str, object]] = {"hidden_act": "silu"}

    def keys(self) -> Keys:
        self.rope.require("partial_rotary_factor", 1)
        if self.head_size * self.heads != self.width and self.name == "qwen2":
            raise unsupported(f"head_dim = {self.head_size}")
        if self.settings.values.get("use_sliding_window"):
            self.note_ignored_window()
        return super().keys()


class Qwen3(Qwen2):
    name = "qwen3"
    defaults = {**Qwen2.defaults, "head_dim": 128}
    assumes = Architecture.assumes


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    defaults = {**Qwen2.defaults, "norm_topk_prob": False}
    assumes = {**Qwen3.assumes, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}

    def keys(self) -> Keys:
        return super().keys() | self.expert_keys("moe_intermediate_size")


class Qwen35(Architecture):
    name = "qwen35"
    defaults = {**Qwen2.defaults, "head_dim": 256, "partial_rotary_factor": 0.25}
    renames = {"linear_attn.dt_bias": "ssm_dt.bias"}

    def keys(self) -> Keys:
        settings = self.settings
        sections = self.rope.values.get("mrope_section", [11, 11, 10])
        if not isinstance(sections, list) or any(type(n) is not int or not 0 <= n < 4096 for n in sections):
            raise invalid("mrope_section")
        usual_period = settings.count("full_attention_interval", 4)
        return super().keys() | {
            "full_attention_interval": self.full_attention_period("linear_attention", usual_period),
            "rope.dimension_count": int(self.head_size * min(self.rope.number("partial_rotary_factor"), 1)),
            "rope.dimension_sections": [*sections, 0, 0, 0, 0][:4],
            "ssm.conv_kernel": settings.count("linear_conv_kernel_dim"),
            "ssm.state_size": self._linear("key_head_dim"),
            "ssm.group_count": self._linear("num_key_heads"),
            "ssm.time_step_rank": self._linear("num_value_heads"),
            "ssm.inner_size": self._value_rows.size,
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
        """transformers puts a key head's value heads side by side; ggml broadcasts, so it cycles through."""
        keys, values = self._linear("num_key_heads"), self._linear("num_value_heads")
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
    name = "qwen35moe"

    def feed_forward_length(self) -> int:
        return self.settings.count("shared_expert_intermediate_size")

    def keys(self) -> Keys:
        shared = {"expert_shared_feed_forward_length": self.feed_forward_length()}
        return super().keys() | self.expert_keys("moe_intermediate_size") | shared
