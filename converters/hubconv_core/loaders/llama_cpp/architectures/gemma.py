"""Gemma 1 to 3, and EmbeddingGemma."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import (
    GELUS,
    Changes,
    Head,
)
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import (
    LlamaLike,
    WithTwoRopes,
)
from hubconv_core.loaders.llama_cpp.changes import (
    Affine,
)
from hubconv_core.loaders.llama_cpp.model_config import unsupported
from hubconv_core.loaders.llama_cpp.name_table import weights
from hubconv_core.loaders.llama_cpp.stated import (
    ModelKeys,
    Number,
    Setting,
    Settings,
    StoredModel,
)

FOUR_NORMS = names.OUTPUT_NORMS | weights(
    {"input_layernorm": "attn_norm", "pre_feedforward_layernorm": "ffn_norm"}
)
GEMMA3_BLOCK = FOUR_NORMS | names.ATTENTION | names.QUERY_AND_KEY_NORMS | names.FEED_FORWARD
# Pictures may attend both ways, and llama.cpp sees to that by itself.
_CAUSAL_FOR_TEXT = (False, "vision")
GEMMA_ASSUMES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "use_bidirectional_attention": _CAUSAL_FOR_TEXT,
}
GEMMA3_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Gemma(LlamaLike):
    kind = "gemma"
    head = Head.EMBEDDING
    defaults = {"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": True}
    assumes = {
        "hidden_act": ("gelu_pytorch_tanh", *GELUS),
        "attention_bias": False,
        "use_bidirectional_attention": False,
    }

    def changes(self) -> Changes:
        # transformers adds 1 to the weights of every norm as it runs.
        return {role: [Affine(shift=1)] for role in self.roles() if role.endswith("norm")}


class _WithOwnAttentionScale(Gemma):
    """llama.cpp has no key for `query_pre_attn_scalar`, so an unusual one goes into the queries."""

    # It tells the size of 27B parameters, for which it assumes another, by this depth.
    layers_of_27b: ClassVar[int | None]

    @classmethod
    def assumed_scalar(cls, settings: Mapping[str, Any], head_size: int) -> int:
        if settings["num_hidden_layers"] == cls.layers_of_27b:
            return int(settings["hidden_size"] // settings["num_attention_heads"])
        return head_size

    @property
    def query_scale(self) -> float:
        assumed = self.assumed_scalar(self.settings.values, self.head_size)
        return math.sqrt(assumed / self.settings.number("query_pre_attn_scalar", 256))

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        return settings | {"query_pre_attn_scalar": cls.assumed_scalar(settings, settings["head_dim"])}


class Gemma2(_WithOwnAttentionScale):
    kind = "gemma2"
    block_names = FOUR_NORMS | names.ATTENTION | names.FEED_FORWARD
    own_setting_names = {"sliding_window_pattern": ()}
    defaults = {
        **GEMMA3_DEFAULTS,
        "max_position_embeddings": 8192,
        "rope_theta": 1e4,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    assumes = GEMMA_ASSUMES
    stated = {
        Keys.LLM.ATTN_LOGIT_SOFTCAPPING: Number("attn_logit_softcapping", absent=50.0),
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: Number("final_logit_softcapping", absent=30.0),
    }
    window_period = 2
    layers_of_27b = 46

    def changes(self) -> Changes:
        changes = super().changes()
        if self.query_scale != 1:
            changes["attn_q"] = [Affine(scale=self.query_scale)]
        return changes


class Gemma3(WithTwoRopes, _WithOwnAttentionScale):
    kind = "gemma3"
    block_names = GEMMA3_BLOCK
    head = Head.OWN_OR_EMBEDDING
    defaults = GEMMA3_DEFAULTS
    assumes = {**GEMMA_ASSUMES, "attn_logit_softcapping": None}
    stated: ClassVar[Mapping[str, Setting]] = {
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: Number("final_logit_softcapping", is_optional=True)
    }
    window_period = 6
    layers_of_27b: ClassVar[int | None] = 62

    def changes(self) -> Changes:
        return super().changes() | {"attn_q_norm": [Affine(shift=1, scale=self.query_scale)]}


class EmbeddingGemma(Gemma3):
    kind = "gemma-embedding"
    head = Head.NONE
    dense_layers = 2
    assumes = {**Gemma3.assumes, "use_bidirectional_attention": True}
    stated = {}
    fixed_keys = {Keys.Attention.CAUSAL: False}
    layers_of_27b = None

    def window_keys(self) -> ModelKeys:
        keys = super().window_keys()
        if keys[Keys.Attention.SLIDING_WINDOW_PATTERN] not in range(1, self.layers + 1):
            # It fails on the mask for full attention, which no layer would read.
            raise unsupported("a window in every layer")
        return keys
