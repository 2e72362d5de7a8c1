"""GGUF's mixes, such as Q4_K_M: one scheme for most matrices, and finer ones for the sensitive few.

The rules for language models are those of `llama_tensor_get_type` in src/llama-quant.cpp, llama.cpp b9222.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hubconv_core.tables.schemes import (
    BF16,
    FP16,
    FP32,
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


def _ends_and_every_third(position: Position) -> bool:
    if _first_eighth(position) or position.index >= 7 * position.count // 8:
        return True
    return (position.index - position.count // 8) % 3 == 2


def _few_key_heads(position: Position) -> bool:
    return position.queries_per_key >= 4


# Each finer scheme, with the test of whether a tensor gets it. The first that passes wins.
Lifts = tuple[tuple[Scheme, Callable[[Position], bool]], ...]


@dataclass(frozen=True, kw_only=True)
class LanguageModelLifts:
    """Finer schemes for the output head, and for attention's and the feed-forward's projections."""

    head: Scheme = Q6_K
    value: Lifts = ()
    down: Lifts = ()
    output: Scheme | None = None
    output_with_8_experts: Scheme | None = None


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


_SENSITIVE_TO_Q6_K = ((Q6_K, _ends_and_every_third),)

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
)
# In a model of 70B parameters the value projections are so small that more bits cost little.
VALUE_LIFTS_AT_70B = {Q3_K: Q5_K, Q4_K: Q5_K}
