"""Reads a tokenizer.json, which says in full how it cuts a text."""

import base64
from collections.abc import Mapping
from typing import Any

from gguf import Keys, TokenType

from hubconv_core.errors import some_of
from hubconv_core.loaders.llama_cpp.tokenizer.algorithms import CONTINUATION, byte_level, unigram, word_pieces
from hubconv_core.loaders.llama_cpp.tokenizer.pre_tokenizers import (
    BYTE_LEVEL,
    SPACE,
    adds_space_in_front,
    byte_level_name,
    is_byte_level,
    no_equal,
    steps,
)
from hubconv_core.loaders.llama_cpp.tokenizer.vocabulary import BYTE_TOKEN, TokenizerRules, Vocabulary

Described = Mapping[str, Any]
_RUNS_OF_SPACES = {"Regex": " {2,}"}


def from_tokenizer_json(tokenizer: Described, rules: TokenizerRules) -> Vocabulary:
    vocabulary = _vocabulary(tokenizer, rules)
    added = tokenizer.get("added_tokens") or ()
    for token in added:
        vocabulary.add(token["id"], token)
    # A mask is never part of a text to embed.
    stripping = [each["content"] for each in added if each.get("lstrip") or each.get("rstrip")]
    if stripping := [text for text in stripping if "mask" not in text.lower()]:
        vocabulary.notes.append(
            f"This tokenizer drops the spaces beside {some_of(stripping)}, and llama.cpp may keep them."
        )
    for step in steps(tokenizer.get("post_processor")):
        _read_ends(step, vocabulary)
    return vocabulary


def _vocabulary(tokenizer: Described, rules: TokenizerRules) -> Vocabulary:
    model = tokenizer["model"]
    # The oldest files state no type.
    kind = model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )
    if kind == "Unigram":
        return _unigram(tokenizer, rules)
    if kind == "WordPiece":
        return _word_pieces(tokenizer)
    if kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise no_equal(f"this kind of {kind} model")
    tokens = {number: token for token, number in model["vocab"].items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if is_byte_level(tokenizer):
        return _byte_level(tokenizer, tokens, merges, rules)
    return _merged_pieces(tokenizer, tokens, merges, rules)


def _byte_level(
    tokenizer: Described, tokens: dict[int, str], merges: list[str], rules: TokenizerRules
) -> Vocabulary:
    name = byte_level_name(tokenizer)
    vocabulary = byte_level(tokens, merges, name, rules)
    for step in steps(tokenizer.get("normalizer")):
        _note_normal_form(step, vocabulary)
    if BYTE_LEVEL[name].skips_merges != bool(tokenizer["model"].get("ignore_merges")):
        vocabulary.notes.append(
            "Either this tokenizer or llama.cpp takes a word of the vocabulary whole, where the other builds "
            "it by merges. A few rare words may so get other tokens."
        )
    return vocabulary


def _merged_pieces(
    tokenizer: Described, tokens: dict[int, str], merges: list[str], rules: TokenizerRules
) -> Vocabulary:
    """Reads BPE in SentencePiece's style, with spaces marked and bytes for unknown characters."""
    model = tokenizer["model"]
    ids = model["vocab"]
    adds_space = adds_space_in_front(tokenizer)
    types = {number: TokenType.BYTE for number, token in tokens.items() if BYTE_TOKEN.fullmatch(token)}
    if not model.get("byte_fallback") or not types:
        raise no_equal("BPE without byte fallback")
    if model.get("unk_token") in ids:
        types[ids[model["unk_token"]]] = TokenType.UNKNOWN
    if rules.has_own_bpe and not adds_space:
        return Vocabulary(
            "gemma4", {Keys.Tokenizer.MERGES: merges, Keys.Tokenizer.ADD_PREFIX: False}, tokens, types
        )
    # SentencePiece joins the pair whose result scores highest, so a merge's rank gives the score.
    ranked = reversed(list(enumerate(merges)))
    scores = {ids[merge.replace(" ", "", 1)]: -float(rank) for rank, merge in ranked}
    return Vocabulary("llama", {Keys.Tokenizer.ADD_PREFIX: adds_space}, tokens, types, scores)


def _word_pieces(tokenizer: Described) -> Vocabulary:
    model = tokenizer["model"]
    normalizers = list(steps(tokenizer.get("normalizer")))
    kinds = [step["type"] for step in (*normalizers, *steps(tokenizer.get("pre_tokenizer")))]
    if kinds != ["BertNormalizer", "BertPreTokenizer"] or model["continuing_subword_prefix"] != CONTINUATION:
        raise no_equal("WordPiece with other steps than BERT's")
    settings = normalizers[0]
    if not settings["handle_chinese_chars"]:
        raise no_equal("WordPiece that keeps Chinese characters together")
    lowercases = settings["lowercase"]
    strips_accents = lowercases if settings["strip_accents"] is None else settings["strip_accents"]
    pieces = {number: piece for piece, number in model["vocab"].items()}
    vocabulary = word_pieces(pieces, lowercases=lowercases, strips_accents=strips_accents)
    vocabulary.roles["unknown"] = model["vocab"][model["unk_token"]]
    return vocabulary


def _unigram(tokenizer: Described, rules: TokenizerRules) -> Vocabulary:
    all_steps = [*steps(tokenizer.get("normalizer")), *steps(tokenizer.get("pre_tokenizer"))]
    by_kind = {step["type"]: step for step in all_steps}
    if "Metaspace" not in by_kind:
        raise no_equal("a Unigram model that does not mark spaces")
    metaspace = by_kind["Metaspace"]
    vocabulary = unigram(
        tokenizer["model"]["vocab"],
        rules,
        character_map=base64.b64decode(by_kind.get("Precompiled", {}).get("precompiled_charsmap") or ""),
        adds_space=metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space", True),
        merges_spaces="WhitespaceSplit" in by_kind or any(map(_merges_spaces, all_steps)),
    )
    for step in all_steps:
        if step["type"] not in (
            "Metaspace",
            "Precompiled",
            "WhitespaceSplit",
            "Strip",
        ) and not _merges_spaces(step):
            _note_normal_form(step, vocabulary)
    if "WhitespaceSplit" in by_kind and Keys.Tokenizer.PRECOMPILED_CHARSMAP not in vocabulary.keys:
        vocabulary.notes.append("This tokenizer takes newlines and tabs as spaces, and llama.cpp does not.")
    if (unknown := tokenizer["model"].get("unk_id")) is not None:
        vocabulary.roles["unknown"] = unknown
    return vocabulary


def _merges_spaces(step: Described) -> bool:
    return (
        step["type"] == "Replace" and step["pattern"] == _RUNS_OF_SPACES and step["content"] in (" ", SPACE)
    )


def _note_normal_form(step: Described, vocabulary: Vocabulary) -> None:
    if step["type"] not in ("NFC", "NFKC"):
        raise no_equal(f"the normalizer {step['type']}")
    vocabulary.notes.append(
        f"This tokenizer brings text to Unicode's form {step['type']}, and llama.cpp does not. Nearly all "
        "text has that form already."
    )


def _read_ends(step: Described, vocabulary: Vocabulary) -> None:
    """Reads the tokens that a step of the post-processor puts around a text."""
    if step["type"] in ("BertProcessing", "RobertaProcessing"):
        vocabulary.before.append(step["cls"][1])
        vocabulary.after.append(step["sep"][1])
        vocabulary.doubles_separator = step["type"] == "RobertaProcessing"
    if step["type"] != "TemplateProcessing":
        return
    side = vocabulary.before
    for piece in step["single"]:
        if "Sequence" in piece:
            side = vocabulary.after
        else:
            side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    texts = [place for place, piece in enumerate(step.get("pair") or ()) if "Sequence" in piece]
    vocabulary.doubles_separator = len(texts) == 2 and texts[1] - texts[0] > 2
