"""Experts as DeepSeek routes them: dense layers first, groups of experts, and shared ones."""

from collections.abc import Mapping
from typing import ClassVar

from gguf import ExpertGatingFuncType, Keys

from hubconv_core.loaders.llama_cpp.architecture import Head, OwnNames
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import (
    EXPERTS,
    EXPERTS_OF_USUAL_SIZE,
    LOCAL_EXPERTS,
    LlamaLike,
)
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, unsupported
from hubconv_core.loaders.llama_cpp.name_table import inside
from hubconv_core.loaders.llama_cpp.stated import (
    Count,
    Flag,
    ModelKeys,
    Number,
    Setting,
    Settings,
    StoredModel,
)

ROUTED_NAMES = inside(
    "mlp",
    names.GATED
    | names.ROUTER_WITH_CORRECTION
    | names.EXPERTS
    | inside("shared_experts", names.SHARED_EXPERT),
)
ROUTING: Mapping[str, Setting] = {
    **EXPERTS,
    Keys.LLM.EXPERT_SHARED_COUNT: Count("n_shared_experts"),
    Keys.LLM.EXPERT_WEIGHTS_SCALE: Number("routed_scaling_factor", absent=1.0),
    Keys.LLM.EXPERT_WEIGHTS_NORM: Flag("norm_topk_prob", absent=False),
    Keys.LLM.EXPERT_GROUP_COUNT: Count("n_group", absent=1),
    Keys.LLM.EXPERT_GROUP_USED_COUNT: Count("topk_group", absent=1),
}
ROUTING_DEFAULTS = {
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
ROUTED_EXPERTS = {"num_experts": ("n_routed_experts", "num_local_experts", "num_experts")}
SIGMOID: ModelKeys = {Keys.LLM.EXPERT_GATING_FUNC: int(ExpertGatingFuncType.SIGMOID)}


def group_keys(settings: ModelConfig) -> ModelKeys:
    """Checks the groups of experts. Where all are chosen, llama.cpp wants to be told of one group."""
    groups = settings.count("n_group")
    chosen = settings.count("topk_group")
    if chosen >= groups:
        return {Keys.LLM.EXPERT_GROUP_COUNT: 1, Keys.LLM.EXPERT_GROUP_USED_COUNT: 1}
    size, rest = divmod(settings.count("num_experts"), groups)
    if rest or size < 2 or chosen * size < settings.count("num_experts_per_tok"):
        raise unsupported(f"n_group = {groups} and topk_group = {chosen}")
    return {}


class Routed(LlamaLike):
    own_setting_names: ClassVar[OwnNames] = ROUTED_EXPERTS
    stated = ROUTING
    fixed_keys = SIGMOID

    def keys(self) -> ModelKeys:
        dense = {Keys.LLM.LEADING_DENSE_BLOCK_COUNT: self.count_dense_layers()}
        return super().keys() | group_keys(self.settings) | dense

    def count_dense_layers(self) -> int:
        types = self.settings.values.get("mlp_layer_types")
        if not isinstance(types, list):
            return min(self.settings.count("first_k_dense_replace", least=0), self.layers)
        dense = types.count("dense")
        if types != ["dense"] * dense + ["sparse"] * (self.layers - dense):
            raise unsupported("dense layers after the first with experts")
        return dense

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        dense = stored.get(Keys.LLM.LEADING_DENSE_BLOCK_COUNT, 0)
        types = ["dense" if layer < dense else "sparse" for layer in range(settings["num_hidden_layers"])]
        return settings | {"first_k_dense_replace": dense, "mlp_layer_types": types}


class Dots1(Routed):
    kind = "dots1"
    block_names = names.NORMS | names.ATTENTION | names.QUERY_AND_KEY_NORMS | ROUTED_NAMES
    head = Head.OWN
    defaults = {
        **ROUTING_DEFAULTS,
        "num_key_value_heads": 32,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
    }

    def keys(self) -> ModelKeys:
        self.settings.require("num_key_value_heads", self.heads)
        self.layer_types("full_attention", default=["full_attention"] * self.layers)
        return super().keys()


class MiniMaxM2(LlamaLike):
    kind = "minimax-m2"
    block_names = {
        **names.NORMS,
        **names.ATTENTION,
        **names.QUERY_AND_KEY_NORMS,
        **inside("block_sparse_moe", names.ROUTER | names.NUMBERED_EXPERTS),
        "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
    }
    head = Head.OWN
    own_setting_names = LOCAL_EXPERTS
    defaults = {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
    assumes = {"hidden_act": "silu"}
    stated = EXPERTS_OF_USUAL_SIZE
    fixed_keys = SIGMOID
    rotates_part = True

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        share = self.settings.count("rotary_dim", self.head_size) / self.head_size
        self.settings = self.settings.over({"partial_rotary_factor": share})
