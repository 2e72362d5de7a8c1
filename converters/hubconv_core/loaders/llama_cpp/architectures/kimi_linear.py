"""Kimi Linear: layers of Kimi's delta attention between those with latent attention."""

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Changes, Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.deepseek import LATENT_ATTENTION, Latent
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.architectures.qwen_linear import LINEAR
from hubconv_core.loaders.llama_cpp.architectures.routed import ROUTING_DEFAULTS
from hubconv_core.loaders.llama_cpp.changes import Cut, NegatedExponential, Reshaped
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, Flag, ModelKeys, Settings, StoredModel

_DELTA_ATTENTION = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    **weights({"k_proj": "attn_k", "v_proj": "attn_v", "b_proj": "ssm_beta", "o_norm": "ssm_norm"}),
    **weights({f"{each}_conv1d": f"ssm_conv1d_{each}" for each in "qkv"}),
    **weights({f"{each}_proj": f"ssm_{each}" for each in ("f_a", "f_b", "g_a", "g_b")}),
}
_EXPERTS = (
    names.ROUTER_WITH_CORRECTION | names.NUMBERED_EXPERTS | inside("shared_experts", names.SHARED_EXPERT)
)
# The names of the release's `linear_attn_config`, and transformers' own.
_LINEAR_SETTINGS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


class KimiLinear(Latent):
    kind = "kimi-linear"
    block_names = {
        **names.NORMS,
        **inside("self_attn", LATENT_ATTENTION | _DELTA_ATTENTION),
        **inside("block_sparse_moe", names.GATED | _EXPERTS),
    }
    other_block_names = {
        **names.EXPERTS_AS_ALSO_SAVED,
        **names.FEED_FORWARD,
        **inside("mlp.shared_experts", names.SHARED_EXPERT),
        **inside("self_attn.forget_gate", _DELTA_ATTENTION),
        **weights({"self_attn.conv1d": "ssm_conv1d_qkv"}),
    }
    head = Head.OWN
    own_setting_names = {
        "head_dim": ("qk_rope_head_dim",),
        "max_position_embeddings": ("model_max_length", "max_position_embeddings"),
        "num_experts_per_tok": ("num_experts_per_token", "num_experts_per_tok"),
        "n_shared_experts": ("num_shared_experts", "n_shared_experts"),
        "norm_topk_prob": ("moe_renormalize", "norm_topk_prob"),
        "n_group": ("num_expert_group", "n_group"),
    }
    defaults = {
        **ROUTING_DEFAULTS,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.446,
        "first_k_dense_replace": 1,
        "linear_num_heads": 32,
        "linear_conv_kernel_dim": 4,
    }
    assumes = {**LlamaLike.assumes, "norm_topk_prob": True, "q_lora_rank": None}
    stated = {
        **Latent.stated,
        Keys.LLM.EXPERT_WEIGHTS_NORM: Flag("norm_topk_prob", absent=True),
        Keys.KDA.HEAD_DIM: Count("linear_head_dim"),
        Keys.SSM.CONV_KERNEL: Count("linear_conv_kernel_dim"),
    }
    rope_types = ()

    def __init__(self, settings: ModelConfig) -> None:
        linear = settings.section("linear_attn_config").values
        stated = {own: linear[name] for name, own in _LINEAR_SETTINGS.items() if name in linear}
        super().__init__(ModelConfig(stated).over(settings.given))
        self.settings.require("linear_num_heads", self.heads)

    def attention_keys(self) -> ModelKeys:
        # The release's config counts these layers from 1.
        full = self.settings.section("linear_attn_config").counts("full_attn_layers", [])
        listed = ["full_attention" if layer + 1 in full else LINEAR for layer in range(self.layers)]
        types = self.layer_types(LINEAR, "full_attention", default=listed if full else None)
        keys = super().attention_keys()
        keys[Keys.Attention.HEAD_COUNT_KV] = [int(kind != LINEAR) for kind in types]
        return keys

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        key_heads = stored.for_each_layer(Keys.Attention.HEAD_COUNT_KV, settings["num_hidden_layers"])
        return settings | {
            "layer_types": ["full_attention" if heads else LINEAR for heads in key_heads],
            "linear_num_heads": settings["num_attention_heads"],
        }

    def changes(self) -> Changes:
        kernel = self.settings.count("linear_conv_kernel_dim")
        convolution = Reshaped(saved=(-1, 1, kernel), in_gguf=(1, -1, 1, kernel))
        return super().changes() | {
            "ssm_a": [NegatedExponential(), Reshaped(saved=(1, 1, -1, 1), in_gguf=(1, 1, -1, 1))],
            **{f"ssm_conv1d_{each}": [convolution] for each in "qkv"},
        }

    def cuts(self) -> dict[str, Cut]:
        return super().cuts() | {"ssm_conv1d_qkv": Cut({f"ssm_conv1d_{each}": 1 for each in "qkv"})}
