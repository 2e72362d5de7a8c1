"""Cohere's Command-R models, whose attention and feed-forward run side by side."""

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LAYER_NORM, LlamaLike
from hubconv_core.loaders.llama_cpp.name_table import weights
from hubconv_core.loaders.llama_cpp.stated import ModelKeys, Number

# llama.cpp tells Command-R+, which has a norm of queries and keys, by its depth.
_LEAST_LAYERS_WITH_NORMS = 64


class _Cohere(LlamaLike):
    block_names = weights({"input_layernorm": "attn_norm"}) | names.ATTENTION | names.FEED_FORWARD
    head = Head.EMBEDDING
    defaults = {"logit_scale": 0.0625, "tie_word_embeddings": True}
    stated = {Keys.LLM.LOGIT_SCALE: Number("logit_scale", absent=1.0)}
    norm = LAYER_NORM
    has_free_head_size = False


class Cohere(_Cohere):
    kind = "command-r"
    block_names = {**_Cohere.block_names, **names.QUERY_AND_KEY_NORMS}
    defaults = {**_Cohere.defaults, "rope_theta": 5e5, "use_qk_norm": False}
    implied = {"use_qk_norm": "attn_q_norm.weight"}

    def keys(self) -> ModelKeys:
        self.settings.require("use_qk_norm", self.layers >= _LEAST_LAYERS_WITH_NORMS)
        return super().keys()


class Cohere2(_Cohere):
    kind = "cohere2"
    defaults = {**_Cohere.defaults, "sliding_window": 4096}
    window_period = 4
