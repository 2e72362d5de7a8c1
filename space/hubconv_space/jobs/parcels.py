"""What one click downloads: a file, or a zip that is put together as it is sent, and so takes no disk."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel

_CHUNK_BYTES = 1024 * 1024


class Span(BaseModel):
    # Relative to the job's output folder.
    path: str
    start: int
    size: int


class Parcel(BaseModel):
    name: str
    spans: list[Span]
    # The output's own path for it. A zip has none.
    file: str | None = None

    @classmethod
    def of_file(cls, name: str, folder: Path, file: str, root: Path) -> Self:
        return cls(name=name, spans=[_whole(folder / file, root)], file=file)

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def read(self, root: Path, start: int, end: int) -> Iterator[bytes]:
        """Yields the bytes from `start` up to `end`."""
        position = 0
        for span in self.spans:
            skipped = max(start - position, 0)
            size = min(end - position, span.size) - skipped
            position += span.size
            if size <= 0:
                continue
            with (root / span.path).open("rb") as file:
                file.seek(span.start + skipped)
                while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
                    size -= len(chunk)
                    yield chunk


def zipped(name: str, members: Mapping[str, Path], root: Path, on_read: Callable[[int], None]) -> Parcel:
    """Describes a zip of the members. It reads them for their checksums, and stores only the headers."""
    outline = _Outline()
    with zipfile.ZipFile(outline, "w") as archive:
        for member, path in members.items():
            with archive.open(zipfile.ZipInfo.from_file(path, member), "w") as entry, path.open("rb") as file:
                outline.begin_content(path)
                while chunk := file.read(_CHUNK_BYTES):
                    entry.write(chunk)
                    on_read(len(chunk))
                outline.end_content()
    headers = root / f".{name}.headers"
    spans = []
    with headers.open("xb") as file:
        for _, piece in sorted(outline.pieces.items()):
            if isinstance(piece, Path):
                spans.append(_whole(piece, root))
            else:
                spans.append(Span(path=headers.name, start=file.tell(), size=len(piece)))
                file.write(piece)
    return Parcel(name=name, spans=spans)


def _whole(path: Path, root: Path) -> Span:
    return Span(path=path.relative_to(root).as_posix(), start=0, size=path.stat().st_size)


class _Outline(io.RawIOBase):
    """Takes what zipfile writes. It keeps the headers, and for a member's content only the file's path."""

    def __init__(self) -> None:
        # By their places in the zip. zipfile writes a member's header again once it knows the checksum.
        self.pieces: dict[int, bytes | Path] = {}
        self._position = 0
        self._is_in_content = False

    def begin_content(self, path: Path) -> None:
        self.pieces[self._position] = path
        self._is_in_content = True

    def end_content(self) -> None:
        self._is_in_content = False

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if data and not self._is_in_content:
            self.pieces[self._position] = bytes(data)
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset if whence == io.SEEK_SET else self._position + offset
        return self._position
