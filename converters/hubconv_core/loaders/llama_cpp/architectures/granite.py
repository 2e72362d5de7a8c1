"""IBM's Granite: Llama with four multipliers, and perhaps experts and Mamba layers."""

from collections.abc import Mapping
from typing import ClassVar

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Changes, OwnNames
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama import Llama
from hubconv_core.loaders.llama_cpp.architectures.llama_like import EXPERT_COUNTS, LOCAL_EXPERTS
from hubconv_core.loaders.llama_cpp.architectures.mamba2 import (
    MAMBA,
    MAMBA_NAMES,
    MAMBA_SIZES,
    hybrid_layer_types,
    mamba_changes,
    require_unlimited_time_step,
)
from hubconv_core.loaders.llama_cpp.changes import Cut
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Number, Setting, Settings, StoredModel

_MULTIPLIERS: Mapping[str, Setting] = {
    Keys.LLM.EMBEDDING_SCALE: Number("embedding_multiplier", absent=1.0),
    Keys.LLM.RESIDUAL_SCALE: Number("residual_multiplier", absent=1.0),
    Keys.Attention.SCALE: Number("attention_multiplier"),
    Keys.LLM.LOGIT_SCALE: Number("logits_scaling", absent=1.0),
}
_ATTENTION = names.NORMS | names.ATTENTION_WITH_BIASES
_EXPERTS = weights(
    {"router.layer": "ffn_gate_inp", "input_linear": "ffn_gate_up_exps", "output_linear": "ffn_down_exps"}
)
_WITH_EXPERTS = _ATTENTION | inside("block_sparse_moe", _EXPERTS)
_SHARED = weights(
    {"shared_mlp.input_linear": "ffn_gate_up_shexp", "shared_mlp.output_linear": "ffn_down_shexp"}
)
_SHARED_SIZE = {
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: Count("shared_intermediate_size", least=0, absent=0)
}


class Granite(Llama):
    kind = "granite"
    defaults = {**Llama.defaults, **{setting.name: 1.0 for setting in _MULTIPLIERS.values()}}
    stated = _MULTIPLIERS


class GraniteMoe(Granite):
    kind = "granitemoe"
    block_names = _WITH_EXPERTS
    other_block_names = names.EXPERTS_AS_ALSO_SAVED | weights({"block_sparse_moe.router": "ffn_gate_inp"})
    own_setting_names = LOCAL_EXPERTS
    stated = {**_MULTIPLIERS, **EXPERT_COUNTS}
    implied = {"attention_bias": "attn_q.bias"}

    def cuts(self) -> dict[str, Cut]:
        return super().cuts() | {
            "ffn_gate_up_shexp": Cut({"ffn_gate_shexp": 1, "ffn_up_shexp": 1}),
            "ffn_gate_up": Cut({"ffn_gate": 1, "ffn_up": 1}),
        }


class GraniteMoeShared(GraniteMoe):
    block_names = _WITH_EXPERTS | _SHARED
    defaults = {**Granite.defaults, "shared_intermediate_size": 0}
    stated = {**GraniteMoe.stated, **_SHARED_SIZE}


class GraniteHybrid(GraniteMoe):
    kind = "granitehybrid"
    block_names = _WITH_EXPERTS | _SHARED | inside("mamba", MAMBA_NAMES)
    own_setting_names: ClassVar[OwnNames] = {
        **LOCAL_EXPERTS,
        "layer_types": ("layer_types", "layers_block_type"),
    }
    defaults = {**Granite.defaults, "mamba_d_conv": 4, "mamba_n_groups": 1, "shared_intermediate_size": 1024}
    # transformers normalizes a Mamba layer's output as a whole, and llama.cpp by groups.
    assumes = {
        **Granite.assumes,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_proj_bias": False,
        "mamba_conv_bias": True,
    }
    stated = {**GraniteMoeShared.stated, **MAMBA_SIZES}

    def keys(self) -> ModelKeys:
        require_unlimited_time_step(self.settings)
        types = hybrid_layer_types(self)
        return super().keys() | {
            Keys.Attention.HEAD_COUNT_KV: [0 if kind == MAMBA else self.key_heads for kind in types],
            Keys.SSM.INNER_SIZE: 2 * self.width,
            # llama.cpp takes this key to say whether the model has a rope at all.
            Keys.Rope.SCALING_FINETUNED: self.settings.values.get("position_embedding_type") == "rope",
        }

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        key_heads = stored.for_each_layer(Keys.Attention.HEAD_COUNT_KV, settings["num_hidden_layers"])
        return settings | {
            "layer_types": ["full_attention" if heads else MAMBA for heads in key_heads],
            "position_embedding_type": "rope" if stored.get(Keys.Rope.SCALING_FINETUNED, True) else "nope",
            "mamba_d_head": stored.get(Keys.SSM.INNER_SIZE) // settings["mamba_n_heads"],
        }

    def changes(self) -> Changes:
        return super().changes() | mamba_changes(self.settings)


class DenseGraniteHybrid(GraniteHybrid):
    """With no experts, llama.cpp reads the shared one as the usual feed-forward."""

    block_names = {
        **_ATTENTION,
        **weights({"shared_mlp.input_linear": "ffn_gate_up", "shared_mlp.output_linear": "ffn_down"}),
        **inside("mamba", MAMBA_NAMES),
    }
    own_setting_names = {
        **GraniteHybrid.own_setting_names,
        "intermediate_size": ("shared_intermediate_size",),
    }
    defaults = {**GraniteHybrid.defaults, "intermediate_size": 1024}
    assumes = {**GraniteHybrid.assumes, "num_experts": 0}
    stated = {**_MULTIPLIERS, **MAMBA_SIZES}
    ignored_keys = (*EXPERT_COUNTS, *_SHARED_SIZE)
