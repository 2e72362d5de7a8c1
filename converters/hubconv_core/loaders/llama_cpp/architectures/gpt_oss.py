"""OpenAI's gpt-oss."""

from hubconv_core.loaders.llama_cpp.architecture import Changes, Head
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.architectures.llama_like import (
    EXPERTS_OF_USUAL_SIZE,
    LOCAL_EXPERTS,
    LlamaLike,
)
from hubconv_core.loaders.llama_cpp.changes import Cut, Reshaped, Transposed
from hubconv_core.loaders.llama_cpp.name_table import inside, with_biases
from hubconv_core.loaders.llama_cpp.stated import Settings, StoredModel

_EXPERTS = {
    **with_biases({"router": "ffn_gate_inp"}),
    "experts.gate_up_proj": "gate_up_alternating.weight",
    "experts.gate_up_proj_bias": "gate_up_alternating.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


class GptOss(LlamaLike):
    kind = "gpt-oss"
    block_names = {
        **names.POST_ATTENTION_NORMS,
        **names.ATTENTION_WITH_BIASES,
        "self_attn.sinks": "attn_sinks.weight",
        **inside("mlp", _EXPERTS),
    }
    other_block_names = {}
    head = Head.OWN
    own_setting_names = LOCAL_EXPERTS
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "sliding_window": 128,
    }
    assumes = {"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    stated = EXPERTS_OF_USUAL_SIZE
    # llama.cpp rounds the ends of YaRN's ramp to whole dimensions, which this model does not.
    yarn_assumes = {"beta_fast": 32, "beta_slow": 1}
    window_period = 2

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        # The file cannot say so, and every release of this model has it.
        if settings["rope_parameters"]["rope_type"] == "yarn":
            settings["rope_parameters"]["truncate"] = False
        return settings

    def changes(self) -> Changes:
        experts = self.settings.count("num_experts")
        width = self.width
        # A row of the gate and a row of the up projection alternate, so the cut is through each pair.
        changes: Changes = {
            "gate_up_alternating.weight": [
                Transposed(),
                Reshaped(saved=(experts, -1, width), in_gguf=(-1, 2, width)),
            ],
            "gate_up_alternating.bias": [Reshaped(saved=(experts, -1), in_gguf=(-1, 2))],
            "ffn_down_exps.weight": [Transposed()],
        }
        for role in ("ffn_gate_exps", "ffn_up_exps"):
            changes[f"{role}.weight"] = [Reshaped(saved=(-1, 1, width), in_gguf=(experts, -1, width))]
            changes[f"{role}.bias"] = [Reshaped(saved=(-1, 1), in_gguf=(experts, -1))]
        return changes

    def cuts(self) -> dict[str, Cut]:
        return {"gate_up_alternating": Cut({"ffn_gate_exps": 1, "ffn_up_exps": 1}, axis=1)}
