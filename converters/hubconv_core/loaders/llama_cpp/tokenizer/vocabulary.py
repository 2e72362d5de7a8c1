"""The tokens of a tokenizer.json or a SentencePiece model, typed as llama.cpp needs them.

The types follow src/llama-vocab.cpp of llama.cpp b9222.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.blob import Blob
from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import (
    SPACE,
    adds_space_in_front,
    byte_level_name,
    is_byte_level,
    no_equal,
)

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_LOOKS_SPECIAL = re.compile("<[|\uff5c].*[|\uff5c]>|<unused\\d*>")
# llama.cpp hides control tokens from its output, and its parser of Gemma 4's answers has to see these.
_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
UNMERGED_SCORE = -1e9


@dataclass(frozen=True, kw_only=True)
class TokenizerRules:
    """Where llama.cpp treats an architecture's tokenizer differently from what its files say."""

    # Its own name for a pre-tokenizer, by the usual name.
    pre_tokenizer_names: Mapping[str, str] = field(default_factory=dict)
    # Whether it merges by Gemma 4's algorithm, and not by SentencePiece's.
    has_own_bpe: bool = False


@dataclass
class Vocabulary:
    # llama.cpp's name for the algorithm, and that algorithm's own keys.
    model: str
    keys: dict[str, Value]
    tokens: dict[int, str]
    # Where a token is not a normal one.
    types: dict[int, TokenType] = field(default_factory=dict)
    scores: dict[int, float] | None = None
    added: set[int] = field(default_factory=set)

    def add(self, number: int, token: Mapping[str, Any]) -> None:
        text = token["content"]
        if (token.get("special") or _LOOKS_SPECIAL.fullmatch(text)) and not _SHOWN.fullmatch(text):
            self.types[number] = (
                TokenType.UNKNOWN if self.types.get(number) == TokenType.UNKNOWN else TokenType.CONTROL
            )
        elif self.model == "gemma4" and self.tokens.get(number) == text and not text.strip(f"{SPACE}\n\t"):
            # Runs of blanks are reached by merging.
            return
        else:
            # llama.cpp looks for these in the text before it marks spaces.
            self.types[number] = TokenType.USER_DEFINED
            text = text if self.model == "gpt2" else text.replace(SPACE, " ")
        self.tokens[number] = text
        self.added.add(number)


def from_tokenizer_json(tokenizer: Mapping[str, Any], rules: TokenizerRules) -> Vocabulary:
    model = tokenizer["model"]
    if (
        model.get("type", "BPE") != "BPE"
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
    ):
        raise no_equal(f"this kind of {model.get('type')} model")
    ids = model["vocab"]
    tokens = {number: token for token, number in ids.items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if is_byte_level(tokenizer):
        name = byte_level_name(tokenizer)
        name = rules.pre_tokenizer_names.get(name, name)
        vocabulary = Vocabulary("gpt2", {Keys.Tokenizer.PRE: name, Keys.Tokenizer.MERGES: merges}, tokens)
    else:
        adds_space = adds_space_in_front(tokenizer)
        types = {number: TokenType.BYTE for number, token in tokens.items() if _BYTE.fullmatch(token)}
        if not model.get("byte_fallback") or not types:
            raise no_equal("BPE without byte fallback")
        if model.get("unk_token") in ids:
            types[ids[model["unk_token"]]] = TokenType.UNKNOWN
        if rules.has_own_bpe and not adds_space:
            vocabulary = Vocabulary(
                "gemma4", {Keys.Tokenizer.MERGES: merges, Keys.Tokenizer.ADD_PREFIX: False}, tokens, types
            )
        else:
            # SentencePiece joins the pair whose result scores highest, so a merge's rank gives the score.
            ranked = reversed(list(enumerate(merges)))
            scores = {ids[merge.replace(" ", "", 1)]: -float(rank) for rank, merge in ranked}
            vocabulary = Vocabulary("llama", {Keys.Tokenizer.ADD_PREFIX: adds_space}, tokens, types, scores)
    for token in tokenizer.get("added_tokens") or ():
        vocabulary.add(token["id"], token)
    return vocabulary


def from_sentencepiece(blob: Blob) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=blob.read(0, blob.size))
    numbers = range(model.vocab_size())
    kinds = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    types = {number: kind for kind, test in kinds.items() for number in numbers if test(number)}
    scores = {number: model.get_score(number) for number in numbers}
    # BPE's scores are ranks, and a unigram model's are logarithms.
    if not all(score.is_integer() for score in scores.values()) or TokenType.BYTE not in types.values():
        raise no_equal("a SentencePiece model other than BPE with byte fallback")
    normalized = model.normalize("\ufb01  A")
    if normalized.removeprefix(SPACE) != f"\ufb01{SPACE}{SPACE}A":
        raise no_equal("a SentencePiece model that normalizes text")
    tokens = {number: model.id_to_piece(number) for number in numbers}
    return Vocabulary(
        "llama", {Keys.Tokenizer.ADD_PREFIX: normalized.startswith(SPACE)}, tokens, types, scores
    )
