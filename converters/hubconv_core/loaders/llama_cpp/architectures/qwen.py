"""Qwen 2 and 3, and the language models of their VL releases."""

from typing import ClassVar, Self

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import Assumptions, Changes, Head, text_config_of
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import EXPERTS, LlamaLike
from hubconv_core.loaders.llama_cpp.changes import Reshaped, TransposedToWidth
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, invalid
from hubconv_core.loaders.llama_cpp.name_table import inside, weights
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys

_ROUTED = inside("mlp", names.ROUTER | names.EXPERTS)
_QWEN3_ATTENTION = names.NORMS | names.ATTENTION | names.QUERY_AND_KEY_NORMS
WITH_SHARED_EXPERT = {
    **_ROUTED,
    **inside("mlp.shared_expert", names.SHARED_EXPERT),
    **weights({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}),
}
EXPERTS_AND_SHARED_ONE = {
    **EXPERTS,
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: Count("shared_expert_intermediate_size"),
}
# Some GGUFs hold the gate of the shared expert as a vector.
AS_ONE_ROW = Reshaped(saved=(1, -1), in_gguf=(1, -1))
EXPERTS_IN_EVERY_LAYER = {"decoder_sparse_step": 1, "mlp_only_layers": []}
# The prompt that Qwen3-Reranker was trained with.
_RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Qwen2(LlamaLike):
    kind = "qwen2"
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "use_sliding_window": False}
    assumes: ClassVar[Assumptions] = {"hidden_act": "silu"}
    has_free_head_size = False
    has_ignored_window = True


class Qwen2Moe(Qwen2):
    kind = "qwen2moe"
    block_names = names.NORMS | names.ATTENTION | WITH_SHARED_EXPERT
    head = Head.OWN
    defaults = {**Qwen2.defaults, "num_key_value_heads": 16}
    assumes = {**Qwen2.assumes, **EXPERTS_IN_EVERY_LAYER, "norm_topk_prob": False}
    stated = EXPERTS_AND_SHARED_ONE
    implied = {"qkv_bias": "attn_q.bias"}

    def changes(self) -> Changes:
        return {"ffn_gate_inp_shexp": [AS_ONE_ROW]}


class Qwen3(Qwen2):
    kind = "qwen3"
    block_names = _QWEN3_ATTENTION | names.FEED_FORWARD
    classifier_names = weights({"score": "cls.output"})
    rerank_template = _RERANK_TEMPLATE
    defaults = {**Qwen2.defaults, "head_dim": 128}
    assumes = LlamaLike.assumes
    has_free_head_size = True


class Qwen3Moe(Qwen3):
    kind = "qwen3moe"
    block_names = _QWEN3_ATTENTION | _ROUTED
    classifier_names = {}
    rerank_template = ""
    defaults = {**Qwen2.defaults, "num_key_value_heads": 4, "norm_topk_prob": False}
    assumes = {**Qwen3.assumes, **EXPERTS_IN_EVERY_LAYER, "norm_topk_prob": True}
    stated = EXPERTS


class Qwen2Vl(Qwen2):
    kind = "qwen2vl"
    defaults = {**Qwen2.defaults, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    # llama.cpp's norms have no epsilon in this architecture, which only a small one leaves unnoticed.
    assumes = {**Qwen2.assumes, "rms_norm_eps": (1e-6, 1e-5)}
    rope_types = (*Qwen2.rope_types, "mrope")

    def keys(self) -> ModelKeys:
        return super().keys() | {Keys.Rope.DIMENSION_SECTIONS: rope_sections(self, [16, 24, 24])}


class _WithDeepStack(LlamaLike):
    """The vision tower gives the first few layers inputs of their own."""

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        layers = config.section("vision_config").counts("deepstack_visual_indexes", [8, 16, 24])
        return cls(text_config_of(config).over({"deepstack_layers": len(layers)}))

    def keys(self) -> ModelKeys:
        return super().keys() | {
            Keys.Rope.DIMENSION_SECTIONS: rope_sections(self, [24, 20, 20]),
            Keys.LLM.NUM_DEEPSTACK_LAYERS: self.settings.count("deepstack_layers", least=0),
        }


class Qwen3Vl(_WithDeepStack, Qwen3):
    kind = "qwen3vl"
    defaults = {**Qwen3.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen3VlMoe(_WithDeepStack, Qwen3Moe):
    kind = "qwen3vlmoe"
    defaults = {
        **Qwen2.defaults,
        "num_key_value_heads": 16,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
    }

    def changes(self) -> Changes:
        return {
            "ffn_gate_up_exps": [TransposedToWidth(self.width)],
            "ffn_down_exps": [TransposedToWidth(self.settings.count("moe_intermediate_size"))],
        }


def rope_sections(model: LlamaLike, usual: list[int]) -> list[int]:
    """Gives how many of the rope's frequencies follow time, height and width. llama.cpp has a fourth."""
    sections = model.rope.parameters.counts("mrope_section", usual, most=4096)
    if not 0 < sum(sections) <= model.head_size:
        raise invalid("mrope_section")
    return [*sections, 0, 0, 0][:4]
