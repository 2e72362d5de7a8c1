"""Finds llama.cpp's name for the way that a tokenizer.json cuts text, from what the file says it does.

The names are those of src/llama-vocab.cpp in llama.cpp b9222.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.errors import HubconvError

SPACE = "▁"
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_NUMBER = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_TWO_DIGITS = re.compile("[0-9]{2}")
_ENDING = f"(?i:{_CONTRACTIONS})?"


def _by_words(digits: str, letters: str = r"\p{L}", signs: str = r"[^\s\p{L}\p{N}]") -> tuple[str]:
    return (rf"(?i:{_CONTRACTIONS})|{_LEAD}{letters}+|{digits}| ?{signs}+[\r\n]*|{_BLANKS}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


def _kimi() -> tuple[str]:
    upper, lower = (letters.removesuffix("]") + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{_ENDING}|{_LEAD}{upper}+{lower}*{_ENDING}"
    return (rf"[\p{{Han}}]+|{words}|{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}",)


# DeepSeek-V2 spells out every letter that has a case, in some 400 characters that begin like this.
_CASED_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}]+"
_SPELLED_OUT_LETTERS = "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba"
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS
)


@dataclass(frozen=True)
class Split:
    # The patterns that cut the text, in turn.
    patterns: tuple[str, ...]
    # Whether a word that is in the vocabulary is taken whole.
    skips_merges: bool = False


BYTE_LEVEL = {
    "gpt-2": Split((_GPT2,)),
    "smollm": Split((_DIGIT, _GPT2)),
    "llama-bpe": Split(_by_words(_THREE_DIGITS), skips_merges=True),
    "dbrx": Split(_by_words(_THREE_DIGITS)),
    "qwen2": Split(_by_words(_DIGIT)),
    "qwen35": Split(_by_words(_DIGIT, r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]")),
    "tekken": Split(_by_case(_DIGIT), skips_merges=True),
    "gpt-4o": Split(_by_case(_THREE_DIGITS, _ENDING)),
    "deepseek-v3": Split((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_WORDS)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-llm": Split((r"[\r\n]", _CASED_LETTERS, _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_SCRIPTS, _NUMBER)),
    "seed-coder": Split(
        (rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_BLANKS}",)
    ),
    "tiny_aya": Split((r"\d{1,3}(?=(?:\d{3})*\b)", *_by_case(_THREE_DIGITS, _ENDING))),
    "kimi-k2": Split(_kimi()),
}
# llama.cpp's equals of these tell capitals from small letters only in ASCII, or not at all.
CASE_SENSITIVE = ("tekken", "gpt-4o", "tiny_aya", "kimi-k2")


def steps(stage: Any) -> Iterator[Mapping[str, Any]]:
    """Yields the steps of a normalizer, pre-tokenizer or post-processor, with its sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or ():
            yield from steps(inner)
    elif stage:
        yield stage


def is_byte_level(tokenizer: Mapping[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(tokenizer.get("pre_tokenizer")))


def byte_level_name(tokenizer: Mapping[str, Any]) -> str:
    """Names the split. One that differs only in `ignore_merges` serves if llama.cpp has no closer one."""
    patterns = tuple(pattern for step in steps(tokenizer["pre_tokenizer"]) for pattern in _patterns(step))
    skips_merges = bool(tokenizer["model"].get("ignore_merges"))
    alike = [name for name, known in BYTE_LEVEL.items() if known.patterns == patterns]
    if not alike and not any(map(_TWO_DIGITS.search, tokenizer["model"]["vocab"])):
        # Where no token has two digits, it does not matter whether a number is cut into them.
        whole_numbers = tuple(_NUMBER if pattern == _DIGIT else pattern for pattern in patterns)
        alike = [name for name, known in BYTE_LEVEL.items() if known.patterns == whole_numbers]
    if not alike:
        raise no_equal(f"the split {' then '.join(patterns)[:300] or 'of nothing'}")
    return next((name for name in alike if BYTE_LEVEL[name].skips_merges == skips_merges), alike[0])


def _patterns(step: Mapping[str, Any]) -> list[str]:
    kind = step["type"]
    if kind == "ByteLevel" and not step.get("add_prefix_space"):
        return [_GPT2] if step.get("use_regex", True) else []
    if kind == "Digits":
        return [_DIGIT if step.get("individual_digits") else _NUMBER]
    # For patterns that match all text, keeping only the matches is the same as isolating them.
    if kind == "Split" and step["behavior"] == ("Removed" if step.get("invert") else "Isolated"):
        return [_as_usually_spelled(step["pattern"].get("Regex", ""))]
    raise no_equal(f"these settings of the pre-tokenizer {kind}")


def _as_usually_spelled(pattern: str) -> str:
    if pattern.startswith(_SPELLED_OUT_LETTERS):
        return _CASED_LETTERS
    return pattern.replace("\r", r"\r").replace("\n", r"\n").replace(_DIGIT + "{1}", _DIGIT)


def adds_space_in_front(tokenizer: Mapping[str, Any]) -> bool:
    """Tells whether a tokenizer in SentencePiece's style puts a space before the text.

    It refuses one that does more than mark spaces.
    """
    adds = False
    marks = False
    for step in (*steps(tokenizer.get("normalizer")), *steps(tokenizer.get("pre_tokenizer"))):
        kind = step["type"]
        on_space = step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == SPACE:
            adds = True
        elif kind == "Replace" and on_space and step["content"] == SPACE:
            marks = True
        elif kind == "Metaspace" and not _cuts_inside_tokens(step, tokenizer):
            marks = True
            adds = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        elif not (kind == "Split" and on_space and marks):
            raise no_equal(f"these settings of {kind} before a SentencePiece vocabulary")
    if not marks:
        raise no_equal("BPE on plain characters")
    return bool(adds)


def _cuts_inside_tokens(metaspace: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> bool:
    """Tells whether it splits at spaces although some tokens span one, which llama.cpp would merge."""
    if not metaspace.get("split", True):
        return False
    return any(SPACE in token[1:] for token in tokenizer["model"]["vocab"])


def no_equal(what: str) -> HubconvError:
    return HubconvError(
        f"This tokenizer uses {what}. hubconv knows no equal of that in llama.cpp, which would feed the "
        "model other tokens than it was trained on.",
        "Choose a target other than GGUF.",
    )
