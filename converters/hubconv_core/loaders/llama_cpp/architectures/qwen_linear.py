"""Qwen3-Next and Qwen 3.5, in which most layers have linear attention: a gated delta net."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Changes
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.architectures.qwen import (
    AS_ONE_ROW,
    EXPERTS_AND_SHARED_ONE,
    EXPERTS_IN_EVERY_LAYER,
    WITH_SHARED_EXPERT,
    rope_sections,
)
from hubconv_core.loaders.llama_cpp.changes import (
    Affine,
    Change,
    ColumnOrder,
    Cut,
    NegatedExponential,
    Reshaped,
    RowOrder,
)
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, invalid
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Setting, Settings, StoredModel

LINEAR = "linear_attention"
_DELTA_NET = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    **weights({"conv1d": "ssm_conv1d", "norm": "ssm_norm", "out_proj": "ssm_out"}),
}
_APART = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
}
_FUSED = {"in_proj_qkvz": "ssm_in", "in_proj_ba": "ssm_ba"}
_FULL_ATTENTION = names.ATTENTION | names.QUERY_AND_KEY_NORMS
QWEN35_ATTENTION = _FULL_ATTENTION | inside("linear_attn", _DELTA_NET | weights(_APART))
_PREDICTION = weights(
    {
        "mtp.fc": "nextn.eh_proj",
        "mtp.pre_fc_norm_embedding": "nextn.enorm",
        "mtp.pre_fc_norm_hidden": "nextn.hnorm",
        "mtp.norm": "nextn.shared_head_norm",
    }
)
_SIZES = {
    Keys.SSM.CONV_KERNEL: Count("linear_conv_kernel_dim"),
    Keys.SSM.STATE_SIZE: Count("linear_key_head_dim"),
    Keys.SSM.GROUP_COUNT: Count("linear_num_key_heads"),
    Keys.SSM.TIME_STEP_RANK: Count("linear_num_value_heads"),
}


class _GatedDeltaNet(LlamaLike):
    defaults = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
    prediction_names = _PREDICTION
    stated: ClassVar[Mapping[str, Setting]] = _SIZES
    rotates_part = True
    # The tensors show each layer's kind.
    ignored_keys: ClassVar[tuple[str, ...]] = (
        "{arch}.attention.recurrent_layers",
        Keys.LLM.FULL_ATTENTION_INTERVAL,
    )

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        self.linear_keys = self.settings.count("linear_num_key_heads", most=1024)
        self.linear_values = self.settings.count("linear_num_value_heads", most=1024)
        self.linear_size = self.settings.count("linear_key_head_dim", most=1024)
        self.settings.require("linear_value_head_dim", self.linear_size)
        if self.linear_values % self.linear_keys:
            raise invalid("linear_num_value_heads")

    def keys(self) -> ModelKeys:
        usual_period = self.settings.count("full_attention_interval", 4)
        return super().keys() | {
            Keys.LLM.FULL_ATTENTION_INTERVAL: self.full_attention_period(LINEAR, usual_period),
            Keys.SSM.INNER_SIZE: self.linear_values * self.linear_size,
        }

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        layers = range(settings["num_hidden_layers"])
        return settings | {
            "linear_value_head_dim": settings["linear_key_head_dim"],
            "layer_types": [
                LINEAR if f"blk.{n}.ssm_a" in stored.tensors else "full_attention" for n in layers
            ],
        }

    def changes(self) -> Changes:
        # transformers adds 1 to the weights of these norms as it runs.
        shifted = [role for role in self.roles() if "norm" in role and role != "ssm_norm"]
        kernel = self.settings.count("linear_conv_kernel_dim")
        return {
            **{role: [Affine(shift=1)] for role in shifted},
            "ssm_a": [NegatedExponential()],
            "ssm_conv1d": [Reshaped(saved=(-1, 1, kernel), in_gguf=(-1, kernel))],
            "ffn_gate_inp_shexp": [AS_ONE_ROW],
        }


class Qwen3Next(_GatedDeltaNet):
    kind = "qwen3next"
    block_names = {
        **names.POST_ATTENTION_NORMS,
        **_FULL_ATTENTION,
        **inside("linear_attn", _DELTA_NET | weights(_FUSED)),
        **WITH_SHARED_EXPERT,
    }
    predicts_in_own_file = True
    defaults = {**_GatedDeltaNet.defaults, "num_key_value_heads": 2}
    assumes = {**LlamaLike.assumes, **EXPERTS_IN_EVERY_LAYER, "norm_topk_prob": True}
    stated = {**_SIZES, **EXPERTS_AND_SHARED_ONE}

    def changes(self) -> Changes:
        # transformers has each key head's query, key, values and gates together.
        size = self.linear_size
        values = self.linear_values // self.linear_keys * size
        by_head = np.arange(self.linear_keys * 2 * (size + values)).reshape(self.linear_keys, -1)
        kinds = np.split(by_head, [size, 2 * size, 2 * size + values], axis=1)
        return super().changes() | {"ssm_in": [RowOrder(np.concatenate([each.ravel() for each in kinds]))]}

    def cuts(self) -> dict[str, Cut]:
        shares = {"attn_qkv": 2 * self.linear_keys + self.linear_values, "attn_gate": self.linear_values}
        return super().cuts() | {"ssm_in": Cut(shares)}


class Qwen35(_GatedDeltaNet):
    kind = "qwen35"
    block_names = names.POST_ATTENTION_NORMS | QWEN35_ATTENTION | names.FEED_FORWARD
    defaults = {**_GatedDeltaNet.defaults, "num_key_value_heads": 4}

    def keys(self) -> ModelKeys:
        # Time, height and width take turns. llama.cpp fails if they come to more than a head has.
        turns = min(32, self.head_size)
        usual = [len(range(first, turns, 3)) for first in range(3)]
        return super().keys() | {Keys.Rope.DIMENSION_SECTIONS: rope_sections(self, usual)}

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        settings["rope_parameters"]["mrope_section"] = stored.get(Keys.Rope.DIMENSION_SECTIONS)[:3]
        return settings

    def changes(self) -> Changes:
        # transformers puts a key head's value heads side by side; ggml broadcasts, so it cycles through.
        heads = np.arange(self.linear_values).reshape(self.linear_keys, -1).T.ravel()
        rows = (heads[:, None] * self.linear_size + np.arange(self.linear_size)).ravel()
        before = 2 * self.linear_keys * self.linear_size
        after_queries_and_keys = RowOrder(np.concatenate([np.arange(before), before + rows]))
        orders: dict[str, Change] = {
            **dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), RowOrder(heads)),
            "attn_qkv": after_queries_and_keys,
            "ssm_conv1d": after_queries_and_keys,
            "attn_gate": RowOrder(rows),
            "ssm_out": ColumnOrder(heads, self.linear_size),
        }
        changes = super().changes()
        return changes | {role: [*changes.get(role, ()), order] for role, order in orders.items()}


class Qwen35Moe(Qwen35):
    kind = "qwen35moe"
    block_names = names.POST_ATTENTION_NORMS | QWEN35_ATTENTION | WITH_SHARED_EXPERT
    defaults = Qwen3Next.defaults
    ignored_keys = (*Qwen35.ignored_keys, Keys.LLM.FEED_FORWARD_LENGTH)
    stated = {**_SIZES, **EXPERTS_AND_SHARED_ONE}

    def feed_forward_length(self) -> int:
        return self.settings.count("shared_expert_intermediate_size")
