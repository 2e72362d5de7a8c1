"""A tokenizer's tokens, typed as llama.cpp needs them.

The types follow src/llama-vocab.cpp of llama.cpp b9222.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType

from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import (
    SPACE,
)

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LOOKS_SPECIAL = re.compile("<[|\uff5c].*[|\uff5c]>|<unused\\d*>")
# llama.cpp hides control tokens from its output, and its parser of Gemma 4's answers has to see these.
_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
UNMERGED_SCORE = -1e9
MAX_TOKENS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class TokenizerRules:
    """Where llama.cpp treats an architecture's tokenizer differently from what its files say."""

    # Its own name for a pre-tokenizer, by the usual name.
    pre_tokenizer_names: Mapping[str, str] = field(default_factory=dict)
    # Whether it merges by Gemma 4's algorithm, and not by SentencePiece's.
    has_own_bpe: bool = False
    # Whether a character may be unknown where the original spells it in bytes. Chat needs its newlines.
    may_lose_bytes: bool = False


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
    # The tokens that the tokenizer puts before and after each text.
    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    # Whether it puts the `bos` token first unless its settings say otherwise.
    usually_adds_bos: bool = False
    # Whether two texts of a pair have two tokens between them, as in RoBERTa.
    doubles_separator: bool = False
    # The ids of tokens such as `unknown`, where no settings file states them.
    roles: dict[str, int] = field(default_factory=dict)
    # Where llama.cpp will cut a text otherwise than the original.
    notes: list[str] = field(default_factory=list)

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
            text = text if self.model in ("gpt2", "t5") else text.replace(SPACE, " ")
        self.tokens[number] = text
        self.added.add(number)
