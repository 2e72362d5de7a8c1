"""Finds llama.cpp's name for the way that a tokenizer.json cuts text, from what the file says it does.

The names are those of src/llama-vocab.cpp in llama.cpp b9222.
"""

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
_THREE_DIGITS = r"\p{N}{1,3}"


def _by_words(digits: str, letters: str = r"\p{L}", signs: str = r"[^\s\p{L}\p{N}]") -> tuple[str]:
    return (rf"(?i:{_CONTRACTIONS})|{_LEAD}{letters}+|{digits}| ?{signs}+[\r\n]*|{_BLANKS}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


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
    "gpt-4o": Split(_by_case(_THREE_DIGITS, f"(?i:{_CONTRACTIONS})?")),
    "deepseek-v3": Split((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_WORDS)),
    "deepseek-coder": Split(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
}
CASE_SENSITIVE = ("tekken", "gpt-4o")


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
    for step in steps(tokenizer.get("normalizer")):
        # llama.cpp does not normalize. Nearly all text is in NFC already.
        if step["type"] != "NFC":
            raise no_equal(f"the normalizer {step['type']}")
    patterns = tuple(pattern for step in steps(tokenizer["pre_tokenizer"]) for pattern in _patterns(step))
    skips_merges = bool(tokenizer["model"].get("ignore_merges"))
    for name, known in BYTE_LEVEL.items():
        if known == Split(patterns, skips_merges=skips_merges):
            return name
    raise no_equal(
        f"the split {' then '.join(patterns)[:300] or 'of nothing'}, with ignore_merges {skips_merges}"
    )


def _patterns(step: Mapping[str, Any]) -> list[str]:
    kind = step["type"]
    if kind == "ByteLevel" and not step.get("add_prefix_space"):
        return [_GPT2] if step.get("use_regex", True) else []
    if kind == "Digits" and step.get("individual_digits"):
        return [_DIGIT]
    # For patterns that match all text, keeping only the matches is the same as isolating them.
    if kind == "Split" and step["behavior"] == ("Removed" if step.get("invert") else "Isolated"):
        return [step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")]
    raise no_equal(f"these settings of the pre-tokenizer {kind}")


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
