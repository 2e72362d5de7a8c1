"""OLMo 1 to 3, and OLMoE."""

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import (
    EXPERT_COUNTS,
    LAYER_NORM,
    SLIDING,
    LlamaLike,
    WithTwoRopes,
)
from hubconv_core.loaders.llama_cpp.name_table import inside
from hubconv_core.loaders.llama_cpp.stated import ModelKeys, Number


class Olmo(LlamaLike):
    kind = "olmo"
    # Its norms have no weights.
    outer_names = names.EMBEDDING
    block_names = names.ATTENTION | names.FEED_FORWARD
    own_setting_names = {"layer_norm_eps": ()}
    stated = {Keys.Attention.CLAMP_KQV: Number("clip_qkv", is_optional=True)}
    norm = LAYER_NORM
    has_free_head_size = False
    rotates_neighbours = True


class Olmo2(LlamaLike):
    kind = "olmo2"
    block_names = names.OUTPUT_NORMS | names.ATTENTION | names.QUERY_AND_KEY_NORMS | names.FEED_FORWARD
    head = Head.OWN
    defaults = {"rms_norm_eps": 1e-5}
    has_free_head_size = False


class Olmo3(WithTwoRopes, Olmo2):
    own_setting_names = {"sliding_window_pattern": ()}
    defaults = {**Olmo2.defaults, "rope_theta": 5e5, "sliding_window": 4096}
    window_period = 4

    def local_theta(self) -> float:
        local = self.settings.section("rope_parameters").section(SLIDING)
        local.require("rope_type", "default")
        # llama.cpp has one base for all of this model's layers.
        local.require("rope_theta", self.rope.theta)
        return self.rope.theta


class Olmoe(LlamaLike):
    kind = "olmoe"
    block_names = (
        names.NORMS
        | names.ATTENTION
        | names.QUERY_AND_KEY_NORMS
        | inside("mlp", names.ROUTER | names.EXPERTS)
    )
    head = Head.OWN
    defaults = Olmo2.defaults
    assumes = {**LlamaLike.assumes, "clip_qkv": None, "norm_topk_prob": False}
    stated = EXPERT_COUNTS
    has_free_head_size = False

    def keys(self) -> ModelKeys:
        self.settings.require("num_key_value_heads", self.heads)
        return super().keys()
