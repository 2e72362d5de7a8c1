"""Reads the files that a tokenizer is saved as where there is no tokenizer.json."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file, sentencepiece
from hubconv_core.formats.byte_spelling import spelled
from hubconv_core.loaders.llama_cpp.tokenizer.algorithms import (
    byte_level,
    implied_merges,
    unigram,
    word_pieces,
)
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import BYTE_LEVEL, no_equal
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import MAX_TOKENS, TokenizerRules, Vocabulary
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES

# vocab.json does not say how a text is cut. The tokenizer's class does, or else the model's type.
_SPLITS = {
    **dict.fromkeys(("GPT2Tokenizer", "CodeGenTokenizer", "RobertaTokenizer", "gpt2", "roberta"), "gpt-2"),
    **dict.fromkeys(("Qwen2Tokenizer", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "qwen2"),
    "Qwen3_5Tokenizer": "qwen35",
}


@dataclass(frozen=True)
class SavedTokenizer:
    files: Mapping[str, Blob]
    # What tokenizer_config.json says, and the model's type.
    settings: Mapping[str, Any]
    model_type: str
    rules: TokenizerRules

    @property
    def class_name(self) -> str:
        return str(self.settings.get("tokenizer_class") or self.model_type).removesuffix("Fast")

    def content(self, name: str) -> bytes:
        blob = self.files[name]
        if blob.size > MAX_TOKENIZER_BYTES:
            raise HubconvError(
                f"{name} is over {MAX_TOKENIZER_BYTES:,} bytes.", "Check that it is a tokenizer."
            )
        return blob.read(0, blob.size)

    def lines(self, name: str) -> list[str]:
        # `splitlines` would cut at characters that are tokens themselves.
        text = self.content(name).decode("utf-8-sig").replace("\r\n", "\n")
        return text.removesuffix("\n").split("\n")

    def json(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            return {}
        return json_file.read_object(self.files[name], MAX_TOKENIZER_BYTES, 4 * MAX_TOKENS)


def _sentencepiece(saved: SavedTokenizer, name: str) -> Vocabulary:
    model = sentencepiece.parse(saved.content(name))
    if model is None:
        raise ValueError("it is no SentencePiece model")
    pieces = dict(enumerate(model.pieces))
    types = {number: TokenType(piece.type) for number, piece in pieces.items()}
    if not model.is_bpe:
        vocabulary = unigram(
            [(piece.text, piece.score) for piece in model.pieces],
            saved.rules,
            character_map=model.character_map,
            adds_space=model.adds_space_in_front,
            merges_spaces=model.merges_spaces,
        )
        vocabulary.types = types
        vocabulary.roles = {"unknown": model.id_of("unknown") or 0}
        # T5's tokenizer ends each text, and its files do not say so.
        if (end := model.id_of("end")) is not None and model.id_of("start") is None:
            vocabulary.after = [end]
        return vocabulary
    if TokenType.BYTE not in types.values():
        raise no_equal("BPE without byte fallback")
    if model.character_map or model.merges_spaces:
        raise no_equal("a SentencePiece model that normalizes text")
    vocabulary = Vocabulary(
        "llama",
        {Keys.Tokenizer.ADD_PREFIX: model.adds_space_in_front},
        {number: piece.text for number, piece in pieces.items()},
        {number: kind for number, kind in types.items() if kind != TokenType.USER_DEFINED},
        {number: piece.score for number, piece in pieces.items()},
    )
    vocabulary.usually_adds_bos = True
    return vocabulary


def _tekken(saved: SavedTokenizer, name: str) -> Vocabulary:
    """Reads Mistral's own file, in which the special tokens come before the ranked ones."""
    described = saved.json(name)
    settings = described["config"]
    if (settings["pattern"],) != BYTE_LEVEL["tekken"].patterns:
        raise no_equal(f"the split {str(settings['pattern'])[:300]}")
    first = min(settings["default_num_special_tokens"], MAX_TOKENS)
    ranked = described["vocab"][: settings["default_vocab_size"] - first]
    vocabulary = _from_ranks([each["token_bytes"] for each in ranked], first, "tekken", saved.rules)
    named = {each["rank"]: each["token_str"] for each in described["special_tokens"]}
    for number in range(first):
        vocabulary.add(number, {"content": named.get(number, f"<SPECIAL_{number}>"), "special": True})
    ids = {text: number for number, text in named.items()}
    vocabulary.before = [ids["<s>"]]
    vocabulary.roles = {"eos": ids["</s>"]}
    return vocabulary


def _tiktoken(saved: SavedTokenizer, name: str) -> Vocabulary:
    """Reads Kimi's ranks. Its split is only in its Python code, so no other model's can be known."""
    if saved.class_name != "TikTokenTokenizer":
        raise no_equal(f"tiktoken's ranks with the code of {saved.class_name[:100]}")
    by_rank = {int(line.split()[1]): line.split()[0] for line in saved.lines(name) if line.strip()}
    return _from_ranks([by_rank[rank] for rank in range(len(by_rank))], 0, "kimi-k2", saved.rules)


def _from_ranks(encoded: Sequence[str], first: int, split: str, rules: TokenizerRules) -> Vocabulary:
    tokens = [spelled(base64.b64decode(each)) for each in encoded]
    merges = implied_merges(tokens, {token: rank for rank, token in enumerate(tokens)})
    return byte_level(dict(enumerate(tokens, first)), list(map(" ".join, merges)), split, rules)


def _vocabulary_and_merges(saved: SavedTokenizer, name: str) -> Vocabulary:
    if saved.class_name not in _SPLITS or saved.settings.get("add_prefix_space"):
        raise no_equal(f"a vocab.json whose split is only in the code of {saved.class_name[:100]}")
    ids = saved.json(name)
    merges = [line for line in saved.lines("merges.txt") if line and not line.startswith("#version")]
    tokens = {number: token for token, number in ids.items()}
    vocabulary = byte_level(tokens, merges, _SPLITS[saved.class_name], saved.rules)
    if saved.class_name.lower().startswith("roberta"):
        vocabulary.before = [ids["<s>"]]
        vocabulary.after = [ids["</s>"]]
        vocabulary.doubles_separator = True
    return vocabulary


def _word_list(saved: SavedTokenizer, name: str) -> Vocabulary:
    settings = saved.settings
    if "bert" not in saved.class_name.lower() or "japanese" in saved.class_name.lower():
        raise no_equal(f"a vocab.txt for {saved.class_name[:100]}")
    if not settings.get("tokenize_chinese_chars", True):
        raise no_equal("WordPiece that keeps Chinese characters together")
    pieces = saved.lines(name)
    lowercases = bool(settings.get("do_lower_case", True))
    strips_accents = lowercases if settings.get("strip_accents") is None else bool(settings["strip_accents"])
    vocabulary = word_pieces(dict(enumerate(pieces)), lowercases=lowercases, strips_accents=strips_accents)
    ids = {piece: number for number, piece in enumerate(pieces)}
    for special in ids.keys() & {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}:
        vocabulary.add(ids[special], {"content": special, "special": True})
    vocabulary.before = [ids["[CLS]"]]
    vocabulary.after = [ids["[SEP]"]]
    vocabulary.roles = {"unknown": ids["[UNK]"]}
    return vocabulary


# The first of these files that a source has is read.
READERS: dict[str, Callable[[SavedTokenizer, str], Vocabulary]] = {
    "tokenizer.model": _sentencepiece,
    "spiece.model": _sentencepiece,
    "tekken.json": _tekken,
    "tiktoken.model": _tiktoken,
    "vocab.json": _vocabulary_and_merges,
    "vocab.txt": _word_list,
}
