"""The file that lists a job's finished pieces. It only grows, so a kill costs at most its last line.

After a heading with the format's version, each line is a checksum and one JSON object.
"""

import base64
import hashlib
import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Self

from hubconv_core.encoder import Deviation
from hubconv_core.engine.store import Piece, Written
from hubconv_core.plan import PlannedFile

_HEADING = b"hubconv journal 1\n"
_CHECKSUM_LENGTH = 16


class Whereabouts(StrEnum):
    DISK = auto()
    HUB = auto()
    # Only its hash was wanted.
    NOWHERE = auto()


@dataclass(frozen=True, kw_only=True)
class WholeFile:
    """What is known of a finished file, as plain data."""

    whereabouts: Whereabouts
    size: int
    sha256: str
    deviations: Mapping[str, Deviation]

    @classmethod
    def of(cls, written: Written, whereabouts: Whereabouts) -> Self:
        return cls(
            whereabouts=whereabouts, size=written.size, sha256=written.sha256, deviations=written.deviations
        )

    def as_written(self, file: PlannedFile) -> Written:
        return Written(file, self.size, self.sha256, dict(self.deviations))


# The key of a file, and what was finished of it.
Entry = tuple[str, Piece | WholeFile]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def read(self) -> tuple[list[Entry], bool]:
        """Gives the sound entries, and whether any line was damaged."""
        if not self._path.exists():
            return [], False
        with self._path.open("rb") as file:
            if file.readline() != _HEADING:
                return [], True
            # A last line with no ending was cut off by a kill, which is no damage.
            found = [_entry_in(line) for line in file if line.endswith(b"\n")]
        return [entry for entry in found if entry], None in found

    def rewrite(self, entries: Iterable[Entry]) -> None:
        draft = self._path.with_suffix(".partial")
        with self._lock:
            with draft.open("wb") as file:
                file.write(_HEADING)
                file.writelines(map(_line_of, entries))
            draft.replace(self._path)

    def add(self, entry: Entry) -> None:
        with self._lock, self._path.open("ab") as file:
            file.write(_line_of(entry))


def _line_of(entry: Entry) -> bytes:
    key, finished = entry
    fields = vars(finished) | {"file": key}
    fields["deviations"] = {name: astuple(each) for name, each in finished.deviations.items()}
    if isinstance(finished, Piece):
        fields["waiting"] = {at: base64.b64encode(data).decode() for at, data in finished.waiting.items()}
    text = json.dumps(fields).encode() + b"\n"
    return _checksum_of(text) + b" " + text


def _entry_in(line: bytes) -> Entry | None:
    checksum, _, text = line.partition(b" ")
    if checksum != _checksum_of(text):
        return None
    fields = json.loads(text)
    key = fields.pop("file")
    fields["deviations"] = {name: Deviation(*sums) for name, sums in fields["deviations"].items()}
    if "whereabouts" in fields:
        return key, WholeFile(**fields | {"whereabouts": Whereabouts(fields["whereabouts"])})
    fields["waiting"] = {int(at): base64.b64decode(data) for at, data in fields["waiting"].items()}
    return key, Piece(**fields)


def _checksum_of(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest()[:_CHECKSUM_LENGTH].encode()
