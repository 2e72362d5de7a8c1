"""The stages of a tokenizer.json that cut a text as each of llama.cpp's algorithms does."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.errors import HubconvError
from hubconv_core.loaders.llama_cpp.tokenizer.algorithms import (
    CONTINUATION,
    LOWERCASE_KEY,
    STRIP_ACCENTS_KEY,
    implied_merges,
)
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import BYTE_LEVEL, SPACE
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import UNMERGED_SCORE

Described = dict[str, Any]
# llama.cpp's other names for each split, most of which its converter gives to one model's tokenizer.
_OTHER_NAMES = {
    "gpt-2": "phi-2 olmo mpt modern-bert roberta-bpe jina-v2-code exaone4 granite-docling trillion",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 lfm2 glm4 glm5",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 hunyuan solar-open megrez",
    "tekken": "pixtral",
    "gpt-4o": "llama4 minimax-m2",
    "deepseek-v3": "hunyuan-dense joyai-llm",
    "tiny_aya": "cohere2moe",
}
_USUAL_NAME = {other: usual for usual, others in _OTHER_NAMES.items() for other in others.split()}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_UNMARK_SPACES = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def stages_of(
    keys: Mapping[str, Any], tokens: Sequence[str], types: Sequence[int], unknown: int | None
) -> Described:
    algorithm = keys.get(Keys.Tokenizer.MODEL)
    if algorithm == "gpt2":
        return _byte_level(keys, tokens)
    if algorithm in ("llama", "gemma4"):
        return _merged_pieces(keys, tokens, types, unknown)
    if algorithm == "bert" and unknown is not None:
        return _word_pieces(keys, tokens, types, unknown)
    if algorithm == "t5":
        return _unigram(keys, tokens, unknown)
    raise _no_equal(f"a tokenizer of the kind {str(algorithm)[:100]}")


def _bpe(tokens: Sequence[str], merges: Sequence[Sequence[str]], **settings: object) -> Described:
    return {
        "type": "BPE",
        **settings,
        "vocab": {token: n for n, token in enumerate(tokens)},
        "merges": merges,
    }


def _stored_merges(keys: Mapping[str, Any]) -> list[list[str]]:
    return [merge.split(" ", 1) for merge in keys[Keys.Tokenizer.MERGES]]


def _byte_level(keys: Mapping[str, Any], tokens: Sequence[str]) -> Described:
    name = keys.get(Keys.Tokenizer.PRE, "default")
    split = BYTE_LEVEL.get(_USUAL_NAME.get(name, name))
    if split is None:
        raise _no_equal(f"the pre-tokenizer {str(name)[:100]}")
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, _TO_BYTES]},
        "model": _bpe(tokens, _stored_merges(keys), ignore_merges=split.skips_merges),
        "decoder": _TO_BYTES,
    }


def _merged_pieces(
    keys: Mapping[str, Any], tokens: Sequence[str], types: Sequence[int], unknown: int | None
) -> Described:
    if keys[Keys.Tokenizer.MODEL] == "gemma4":
        merges = _stored_merges(keys)
    else:
        scores = keys[Keys.Tokenizer.SCORES]
        normal = [number for number, kind in enumerate(types) if kind == TokenType.NORMAL]
        best_first = sorted(normal, key=lambda number: -scores[number])
        results = [tokens[number] for number in best_first if scores[number] > UNMERGED_SCORE]
        merges = implied_merges(results, {tokens[number]: number for number in normal})
    normalizers: list[Described] = [_MARK_SPACES]
    decoders: list[Described] = [_UNMARK_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if keys.get(Keys.Tokenizer.ADD_PREFIX, keys[Keys.Tokenizer.MODEL] == "llama"):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown_token = None if unknown is None else tokens[unknown]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "model": _bpe(tokens, merges, unk_token=unknown_token, fuse_unk=True, byte_fallback=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _word_pieces(
    keys: Mapping[str, Any], tokens: Sequence[str], types: Sequence[int], unknown: int
) -> Described:
    def piece(token: str, kind: int) -> str:
        if kind != TokenType.NORMAL:
            return token
        return token.removeprefix(SPACE) if token.startswith(SPACE) else CONTINUATION + token

    pieces = list(map(piece, tokens, types))
    lowercases = keys.get(LOWERCASE_KEY, True)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": keys.get(STRIP_ACCENTS_KEY, lowercases),
            "lowercase": lowercases,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": pieces[unknown],
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": 100,
            "vocab": {each: number for number, each in enumerate(pieces)},
        },
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
    }


def _unigram(keys: Mapping[str, Any], tokens: Sequence[str], unknown: int | None) -> Described:
    scheme = "always" if keys.get(Keys.Tokenizer.ADD_PREFIX) else "never"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    steps = (
        [{"type": "WhitespaceSplit"}, metaspace] if keys.get(Keys.Tokenizer.REMOVE_EXTRA_WS) else [metaspace]
    )
    normalizer = None
    if character_map := bytes(byte % 256 for byte in keys.get(Keys.Tokenizer.PRECOMPILED_CHARSMAP, ())):
        normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map).decode()}
    pieces = list(zip(tokens, keys[Keys.Tokenizer.SCORES], strict=False))
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": pieces},
        "decoder": metaspace,
    }


def _no_equal(what: str) -> HubconvError:
    return HubconvError(
        f"The GGUF has {what}, for which hubconv knows no tokenizer.json.", "Convert the original model."
    )
