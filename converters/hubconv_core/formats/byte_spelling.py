"""Byte-level BPE's spelling of bytes, in which the unprintable ones are characters from U+0100 on."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_CHARACTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + n) for n, byte in enumerate(_OTHERS)
}
_BYTES = {character: byte for byte, character in _CHARACTERS.items()}


def spelled(content: bytes) -> str:
    return "".join(map(_CHARACTERS.__getitem__, content))


def bytes_of(token: str) -> bytes:
    return bytes(map(_BYTES.__getitem__, token))
