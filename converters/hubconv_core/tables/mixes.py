"""GGUF's mixes, such as Q4_K_M: one scheme for most matrices, and finer ones for the sensitive few.

The rules for language models are those of `llama_tensor_get_type` in src/llama-quant.cpp, llama.cpp f5e6915.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hubconv_core.tables.schemes import (
    BF16,
    FP16,
    FP32,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Scheme,
)


@dataclass(frozen=True)
class Position:
    """A tensor's place among the model's tensors of its kind, and what else the rules ask about."""

    index: int
    count: int
    queries_per_key: int
    experts: int
    has_importance: bool


def _always(_position: Position) -> bool:
    return True


def _first_two(position: Position) -> bool:
    return position.index < 2


def _first_four(position: Position) -> bool:
    return position.index < 4


def _first_sixteenth(position: Position) -> bool:
    return position.index < position.count // 16


def _first_eighth(position: Position) -> bool:
    return position.index < position.count // 8


def _first_eighth_with_importance(position: Position) -> bool:
    return position.has_importance and _first_eighth(position)


def _without_importance(position: Position) -> bool:
    return not position.has_importance


def _first_eighth_without_importance(position: Position) -> bool:
    return _without_importance(position) and _first_eighth(position)


def _middle(position: Position) -> bool:
    return position.count // 8 <= position.index < 7 * position.count // 8


def _ends_and_every_third(position: Position) -> bool:
    return not _middle(position) or (position.index - position.count // 8) % 3 == 2


def _ends_and_every_third_with_8_experts(position: Position) -> bool:
    return position.experts == 8 and _ends_and_every_third(position)


def _four_experts_or_more(position: Position) -> bool:
    return position.experts >= 4


def _few_key_heads(position: Position) -> bool:
    return position.queries_per_key >= 4


# Each finer scheme, with the test of whether a tensor gets it. The first that passes wins.
Lifts = tuple[tuple[Scheme, Callable[[Position], bool]], ...]


@dataclass(frozen=True, kw_only=True)
class LanguageModelLifts:
    """Other schemes, mostly finer, for the head, the embedding and the projections of each layer."""

    head: Scheme = Q6_K
    # A tied embedding gets the head's instead.
    embedding: Scheme | None = None
    query_and_key: Scheme | None = None
    value: Lifts = ()
    gate_and_up: Lifts = ()
    down: Lifts = ()
    output: Scheme | None = None
    output_with_8_experts: Scheme | None = None
    key_and_value_with_8_experts: Scheme = Q8_0
    lifts_values_at_70b: bool = True
    # If not, they are counted one by one, so that a layer with shared experts counts twice.
    places_experts_by_layer: bool = True


@dataclass(frozen=True, kw_only=True)
class DenoiserLifts:
    """Finer schemes for attention's value projection, a fused qkv and the feed-forward's down projection."""

    value: Scheme | None = None
    qkv: Scheme | None = None
    down: Scheme | None = None


_NO_DENOISER_LIFTS = DenoiserLifts()


@dataclass(frozen=True)
class Mix:
    name: str
    summary: str
    base: Scheme
    # None if every matrix of a language model gets `base`.
    language_model: LanguageModelLifts | None = None
    denoiser: DenoiserLifts = _NO_DENOISER_LIFTS
    # Its name in `gguf.LlamaFileType`, where that is not MOSTLY_ and its own name.
    file_type: str | None = None
    # If set, `base` is for experts alone, and the other matrices get this.
    beside_experts: Scheme | None = None


def _iq2_lifts(finer: Scheme, output: Scheme | None = None) -> LanguageModelLifts:
    return LanguageModelLifts(
        head=Q5_K,
        embedding=finer,
        value=((Q4_K, _few_key_heads), (Q4_K, _four_experts_or_more), (finer, _always)),
        down=((finer, _first_eighth),),
        output=output,
        output_with_8_experts=Q5_K,
        key_and_value_with_8_experts=Q4_K,
        lifts_values_at_70b=False,
        places_experts_by_layer=False,
    )


_SENSITIVE_TO_Q6_K = ((Q6_K, _ends_and_every_third),)
_IQ4_LIFTS = LanguageModelLifts(
    value=((Q5_K, _few_key_heads),),
    down=((Q5_K, _first_eighth_without_importance),),
    output_with_8_experts=Q5_K,
)
_IQ3_S_LIFTS = LanguageModelLifts(value=((Q4_K, _few_key_heads),), output_with_8_experts=Q5_K)

MIXES = (
    Mix("f32", "32-bit float", FP32, file_type="ALL_F32"),
    Mix("f16", "16-bit float", FP16),
    Mix("bf16", "16-bit brain float", BF16),
    Mix("q8_0", "8.5 bits a weight; also plain `gguf`", Q8_0),
    Mix("q6_k", "6.6 bits a weight", Q6_K, LanguageModelLifts()),
    Mix(
        "q5_k_m",
        "5.5 bits, and 6.6 for sensitive layers",
        Q5_K,
        LanguageModelLifts(value=_SENSITIVE_TO_Q6_K, down=_SENSITIVE_TO_Q6_K),
        DenoiserLifts(value=Q6_K, qkv=Q6_K, down=Q6_K),
    ),
    Mix("q5_k_s", "5.5 bits a weight", Q5_K, LanguageModelLifts()),
    Mix("q5_1", "6 bits a weight, in blocks of 32", Q5_1, LanguageModelLifts()),
    Mix(
        "q5_0",
        "5.5 bits a weight, in blocks of 32",
        Q5_0,
        LanguageModelLifts(down=((Q5_1, _first_eighth_with_importance),)),
    ),
    Mix(
        "q4_k_m",
        "4.5 bits, and up to 6.6 for sensitive layers",
        Q4_K,
        LanguageModelLifts(value=_SENSITIVE_TO_Q6_K, down=_SENSITIVE_TO_Q6_K, output_with_8_experts=Q5_K),
        DenoiserLifts(value=Q6_K, qkv=Q5_K, down=Q6_K),
    ),
    Mix(
        "q4_k_s",
        "4.5 bits a weight",
        Q4_K,
        LanguageModelLifts(
            value=((Q5_K, _first_four),), down=((Q5_K, _first_eighth),), output_with_8_experts=Q5_K
        ),
    ),
    Mix("q4_1", "5 bits a weight, in blocks of 32", Q4_1, LanguageModelLifts()),
    Mix(
        "q4_0",
        "4.5 bits a weight, in blocks of 32",
        Q4_0,
        LanguageModelLifts(down=((Q4_1, _first_eighth_with_importance),)),
    ),
    Mix(
        "q3_k_l",
        "3.4 bits, and up to 5.5 for sensitive layers",
        Q3_K,
        LanguageModelLifts(value=((Q5_K, _always),), down=((Q5_K, _always),), output=Q5_K),
        DenoiserLifts(value=Q5_K, qkv=Q4_K, down=Q5_K),
    ),
    Mix(
        "q3_k_m",
        "3.4 bits, and 4.5 for sensitive layers",
        Q3_K,
        LanguageModelLifts(
            value=((Q5_K, _first_two), (Q4_K, _always)),
            down=((Q5_K, _first_sixteenth), (Q4_K, _always)),
            output=Q4_K,
            output_with_8_experts=Q5_K,
        ),
        DenoiserLifts(value=Q4_K, qkv=Q4_K, down=Q4_K),
    ),
    Mix("q3_k_s", "3.4 bits a weight", Q3_K, LanguageModelLifts(output_with_8_experts=Q5_K)),
    Mix(
        "q2_k",
        "2.6 bits, and 3.4 for sensitive layers",
        Q2_K,
        LanguageModelLifts(
            value=((Q4_K, _few_key_heads), (Q3_K, _always)),
            down=((Q3_K, _always),),
            output=Q3_K,
            output_with_8_experts=Q5_K,
        ),
        DenoiserLifts(value=Q3_K, down=Q3_K),
    ),
    Mix("iq4_nl", "4.5 bits on uneven levels, in blocks of 32", IQ4_NL, _IQ4_LIFTS),
    Mix("iq4_xs", "4.25 bits on uneven levels", IQ4_XS, _IQ4_LIFTS),
    Mix(
        "iq3_m",
        "3.4 bits on a grid, and 4.5 for sensitive layers",
        IQ3_S,
        LanguageModelLifts(
            value=((Q4_K, _always),),
            down=((Q4_K, _first_eighth), (Q4_K, _ends_and_every_third_with_8_experts)),
            output=Q4_K,
            output_with_8_experts=Q5_K,
        ),
    ),
    Mix("iq3_s", "3.4 bits on a grid", IQ3_S, _IQ3_S_LIFTS),
    Mix(
        "iq3_xs",
        "3.1 and 3.4 bits on a grid; needs an importance matrix",
        IQ3_S,
        replace(_IQ3_S_LIFTS, query_and_key=IQ3_XXS, gate_and_up=((IQ3_XXS, _middle),)),
    ),
    Mix(
        "iq3_xxs",
        "3.1 bits on a grid; needs an importance matrix",
        IQ3_XXS,
        LanguageModelLifts(
            head=Q5_K,
            embedding=IQ3_S,
            query_and_key=IQ2_S,
            value=((Q4_K, _few_key_heads), (IQ3_S, _without_importance)),
            down=((Q4_K, _first_eighth_without_importance), (Q3_K, _without_importance)),
            output=IQ3_S,
            output_with_8_experts=Q5_K,
        ),
    ),
    Mix(
        "iq2_m",
        "2.6 bits on a grid, and 3.4 for sensitive layers; needs an importance matrix",
        IQ2_S,
        _iq2_lifts(IQ3_S, output=IQ3_S),
    ),
    Mix(
        "iq2_s",
        "2.3 bits on a grid, and 3.4 for sensitive layers; needs an importance matrix",
        IQ2_XS,
        _iq2_lifts(IQ3_S, output=IQ3_S),
    ),
    Mix("iq2_xs", "2.3 bits on a grid; needs an importance matrix", IQ2_XS, _iq2_lifts(Q2_K)),
    Mix("iq2_xxs", "2.1 bits on a grid; needs an importance matrix", IQ2_XXS, _iq2_lifts(Q2_K)),
    Mix(
        "mxfp4",
        "4.25-bit floats for experts, and 8.5 bits for the rest",
        MXFP4,
        file_type="MOSTLY_MXFP4_MOE",
        beside_experts=Q8_0,
    ),
)
# In a model of 70B parameters the value projections are so small that more bits cost little.
VALUE_LIFTS_AT_70B = {Q3_K: Q5_K, Q4_K: Q5_K}

_FALCON_DOWN: dict[str, Lifts] = {
    "q4_k_m": ((Q6_K, _first_sixteenth), (Q5_K, _ends_and_every_third)),
    "q4_k_s": (),
    "q3_k_l": ((Q4_K, _always),),
    "q3_k_m": ((Q5_K, _first_sixteenth), (Q4_K, _ends_and_every_third)),
}
# In any other mix, attention's output gets the base scheme.
_FALCON_OUTPUT = {"q3_k_l": Q4_K, "iq2_m": IQ3_S, "iq2_s": IQ3_S}
FALCON_LIFTS = {
    mix.name: replace(
        mix.language_model,
        head=Q8_0,
        down=_FALCON_DOWN.get(mix.name, mix.language_model.down),
        output=_FALCON_OUTPUT.get(mix.name),
    )
    for mix in MIXES
    if mix.language_model
}
