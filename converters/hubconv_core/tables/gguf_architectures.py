"""Where llama.cpp treats the tensors of one architecture unlike those of others.

The facts are from src/llama-quant.cpp, src/models/ and conversion/ of llama.cpp f5e6915. Each pattern is
searched for in a tensor's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hubconv_core.tables.mixes import FALCON_LIFTS, LanguageModelLifts


@dataclass(frozen=True, kw_only=True)
class Exceptions:
    # Small matrices that stay in F32.
    wide: tuple[str, ...] = ()
    # Matrices that are not quantized.
    sensitive: tuple[str, ...] = ()
    # Matrices that get Q8_0 in every quantized mix.
    eight_bit: tuple[str, ...] = ()
    # What replaces a mix's usual lifts, by the mix's name.
    lifts: Mapping[str, LanguageModelLifts] = field(default_factory=dict)
    # llama.cpp takes it for a model of 70B parameters if it has this many layers, and at least this many
    # queries for each key.
    layers_at_70b: int | None = None
    queries_per_key_at_70b: int = 0


EVERYWHERE = Exceptions(
    # llama.cpp adds or convolves with these, or needs them exact to choose experts.
    wide=(
        *("norm", "ffn_gate_inp", r"conv(?!\.(in|out)_proj)", "pos_embd", "position_embd", "token_types"),
        *("rel_b", r"\.rel_pos", "engram_gate", r"altup_\w+_coef"),
        r"time_mix_(first|[wva][012]|g[12]|decay|lerp|r_k|k_[ak])",
    ),
    sensitive=("per_layer_model_proj", "altup", "laurel", r"indexer\.[qk]_proj"),
)
# llama.cpp's converter leaves this one in F32, and llama-quantize quantizes it all the same.
WIDE_UNLESS_QUANTIZED = "indexer.proj.weight"

_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = Exceptions(wide=(r"_clip\.", r"_res_query\.", r"\.loop_"))

# By `general.architecture`.
EXCEPTIONS = {
    "deci": Exceptions(layers_at_70b=80),
    "falcon": Exceptions(lifts=FALCON_LIFTS),
    "glm5-next": Exceptions(
        wide=("hc_(attn|ffn)_", "indexer_compressor_"),
        sensitive=("hc_", _INDEXER, r"ssm_([fg]_[ab]|beta)\.", r"attn_(kv_a_mqa|[kv]_b)\."),
        eight_bit=("attn_q_[ab]", r"nextn\.eh_proj"),
    ),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "jais2": Exceptions(layers_at_70b=68),
    "kimi-k31": Exceptions(sensitive=(_INDEXER,)),
    "limite": Exceptions(wide=(r"attn_(ve_)?gate\.", "mudd_")),
    "llama": Exceptions(layers_at_70b=80, queries_per_key_at_70b=2),
    "metis16": Exceptions(wide=("^depth_mem_", "^cont_", "(stream|ffn_exp)_embd", "attn_pass_lora", "hc_")),
    "muse-spark": Exceptions(eight_bit=("ffn_latent", r"attn_gate\.")),
    "olmo": Exceptions(layers_at_70b=80),
    "qwen2": Exceptions(layers_at_70b=80),
    "vllm-decision2": Exceptions(wide=(r"^decision\.",)),
    "xing4_0": Exceptions(wide=("hc_",)),
    "zaya1": Exceptions(wide=("ffn_router_",)),
}
