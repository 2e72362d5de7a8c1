"""Each `model_type` that can be written for llama.cpp."""

from collections.abc import Callable, Iterator

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.architecture import Architecture, text_config_of
from hubconv_core.loaders.llama_cpp.architectures import (
    bert,
    cohere,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    lfm2_audio,
    llama,
    llama4,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen4,
    qwen_linear,
    routed,
    t5,
)
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.models.placement import class_in
from hubconv_core.phrases import Phrase

# Where several are written as one architecture of llama.cpp's, its GGUF is read back as the first that fits.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "ministral": llama.Mistral,
    "ministral3": llama.Ministral3,
    "mixtral": llama.Mixtral,
    "llama4": llama4.Llama4,
    "qwen2": qwen.Qwen2,
    "qwen2_moe": qwen.Qwen2Moe,
    "qwen2_vl": qwen.Qwen2Vl,
    "qwen2_5_vl": qwen.Qwen2Vl,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_vl": qwen.Qwen3Vl,
    "qwen3_vl_moe": qwen.Qwen3VlMoe,
    "qwen3_next": qwen_linear.Qwen3Next,
    "qwen3_5": qwen_linear.Qwen35,
    "qwen3_5_moe": qwen_linear.Qwen35Moe,
    "qwen4_exp": qwen4.Qwen4Exp,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma3n": gemma4.Gemma3n,
    "gemma4": gemma4.Gemma4,
    "gemma4_unified": gemma4.Gemma4Unified,
    "phi": phi.Phi,
    "phi3": phi.Phi3,
    "deepseek_v2": deepseek.DeepseekV2,
    "deepseek_v3": deepseek.DeepseekV3,
    "deepseek_v32": deepseek.DeepseekV32,
    "kimi_k2": deepseek.DeepseekV3,
    "kimi_linear": kimi_linear.KimiLinear,
    "mistral4": deepseek.Mistral4,
    "glm": glm.Glm,
    "glm4": glm.Glm4,
    "glm4_moe": glm.Glm4Moe,
    "glm4_moe_lite": glm.Glm4MoeLite,
    "glm_moe_dsa": glm.GlmMoeDsa,
    "solar_open": glm.SolarOpen,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "granitemoeshared": granite.GraniteMoeShared,
    "granitemoehybrid": granite.GraniteHybrid,
    "olmo": olmo.Olmo,
    "olmo2": olmo.Olmo2,
    "olmo3": olmo.Olmo3,
    "olmoe": olmo.Olmoe,
    "smollm3": llama.SmolLm3,
    "cohere": cohere.Cohere,
    "cohere2": cohere.Cohere2,
    "minimax_m2": routed.MiniMaxM2,
    "dots1": routed.Dots1,
    "seed_oss": llama.SeedOss,
    "arcee": llama.Arcee,
    "ernie4_5": llama.Ernie45,
    "hunyuan_v1_dense": llama.HunyuanDense,
    "lfm2": lfm2.Lfm2,
    "lfm2_moe": lfm2.Lfm2Moe,
    "nemotron": nemotron.Nemotron,
    "nemotron_h": nemotron.NemotronH,
    "gpt2": gpt.Gpt2,
    "gpt_bigcode": gpt.GptBigCode,
    "gpt_neox": gpt.GptNeoX,
    "starcoder2": gpt.StarCoder2,
    "stablelm": gpt.StableLm,
    "bert": bert.Bert,
    "roberta": bert.Roberta,
    "xlm-roberta": bert.Roberta,
    "camembert": bert.Roberta,
    "distilbert": bert.DistilBert,
    "modernbert": bert.ModernBert,
    "nomic_bert": bert.NomicBert,
    "t5": t5.T5,
    "mt5": t5.Mt5,
    "umt5": t5.Umt5,
}
# The models that llama.cpp runs otherwise than the rest of their type, and how their config shows it.
_VARIANTS: dict[type[Architecture], tuple[type[Architecture], Callable[[ModelConfig], object]]] = {
    gemma.Gemma3: (
        gemma.EmbeddingGemma,
        lambda config: config.values.get("use_bidirectional_attention") is True,
    ),
    granite.GraniteHybrid: (
        granite.DenseGraniteHybrid,
        lambda config: config.values.get("num_local_experts") == 0,
    ),
    nemotron.NemotronH: (nemotron.NemotronHMoe, lambda config: "moe" in nemotron.stated_layers(config)),
    t5.T5: (t5.T5Encoder, t5.is_only_an_encoder),
    t5.Mt5: (t5.Mt5Encoder, t5.is_only_an_encoder),
    t5.Umt5: (t5.Umt5Encoder, t5.is_only_an_encoder),
}
# For the models whose config.json names only their class.
_BY_CLASS: dict[str, type[Architecture]] = {"Lfm2AudioForConditionalGeneration": lfm2_audio.Lfm2Audio}


def known_architecture(config: ModelConfig) -> type[Architecture] | None:
    if by_class := _BY_CLASS.get(class_in(config.values)):
        return by_class
    usual = ARCHITECTURES.get(_model_type(config).removesuffix("_text"))
    if usual in _VARIANTS:
        variant, applies = _VARIANTS[usual]
        if applies(text_config_of(config)):
            return variant
    return usual


def architecture_for(config: ModelConfig, *further_remedies: Phrase) -> type[Architecture]:
    if architecture := known_architecture(config):
        return architecture
    raise HubconvError(
        f"hubconv cannot write the model type {_model_type(config)[:100]} as GGUF. Its reference lists the "
        f"{len(ARCHITECTURES)} types that it writes.",
        "For another, make an F16 GGUF with llama.cpp's converter; hubconv can quantize that.",
        *further_remedies,
    )


def written_as(kind: str) -> Iterator[tuple[str, type[Architecture]]]:
    """Yields the model types that become this architecture of llama.cpp's, each with its rules."""
    for model_type, usual in ARCHITECTURES.items():
        variants = [_VARIANTS[usual][0]] if usual in _VARIANTS else []
        yield from ((model_type, each) for each in (usual, *variants) if each.kind == kind)


def _model_type(config: ModelConfig) -> str:
    return str(text_config_of(config).values.get("model_type", config.values.get("model_type")))
