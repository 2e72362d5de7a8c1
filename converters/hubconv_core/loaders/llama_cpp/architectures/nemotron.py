"""NVIDIA's Nemotron 4, and Nemotron-H, each of whose blocks is one layer of one kind."""

from collections.abc import Iterable
from functools import cached_property

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Changes, Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LAYER_NORM, LlamaLike
from hubconv_core.loaders.llama_cpp.architectures.mamba2 import (
    MAMBA,
    MAMBA_NAMES,
    MAMBA_SIZES,
    hybrid_layer_types,
    mamba_changes,
    require_unlimited_time_step,
)
from hubconv_core.loaders.llama_cpp.architectures.routed import (
    ROUTED_EXPERTS,
    ROUTING,
    ROUTING_DEFAULTS,
    group_keys,
)
from hubconv_core.loaders.llama_cpp.changes import Affine
from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, ModelConfig, invalid, unsupported
from hubconv_core.loaders.llama_cpp.name_table import inside, weights, with_biases
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Settings, StoredModel

_BY_LETTER = {"M": MAMBA, "*": "full_attention", "-": "mlp", "E": "moe"}
_TENSOR_OF = {MAMBA: "ssm_in", "full_attention": "attn_q", "mlp": "ffn_down", "moe": "ffn_down_exps"}
_MIXER = MAMBA_NAMES | names.PROJECTIONS | with_biases({"o_proj": "attn_output"}) | names.UNGATED
_EXPERTS = {
    **names.ROUTER_WITH_CORRECTION,
    **weights({"experts.*.up_proj": "ffn_up_exps", "experts.*.down_proj": "ffn_down_exps"}),
    **weights({"shared_experts.up_proj": "ffn_up_shexp", "shared_experts.down_proj": "ffn_down_shexp"}),
    **weights({"fc1_latent_proj": "ffn_latent_down", "fc2_latent_proj": "ffn_latent_up"}),
}


class Nemotron(LlamaLike):
    kind = "nemotron"
    outer_names = names.EMBEDDING | with_biases({"norm": "output_norm"})
    block_names = names.NORMS_WITH_BIASES | names.ATTENTION_WITH_BIASES | inside("mlp", names.UNGATED)
    head = Head.OWN
    own_setting_names = {"layer_norm_eps": ("norm_eps",)}
    defaults = {"partial_rotary_factor": 0.5}
    assumes = {"hidden_act": "relu2"}
    implied = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
    ignored_keys = (Keys.Attention.LAYERNORM_RMS_EPS,)
    norm = LAYER_NORM
    has_free_head_size = False
    rotates_part = True

    def changes(self) -> Changes:
        return {f"{role}.weight": [Affine(shift=1)] for role in self.roles() if role.endswith("norm")}


class NemotronH(LlamaLike):
    kind = "nemotron_h"
    body = "backbone"
    outer_names = weights({"embeddings": "token_embd", "norm_f": "output_norm"})
    block_names = weights({"norm": "attn_norm"}) | inside("mixer", _MIXER)
    other_block_names = {
        "mixer.experts.up_proj": "ffn_up_exps.weight",
        "mixer.experts.down_proj": "ffn_down_exps.weight",
    }
    own_setting_names = {
        **ROUTED_EXPERTS,
        "layer_types": ("layers_block_type", "layer_types"),
        "rms_norm_eps": ("layer_norm_epsilon",),
        "head_dim": ("head_dim", "attention_head_dim"),
        "mamba_d_conv": ("conv_kernel", "mamba_d_conv"),
        "mamba_d_state": ("ssm_state_size",),
        "mamba_n_groups": ("n_groups", "mamba_n_groups"),
        "mamba_n_heads": ("mamba_num_heads",),
    }
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "mamba_d_conv": 4,
        "mamba_n_groups": 8,
    }
    assumes = {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_bias": False,
        "use_conv_bias": True,
    }
    stated = MAMBA_SIZES
    implied = {"mlp_bias": "ffn_up.bias"}
    fixed_keys = {Keys.Rope.SCALING_FINETUNED: False}
    ignored_keys = (Keys.Rope.DIMENSION_COUNT, Keys.Rope.FREQ_BASE)
    rope_types = ()

    def count_layers(self) -> int:
        listed = stated_layers(self.settings)
        if not 0 < len(listed) <= MAX_LAYERS:
            raise invalid("layers_block_type")
        return len(listed)

    @cached_property
    def _types(self) -> list[str]:
        return hybrid_layer_types(self, "mlp", "moe", default=stated_layers(self.settings))

    def keys(self) -> ModelKeys:
        settings = self.settings
        require_unlimited_time_step(settings)
        return super().keys() | {
            Keys.Attention.HEAD_COUNT_KV: [
                self.key_heads if kind == "full_attention" else 0 for kind in self._types
            ],
            Keys.Attention.LAYERNORM_EPS: settings.number("rms_norm_eps"),
            Keys.SSM.INNER_SIZE: settings.count("mamba_n_heads") * settings.count("mamba_head_dim"),
        }

    def feed_forward_length(self) -> list[int]:
        sizes = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
        return [self.settings.count(sizes[kind]) if kind in sizes else 0 for kind in self._types]

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        # llama.cpp takes either key for its RMS norms.
        stored.keys.setdefault(
            Keys.Attention.LAYERNORM_RMS_EPS, stored.keys.get(Keys.Attention.LAYERNORM_EPS)
        )
        settings = super().restored_settings(stored)
        types = [
            kind
            for layer in range(settings["num_hidden_layers"])
            for kind, role in _TENSOR_OF.items()
            if f"blk.{layer}.{role}.weight" in stored.tensors
        ]
        head_size = stored.get(Keys.SSM.INNER_SIZE) // settings["mamba_n_heads"]
        return settings | {"layer_types": types, "mamba_head_dim": head_size}

    def required_tensors(self) -> Iterable[str]:
        return [f"blk.{layer}.{_TENSOR_OF[kind]}.weight" for layer, kind in enumerate(self._types)]

    def changes(self) -> Changes:
        return mamba_changes(self.settings)


class NemotronHMoe(NemotronH):
    kind = "nemotron_h_moe"
    block_names = {**NemotronH.block_names, **inside("mixer", _EXPERTS)}
    defaults = NemotronH.defaults | ROUTING_DEFAULTS
    stated = {
        **MAMBA_SIZES,
        **ROUTING,
        Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: Count("moe_shared_expert_intermediate_size"),
        Keys.LLM.MOE_LATENT_SIZE: Count("moe_latent_size", is_optional=True),
    }

    def keys(self) -> ModelKeys:
        if "mlp" in self._types:
            raise unsupported("both dense layers and layers of experts")
        return super().keys() | group_keys(self.settings)


def stated_layers(settings: ModelConfig) -> list[str]:
    """Lists the kind of each layer, which the releases spell with a letter each."""
    listed = settings.values.get("layers_block_type", settings.values.get("layer_types"))
    if isinstance(listed, list):
        return listed
    letters = str(settings.values.get("hybrid_override_pattern", ""))
    return [_BY_LETTER.get(letter, letter) for letter in letters]
