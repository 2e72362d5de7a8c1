"""The tokenizer that ComfyUI reads from a tensor of a text encoder's weights file.

transformers 5 saves only tokenizer.json, so the forms that ComfyUI wants can be made from that.
"""

import base64
import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.errors import HubconvError, InvalidFile
from hubconv_core.formats import json_file, sentencepiece
from hubconv_core.formats.byte_spelling import bytes_of
from hubconv_core.formats.sentencepiece import MAX_PIECES, Piece, PieceType, SentencePieceModel
from hubconv_core.models.text_encoders import TextEncoderNames
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES, tokenizer_files
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Reader, Tensor

SENTENCEPIECE_TENSOR = "spiece_model"
_FAST_TOKENIZER = "tokenizer.json"
_SENTENCEPIECE_FILES = ("spiece.model", "tokenizer.model")
_MAX_DISTANT_FILES = 4
# An embedding has a few rows more than its tokenizer has pieces.
_LEAST_SHARE_OF_ROWS = 0.9
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ROLE_OF = {"<s>": "start", "<bos>": "start", "</s>": "end", "<eos>": "end", "<pad>": "padding"}
# Later ones are text: Gemma has <s> and </s> as HTML tags.
_PIECES_WITH_ROLES = 4
_SPACE = "\u2581"
_UNMERGED_SCORE = -1e9


def tokenizer_tensor(weights: WeightSet, names: TextEncoderNames, rows: int | None) -> Tensor | None:
    """Finds or makes the tokenizer of a model whose embedding has that many rows."""
    is_sentencepiece = names.tokenizer_tensor == SENTENCEPIECE_TENSOR
    own_names = [str(names.tokenizer), *(_SENTENCEPIECE_FILES if is_sentencepiece else ())]
    files = tokenizer_files(weights, [*own_names, _FAST_TOKENIZER])
    if name := next((name for name in own_names if name in files), None):
        return Tensor.of_file(_within_limit(files[name]))
    if _FAST_TOKENIZER in files:
        return _made_from(_within_limit(files[_FAST_TOKENIZER]), is_sentencepiece=is_sentencepiece)
    return _elsewhere(weights, own_names, rows) if is_sentencepiece and rows else None


def _within_limit(blob: Blob) -> Blob:
    if blob.size > MAX_TOKENIZER_BYTES:
        raise HubconvError(
            f"{blob.name} is over {MAX_TOKENIZER_BYTES:,} bytes.", "Check that it is this model's tokenizer."
        )
    return blob


def _elsewhere(weights: WeightSet, file_names: list[str], rows: int) -> Tensor | None:
    """Looks in the whole repo for a model with as many pieces. Wan has its own in google/umt5-xxl."""
    blobs = [
        blob
        for path, blob in weights.tree.files.items()
        if posixpath.basename(path) in file_names and blob.size <= MAX_TOKENIZER_BYTES
    ]
    for blob in blobs[:_MAX_DISTANT_FILES]:
        tokenizer = Tensor.of_file(blob)
        if _fits(_count_pieces(tokenizer), rows):
            return tokenizer
    return None


def notes_on_other_vocabulary(tokenizer: Tensor, rows: int) -> Iterator[str]:
    """Warns of a SentencePiece model that belongs to another encoder."""
    pieces = _count_pieces(tokenizer)
    if pieces and not _fits(pieces, rows):
        yield (
            f"The tokenizer that was found has {pieces:,} pieces, and the embedding {rows:,} rows. If it is "
            "another model's, prompts will become garbage: put the right one beside the weights."
        )


def _count_pieces(tokenizer: Tensor) -> int:
    model = sentencepiece.parse(Reader().whole(tokenizer).tobytes())
    return len(model.pieces) if model else 0


def _fits(pieces: int, rows: int) -> bool:
    return _LEAST_SHARE_OF_ROWS * rows <= pieces <= rows


def _made_from(blob: Blob, *, is_sentencepiece: bool) -> Tensor:
    described = json_file.read_object(blob, MAX_TOKENIZER_BYTES, 4 * MAX_PIECES)
    try:
        if is_sentencepiece:
            content = sentencepiece.serialize(_as_sentencepiece(described))
        else:
            content = json.dumps(_as_tekken(described)).encode()
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InvalidFile(
            f"{blob.name} is not the kind of tokenizer that this model has ({repr(error)[:200]}).",
            "Copy the tokenizer's files from the original model.",
        ) from error
    return Tensor.of_file(MemoryBlob(f"~{hashlib.sha256(content).hexdigest()}", memoryview(content)))


def _as_sentencepiece(described: Mapping[str, Any]) -> SentencePieceModel:
    model = described["model"]
    is_bpe = "merges" in model
    if is_bpe:
        texts = {number: text for text, number in model["vocab"].items()}
        scores = _scores_of_merges(model)
        unknown = model["unk_token"]
    else:
        texts = dict(enumerate(text for text, _ in model["vocab"]))
        scores = dict(model["vocab"])
        # transformers 5 states T5's `unk_id` for UMT5 too, whose own is another.
        unknown = "<unk>" if "<unk>" in scores else texts[model["unk_id"]]
    added = {token["id"]: token["content"] for token in described.get("added_tokens") or ()}
    texts |= added
    if unknown not in texts.values() or not any(text.startswith(_SPACE) for text in texts.values()):
        raise ValueError("it was not made from a SentencePiece model")
    has_all_bytes = sum(bool(_BYTE.fullmatch(text)) for text in texts.values()) == 256

    def piece(number: int) -> Piece:
        text = texts[number]
        if text == unknown:
            return Piece(text, 0, PieceType.UNKNOWN)
        if text in _ROLE_OF and number < _PIECES_WITH_ROLES:
            return Piece(text, 0, PieceType.CONTROL)
        if has_all_bytes and _BYTE.fullmatch(text):
            return Piece(text, 0, PieceType.BYTE)
        if number in added:
            return Piece(text, 0, PieceType.USER_DEFINED)
        return Piece(text, scores.get(text, _UNMERGED_SCORE), PieceType.NORMAL)

    pieces = [piece(number) for number in range(len(texts))]
    roles = {_ROLE_OF[each.text]: each.text for each in pieces if each.type is PieceType.CONTROL}
    steps = [*_steps(described.get("normalizer")), *_steps(described.get("pre_tokenizer"))]
    character_map = next(
        (step["precompiled_charsmap"] for step in steps if step["type"] == "Precompiled"), ""
    )
    return SentencePieceModel(
        pieces=pieces,
        is_bpe=is_bpe,
        roles={**roles, "unknown": unknown},
        character_map=base64.b64decode(character_map or ""),
        adds_space_in_front=any(map(_adds_space_in_front, steps)),
        merges_spaces=any(map(_merges_spaces, steps)),
    )


def _scores_of_merges(model: Mapping[str, Any]) -> dict[str, float]:
    """Scores each piece by its first merge, since SentencePiece joins the pair that scores highest."""
    scores: dict[str, float] = {}
    for rank, merge in enumerate(model["merges"]):
        joined = merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)
        scores.setdefault(joined, -float(rank))
    return scores


def _steps(step: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if not step:
        return
    yield step
    yield from step.get("normalizers") or step.get("pretokenizers") or ()


def _adds_space_in_front(step: Mapping[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Prepend")


def _merges_spaces(step: Mapping[str, Any]) -> bool:
    return step["type"] == "WhitespaceSplit" or step.get("pattern") == {"Regex": " {2,}"}


def _as_tekken(described: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what ComfyUI reads of Mistral's tekken.json: special tokens, then the others by rank."""
    special = {token["id"]: token["content"] for token in described["added_tokens"]}
    texts = {number: text for text, number in described["model"]["vocab"].items()} | special
    encoded = [bytes_of(texts[number]) for number in range(len(special), len(texts))]
    return {
        "config": {"default_vocab_size": len(texts), "default_num_special_tokens": len(special)},
        "special_tokens": [
            {"rank": rank, "token_str": special[rank], "is_control": True} for rank in range(len(special))
        ],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(encoded)
        ],
    }
