"""SentencePiece's model file, by sentencepiece_model.proto.

The library can neither tell every piece's type nor write a model, and its message classes need protobuf.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

_VARINT, _FIXED_64, _BYTES, _FIXED_32 = 0, 1, 2, 5
_FIXED_SIZES = {_FIXED_64: 8, _FIXED_32: 4}
_MAX_VARINT_BYTES = 10
MAX_PIECES = 1_000_000
# Field numbers, for each kind of message.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _BYTE_FALLBACK = 3, 35
_ROLES = {"unknown": 45, "start": 46, "end": 47, "padding": 48}
_CHARACTER_MAP, _ADDS_SPACE, _MERGES_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_USUAL_ROLES = {"unknown": "<unk>", "start": "<s>", "end": "</s>", "padding": "<pad>"}


class PieceType(IntEnum):
    """GGUF gives its token types the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    score: float
    type: PieceType


@dataclass(frozen=True, kw_only=True)
class SentencePieceModel:
    pieces: list[Piece]
    is_bpe: bool
    # The text of the unknown, start, end and padding tokens, under those words.
    roles: dict[str, str]
    # Compiled rules that normalize the text, such as NFKC.
    character_map: bytes
    adds_space_in_front: bool
    merges_spaces: bool

    def id_of(self, role: str) -> int | None:
        text = self.roles.get(role)
        return next((number for number, piece in enumerate(self.pieces) if piece.text == text), None)


def parse(content: bytes) -> SentencePieceModel | None:
    """Reads a model, or gives None for bytes that are not one."""
    pieces: list[Piece] = []
    specs: dict[int, dict[int, bytes]] = {_TRAINER: {}, _NORMALIZER: {}}
    try:
        for number, value in _fields(content):
            if number == _PIECES:
                pieces.append(_piece(dict(_fields(value))))
            elif number in specs:
                specs[number].update(_fields(value))
            if len(pieces) > MAX_PIECES:
                return None
        trainer = specs[_TRAINER]
        stated_roles = {
            role: trainer[number].decode() for role, number in _ROLES.items() if number in trainer
        }
    except (ValueError, LookupError, struct.error):
        return None
    if not pieces:
        return None
    normalizer = specs[_NORMALIZER]
    return SentencePieceModel(
        pieces=pieces,
        is_bpe=trainer.get(_ALGORITHM) == _varint(_BPE),
        roles=_USUAL_ROLES | stated_roles,
        character_map=normalizer.get(_CHARACTER_MAP, b""),
        adds_space_in_front=normalizer.get(_ADDS_SPACE) != _varint(0),
        merges_spaces=normalizer.get(_MERGES_SPACES) != _varint(0),
    )


def serialize(model: SentencePieceModel) -> bytes:
    pieces = (
        _field(_TEXT, piece.text.encode()) + _field(_SCORE, float(piece.score)) + _field(_TYPE, piece.type)
        for piece in model.pieces
    )
    trainer = [
        _field(_ALGORITHM, _BPE if model.is_bpe else _UNIGRAM),
        _field(_BYTE_FALLBACK, any(piece.type is PieceType.BYTE for piece in model.pieces)),
        *(_field(_ROLES[role], text.encode()) for role, text in model.roles.items()),
    ]
    normalizer = [
        _field(_CHARACTER_MAP, model.character_map),
        _field(_ADDS_SPACE, model.adds_space_in_front),
        _field(_MERGES_SPACES, model.merges_spaces),
    ]
    fields = [_field(_PIECES, piece) for piece in pieces]
    return b"".join([*fields, _field(_TRAINER, b"".join(trainer)), _field(_NORMALIZER, b"".join(normalizer))])


def _piece(fields: dict[int, bytes]) -> Piece:
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    kind = PieceType(fields[_TYPE][0]) if _TYPE in fields else PieceType.NORMAL
    return Piece(fields[_TEXT].decode(), score, kind)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each field's number, with its value as it is encoded."""
    position = 0
    while position < len(message):
        tag, start = _read_varint(message, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, position = _read_varint(message, start)
        elif wire_type == _BYTES:
            size, start = _read_varint(message, start)
            position = start + size
        else:
            position = start + _FIXED_SIZES[wire_type]
        if position > len(message) or tag >> 3 == 0:
            raise ValueError("a field is cut short or has no number")
        yield tag >> 3, message[start:position]


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """Gives the number, and the position after it."""
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = message[start + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number is too long")


def _field(number: int, value: bytes | float | int) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | _BYTES) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | _FIXED_32) + struct.pack("<f", value)
    return _varint(number << 3 | _VARINT) + _varint(value)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
