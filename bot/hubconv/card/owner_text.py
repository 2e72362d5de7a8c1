"""The part of a card that its owner writes, between two markers, and that every update carries over."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Self

from hubconv_core.blob import Blob
from hubconv_core.receipt.records import Receipt

_WORD = "hubconv:own-text"
_START = f"<!-- {_WORD}:start Your own text goes between these two lines. Updates keep it. -->".encode()
_END = f"<!-- {_WORD}:end -->".encode()
_ANY_START = re.compile(rf"<!-- {_WORD}:start[^>\n]{{0,200}}-->".encode())
_MOST_BYTES = 10_000_000
# Any trace of a marker, however it was mangled.
_TRACE = re.compile(rb"own-text:(start|end)|hubconv:own|Your own text goes between", re.IGNORECASE)


def with_owner_text(opening: str, text: bytes, rest: str) -> bytes:
    """Joins a card. A stranger's text in it, such as a chat template, must not pass for a marker."""
    before, after = (part.replace(_WORD, _WORD.replace(":", ": ")).encode() for part in (opening, rest))
    section = b"\n\n".join([_START, text, _END]) if text else b"\n\n".join([_START, _END])
    return b"\n\n".join([before, section, after]) + b"\n"


def hash_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class EarlierCard:
    """The card that a folder or repo has now. The defaults stand for none."""

    owner_text: bytes = b""
    # Whether anything outside the owner's section differs from what hubconv wrote.
    was_edited: bool = False
    # Whether there is no telling where the owner's text starts or ends.
    has_damaged_markers: bool = False
    # These two are its receipt's.
    card_sha256: str | None = None
    pushed_text_sha256: str | None = None
    # Whether a card on disk has other text, which was not taken.
    differs_from_disk: bool = False

    @classmethod
    def of(cls, card: Blob | None, receipt: Receipt | None) -> Self:
        if card is None:
            return cls()
        written = receipt.card_sha256 if receipt else None
        if card.size > _MOST_BYTES:
            return cls(was_edited=True, has_damaged_markers=True, card_sha256=written)
        # Editors change line endings, and add or drop a byte order mark and the last newline.
        content = (
            card.read(0, card.size).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").rstrip() + b"\n"
        )
        start = _ANY_START.search(content)
        opening = content[: start.end()] if start else content
        text, end, rest = content[len(opening) :].rpartition(_END)
        is_marked = bool(end)
        was_edited = hash_of(opening + b"\n\n" + end + rest if is_marked else content) != written
        return cls(
            owner_text=text.strip(b"\n").rstrip() if is_marked else b"",
            was_edited=was_edited,
            has_damaged_markers=was_edited and not is_marked and bool(_TRACE.search(content)),
            card_sha256=written,
            pushed_text_sha256=receipt.pushed_text_sha256 if receipt else None,
        )

    def with_text_from_disk(self, text: bytes) -> Self:
        """Takes the owner's text of a folder that is pushed, unless the repo's was written on the Hub."""
        if not text:
            return self
        if self.owner_text not in (b"", text) and hash_of(self.owner_text) != self.pushed_text_sha256:
            return replace(self, differs_from_disk=True)
        return replace(self, owner_text=text, pushed_text_sha256=hash_of(text))

    def stays(self, *, overwrite: bool) -> bool:
        """Tells whether the card must be left as it is."""
        return self.has_damaged_markers or (self.was_edited and not overwrite)

    def gives_way(self, *, overwrite: bool) -> bool:
        """Tells whether someone's edits will be replaced."""
        return self.was_edited and not self.stays(overwrite=overwrite)

    def notes(self, *, overwrite: bool) -> list[str]:
        if self.has_damaged_markers:
            return [
                "README.md was left as it is, since the markers around your own text are damaged. Restore "
                "them, or save your text and delete the file."
            ]
        if self.stays(overwrite=overwrite):
            return [
                "README.md was edited, so it was left as it is. --overwrite replaces all of it but any text "
                "between its two markers."
            ]
        if self.differs_from_disk:
            return ["Your own text in the repo's README.md differs from that on disk. The repo's was kept."]
        return []
