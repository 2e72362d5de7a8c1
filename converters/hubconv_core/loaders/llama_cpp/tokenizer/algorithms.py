"""The vocabulary of each of llama.cpp's algorithms, whatever file the tokens came from."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from gguf import Keys, TokenType

from hubconv_core.formats.gguf import Value
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import CASE_SENSITIVE, SPACE, no_equal
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import BYTE_TOKEN, TokenizerRules, Vocabulary

CONTINUATION = "##"
_LONGEST_MERGED_TOKEN = 1000
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"


def byte_level(tokens: dict[int, str], merges: list[str], split: str, rules: TokenizerRules) -> Vocabulary:
    name = rules.pre_tokenizer_names.get(split, split)
    vocabulary = Vocabulary("gpt2", {Keys.Tokenizer.PRE: name, Keys.Tokenizer.MERGES: merges}, tokens)
    if split in CASE_SENSITIVE:
        vocabulary.notes.append(
            "llama.cpp does not know all capitals in this tokenizer's split, so it cuts a few words with "
            "capitals inside them differently."
        )
    return vocabulary


def implied_merges(results: Iterable[str], ranks: Mapping[str, int]) -> list[list[str]]:
    """Lists every two tokens that make one of `results`, which is how tiktoken and SentencePiece merge."""
    merges = []
    for token in results:
        if len(token) > _LONGEST_MERGED_TOKEN:
            raise ValueError(f"a token has over {_LONGEST_MERGED_TOKEN:,} characters")
        halves = [[token[:end], token[end:]] for end in range(1, len(token))]
        known = [pair for pair in halves if pair[0] in ranks and pair[1] in ranks]
        merges += sorted(known, key=lambda pair: ranks[pair[0]])
    return merges


def word_pieces(pieces: Mapping[int, str], *, lowercases: bool, strips_accents: bool) -> Vocabulary:
    """Marks the pieces that start a word, where WordPiece marks those that continue one."""
    tokens = {
        number: piece.removeprefix(CONTINUATION) if piece.startswith(CONTINUATION) else SPACE + piece
        for number, piece in pieces.items()
    }
    vocabulary = Vocabulary("bert", {LOWERCASE_KEY: lowercases, STRIP_ACCENTS_KEY: strips_accents}, tokens)
    if lowercases and strips_accents:
        vocabulary.notes.append(
            "llama.cpp does not take Korean syllables apart as this tokenizer does, so Korean text gets "
            "other tokens."
        )
    else:
        vocabulary.notes.append(
            "This tokenizer keeps capitals or accents, and the file says so. Older builds of llama.cpp, such "
            "as b9222, remove both all the same, and so give other results for text that has them."
        )
    return vocabulary


def unigram(
    pieces: Sequence[tuple[str, float]],
    rules: TokenizerRules,
    *,
    character_map: bytes,
    adds_space: bool,
    merges_spaces: bool,
) -> Vocabulary:
    keys: dict[str, Value] = {
        Keys.Tokenizer.ADD_PREFIX: adds_space,
        Keys.Tokenizer.REMOVE_EXTRA_WS: merges_spaces,
    }
    if character_map:
        keys[Keys.Tokenizer.PRECOMPILED_CHARSMAP] = np.frombuffer(character_map, np.uint8)
    tokens = {number: text for number, (text, _) in enumerate(pieces)}
    scores = {number: float(score) for number, (_, score) in enumerate(pieces)}
    types = {number: TokenType.BYTE for number, text in tokens.items() if BYTE_TOKEN.fullmatch(text)}
    vocabulary = Vocabulary("t5", keys, tokens, types, scores)
    if types and not rules.may_lose_bytes:
        raise no_equal("a Unigram model that falls back to bytes")
    if types:
        vocabulary.notes.append(
            "This tokenizer spells a character that it lacks in bytes, and llama.cpp takes it as unknown."
        )
    return vocabulary
