"""DeepSeek V2 to V3.2, and the models of others that have its latent attention."""

from collections.abc import Mapping
from typing import ClassVar

from gguf import ExpertGatingFuncType, Keys

from hubconv_core.loaders.llama_cpp.architecture import Changes
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.architectures.routed import (
    ROUTED_EXPERTS,
    ROUTED_NAMES,
    ROUTING,
    ROUTING_DEFAULTS,
    Routed,
)
from hubconv_core.loaders.llama_cpp.changes import Cut, Reshaped, Transposed, check_length
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.name_table import inside, weights, with_biases
from hubconv_core.loaders.llama_cpp.rope import USUAL_YARN
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Settings, StoredModel
from hubconv_core.tensor import Tensor
from hubconv_core.units import counted

LATENT_ATTENTION = weights(
    {
        "q_proj": "attn_q",
        "q_a_proj": "attn_q_a",
        "q_a_layernorm": "attn_q_a_norm",
        "q_b_proj": "attn_q_b",
        "kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "kv_a_layernorm": "attn_kv_a_norm",
        "kv_b_proj": "attn_kv_b",
        "o_proj": "attn_output",
    }
)
_INDEXER = {
    **weights({"wq_b": "attn_q_b", "wk": "attn_k", "weights_proj": "proj"}),
    **with_biases({"k_norm": "k_norm"}),
}
# llama.cpp takes a model of these depths for one of the Lite ones, whose queries have one projection.
_LAYERS_OF_LITE_MODELS = (26, 27)
# It stores YaRN's strength as the factor of the logarithm.
_STRENGTH_IN_GGUF = 0.1


class Latent(Routed):
    """llama.cpp attends in the latent space: one shared key head, and the expansion folded into each head."""

    own_setting_names = {**ROUTED_EXPERTS, "head_dim": ("qk_rope_head_dim",)}
    assumes = {**LlamaLike.assumes, "rope_interleave": True}

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings.over({"qk_rope_head_dim": 64}))
        self.settings.require("num_key_value_heads", self.heads)
        self.rank = self.settings.count("kv_lora_rank")
        self.unrotated_size = self.settings.count("qk_nope_head_dim")
        self.value_size = self.settings.count("v_head_dim")

    def attention_keys(self) -> ModelKeys:
        return super().attention_keys() | {
            Keys.Attention.HEAD_COUNT_KV: 1,
            Keys.Attention.Q_LORA_RANK: self.settings.count("q_lora_rank", 0, least=0),
            Keys.Attention.KV_LORA_RANK: self.rank,
            Keys.Attention.KEY_LENGTH: self.rank + self.head_size,
            Keys.Attention.VALUE_LENGTH: self.rank,
            Keys.Attention.KEY_LENGTH_MLA: self.unrotated_size + self.head_size,
            Keys.Attention.VALUE_LENGTH_MLA: self.value_size,
            Keys.Rope.DIMENSION_COUNT: self.head_size,
        }

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        settings.get("rope_parameters", {}).pop("partial_rotary_factor", None)
        rotated = stored.get(Keys.Rope.DIMENSION_COUNT)
        # Older files have the expanded heads under the usual keys.
        if Keys.Attention.KEY_LENGTH_MLA not in stored.keys:
            stored.restated |= {
                Keys.Attention.HEAD_COUNT_KV,
                Keys.Attention.KEY_LENGTH,
                Keys.Attention.VALUE_LENGTH,
            }
        key_size = stored.get(Keys.Attention.KEY_LENGTH_MLA, settings["head_dim"])
        value_size = stored.get(Keys.Attention.VALUE_LENGTH_MLA, stored.get(Keys.Attention.VALUE_LENGTH))
        return settings | {
            "num_key_value_heads": settings["num_attention_heads"],
            "head_dim": rotated,
            "qk_nope_head_dim": key_size - rotated,
            "v_head_dim": value_size,
            "q_lora_rank": stored.get(Keys.Attention.Q_LORA_RANK, 0) or None,
            "kv_lora_rank": stored.get(Keys.Attention.KV_LORA_RANK),
        }

    def prepared(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        for name, tensor in tensors.items():
            if name.endswith("kv_a_proj_with_mqa.weight"):
                check_length(tensor, 0, self.rank + self.head_size)
        return tensors

    def changes(self) -> Changes:
        by_head = Reshaped(saved=(-1, self.rank), in_gguf=(self.heads, -1, self.rank))
        return {"attn_kv_b": [by_head], "attn_k_b": [Transposed()]}

    def cuts(self) -> dict[str, Cut]:
        shares = {"attn_k_b": self.unrotated_size, "attn_v_b": self.value_size}
        return super().cuts() | {"attn_kv_b": Cut(shares, axis=1)}


class DeepseekV3(Latent):
    kind = "deepseek2"
    block_names = names.NORMS | inside("self_attn", LATENT_ATTENTION) | ROUTED_NAMES
    prediction_names = names.PREDICTION
    predicts_in_own_file = True
    defaults = {
        **ROUTING_DEFAULTS,
        "q_lora_rank": 1536,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
    }
    rope_types: ClassVar[tuple[str, ...]] = ("default", "yarn")
    # Kimi K2 has other values, and is noted below.
    yarn_assumes = {"truncate": True}

    def keys(self) -> ModelKeys:
        if self.layers in _LAYERS_OF_LITE_MODELS and "q_lora_rank" in self.settings.values:
            raise unsupported(f"a q_lora_rank in {counted(self.layers, 'layer')}")
        keys = super().keys()
        return keys | self._yarn_keys() if self.rope.kind == "yarn" else keys

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        rope = settings["rope_parameters"]
        if strength := stored.get(Keys.Rope.SCALING_YARN_LOG_MUL, 0):
            rope["mscale"] = rope["mscale_all_dim"] = round(strength / _STRENGTH_IN_GGUF, 6)
            rope.pop("attention_factor", None)
        return settings

    def yarn_correction(self, strength: float) -> float:
        """Gives the factor that leaves the rotated values their size, which llama.cpp does by itself here."""
        return 1.0

    def _yarn_keys(self) -> ModelKeys:
        given = self.rope.parameters
        if not given.values.get("mscale_all_dim") or self.rope.yarn_magnitude != 1:
            raise unsupported("a YaRN whose mscale and mscale_all_dim differ")
        strength = given.number("mscale_all_dim")
        fast = given.number("beta_fast", 32)
        slow = given.number("beta_slow", 1)
        if (fast, slow) != (USUAL_YARN["beta_fast"], USUAL_YARN["beta_slow"]):
            self.notes.append(
                "llama.cpp does not read this model's YaRN settings from the file. To rotate as the original "
                f"does, run it with `--yarn-beta-fast {fast:g} --yarn-beta-slow {slow:g}`."
            )
        return {
            Keys.Rope.SCALING_ATTN_FACTOR: self.yarn_correction(strength),
            Keys.Rope.SCALING_YARN_LOG_MUL: _STRENGTH_IN_GGUF * strength,
            Keys.Rope.SCALING_YARN_BETA_FAST: fast,
            Keys.Rope.SCALING_YARN_BETA_SLOW: slow,
        }


class DeepseekV2(DeepseekV3):
    block_names = {
        name: role for name, role in DeepseekV3.block_names.items() if not role.startswith("exp_probs_b")
    }
    defaults = {
        **ROUTING_DEFAULTS,
        "q_lora_rank": 1536,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
    }
    assumes = {**Latent.assumes, "norm_topk_prob": False, "topk_method": ("greedy", "group_limited_greedy")}
    fixed_keys = {Keys.LLM.EXPERT_GATING_FUNC: int(ExpertGatingFuncType.SOFTMAX)}

    def __init__(self, settings: ModelConfig) -> None:
        if settings.values.get("topk_method", "greedy") == "greedy":
            settings = ModelConfig({"n_group": 1, "topk_group": 1}).over(settings.given)
        super().__init__(settings)
        if self.settings.count("topk_group") < self.settings.count("n_group"):
            self.notes.append(
                "This model ranks a group of experts by its best one, and llama.cpp by its best two. So for "
                "some tokens it takes other experts than the original."
            )

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        if settings["topk_group"] < settings["n_group"]:
            settings["topk_method"] = "group_limited_greedy"
        return settings


class Mistral4(DeepseekV3):
    own_setting_names = {**Latent.own_setting_names, "partial_rotary_factor": ()}
    defaults = {**ROUTING_DEFAULTS, "q_lora_rank": 1024, "first_k_dense_replace": 0}
    fixed_keys = DeepseekV2.fixed_keys
    rope_types = ("yarn",)

    def stated_rope(self) -> ModelConfig:
        # Its factor is the rotated share of a whole head, which qk_rope_head_dim states already.
        return ModelConfig(super().stated_rope().values | {"partial_rotary_factor": 1})

    def keys(self) -> ModelKeys:
        given = self.rope.parameters
        return super().keys() | {
            Keys.Attention.TEMPERATURE_SCALE: given.number("llama_4_scaling_beta"),
            Keys.Attention.TEMPERATURE_LENGTH: given.count("original_max_position_embeddings"),
        }


class DeepseekV32(DeepseekV3):
    kind = "deepseek32"
    block_names = {**DeepseekV3.block_names, **inside("self_attn.indexer", _INDEXER, "indexer")}
    predicts_in_own_file = False
    stated = {
        **ROUTING,
        Keys.Attention.Indexer.HEAD_COUNT: Count("index_n_heads"),
        Keys.Attention.Indexer.KEY_LENGTH: Count("index_head_dim"),
        Keys.Attention.Indexer.TOP_K: Count("index_topk"),
    }

    def yarn_correction(self, strength: float) -> float:
        return self.rope.magnitude(strength) / self.rope.magnitude(1)
