"""Finished pieces of a job's files, kept so that the same command can go on after an interruption."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from hubconv.job.failures import add_remarks
from hubconv.notices import notices
from hubconv.output.journal import Entry, Journal, Whereabouts, WholeFile
from hubconv.output.staging import Staging
from hubconv_core.engine.run import Schedule
from hubconv_core.engine.store import Beginning, Piece, Store, Written
from hubconv_core.errors import Cancelled, HubconvError, OutsideFailure
from hubconv_core.plan import PlannedFile
from hubconv_core.receipt.fingerprint import digest_of, stamp_of
from hubconv_core.units import format_size

if TYPE_CHECKING:
    from hubconv.uploading.uploader import Place

Report = Callable[[int, int], None]
# Has other machines finish some files, and gives the bytes that they fetch. Those with a place go to the Hub.
Spread = Callable[[Sequence["KeptWork"], Mapping[PlannedFile, "Place"]], int]

_BYTES_AT_ONCE = 4 << 20
# Less is done again in no time, and is not worth a folder that someone must delete.
_WORTH_KEEPING_BYTES = 1_000_000


class KeptWork:
    """The files that grow in one staging folder, and their journal.

    A file is known by a key, which changes with anything that could change its bytes.
    """

    def __init__(self, staging: Staging, places: Mapping[PlannedFile, str]) -> None:
        """`places` tells apart equal files that go to different places."""
        self.staging = staging
        self.files = list(places)
        self.begun: dict[PlannedFile, Beginning] = {}
        self.whole: dict[PlannedFile, WholeFile] = {}
        # None for a file that cannot be resumed.
        self.stamps = {file: stamp_of(file) for file in places}
        self._keys = {
            file: digest_of([place, self.stamps[file] or secrets.token_hex()])[:32]
            for file, place in places.items()
        }
        self._sizes: dict[PlannedFile, int] = {}
        # Until `take_up` has ended, an earlier run's work may lie there that nothing counts yet.
        self._is_unchecked = staging.kept.exists()
        self._journal = Journal(staging.kept / "journal")

    def path_of(self, file: PlannedFile) -> Path:
        return self.staging.kept / f"{self._keys[file]}.partial"

    @property
    def written(self) -> dict[PlannedFile, Written]:
        return {file: whole.as_written(file) for file, whole in self.whole.items()}

    @property
    def finished_bytes(self) -> int:
        """Gives the size of the weights that the same command would not convert again."""
        return sum(size for file, size in list(self._sizes.items()) if file.part)

    @property
    def bytes_on_disk(self) -> int:
        return sum(path.stat().st_size for path in map(self.path_of, self.files) if path.exists())

    def is_at(self, file: PlannedFile, whereabouts: Whereabouts) -> bool:
        """Tells where the whole file is. One that is unfinished is nowhere."""
        whole = self.whole.get(file)
        return (whole.whereabouts if whole else Whereabouts.NOWHERE) is whereabouts

    def describe(self) -> str | None:
        """Says what a rerun would be spared, if that is worth keeping."""
        if self._is_unchecked:
            return "Earlier work"
        weights = [file for file in list(self.whole) if file.part and self.stamps[file]]
        has_uploads = any(self.is_at(file, Whereabouts.HUB) for file in weights)
        if has_uploads or self.finished_bytes >= _WORTH_KEEPING_BYTES:
            return f"{format_size(self.finished_bytes)} of finished work"
        if any(self.is_at(file, Whereabouts.NOWHERE) for file in weights):
            return "The result of the first pass"
        return None

    def take_up(self, report: Report) -> None:
        """Finds what an earlier run finished of these files, checks it, and clears all else."""
        self.staging.kept.mkdir(exist_ok=True)
        entries, is_damaged = self._journal.read()
        if is_damaged:
            notices.warning("The journal in %s is damaged, so some work is done again.", self.staging.folder)
        by_key: dict[str, list[Piece | WholeFile]] = defaultdict(list)
        for key, finished in entries:
            by_key[key].append(finished)
        self._check({file: by_key[self._keys[file]] for file in self.files}, report)
        wanted = {self.path_of(file) for file in self._sizes}
        for path in set(self.staging.kept.glob("*.partial")) - wanted:
            path.unlink()
        self._is_unchecked = False
        if self.finished_bytes:
            total = format_size(sum(file.size for file in self.files if file.part))
            notices.info("Resuming: %s of %s was finished earlier.", format_size(self.finished_bytes), total)
        elif {key for key, _ in entries} - set(self._keys.values()):
            notices.info("Starting afresh: the earlier work was for another source, option or version.")

    def _check(self, claims: Mapping[PlannedFile, Sequence[Piece | WholeFile]], report: Report) -> None:
        """Takes over as much of what is said to be finished as the files on disk bear out."""
        on_disk = {file: said for file, said in claims.items() if said and _is_on_disk(said[-1])}
        total = sum(said[-1].size for said in on_disk.values())
        done = 0

        def on_read(size: int) -> None:
            nonlocal done
            done += size
            report(done, total)

        for file, said in claims.items():
            if file in on_disk:
                self._check_file(file, said, on_read)
            elif said and isinstance(said[-1], WholeFile):
                self._take_whole(file, said[-1])
        self._journal.rewrite(self._entries())

    def _check_file(
        self, file: PlannedFile, said: Sequence[Piece | WholeFile], on_read: Callable[[int], None]
    ) -> None:
        path = self.path_of(file)
        path.touch()
        hash = hashlib.sha256()
        pieces: list[Piece] = []
        with path.open("r+b") as handle:
            for finished in said:
                if isinstance(finished, Piece) and finished.after != (pieces[-1].items if pieces else 0):
                    continue  # The journal has lost the piece before it.
                while block := handle.read(max(0, min(_BYTES_AT_ONCE, finished.size - handle.tell()))):
                    hash.update(block)
                    on_read(len(block))
                if hash.hexdigest() != finished.sha256:
                    notices.warning("A kept piece of %s is damaged, so it is converted again.", file.path)
                    break
                if isinstance(finished, WholeFile):
                    self._take_whole(file, finished)
                    break
                pieces.append(finished)
                self.begun[file] = Beginning(pieces, hash.copy())
                self._sizes[file] = finished.size
            handle.truncate(self._sizes.get(file, 0))

    def _take_whole(self, file: PlannedFile, whole: WholeFile) -> None:
        self.begun.pop(file, None)
        self.whole[file] = whole
        if self.stamps[file] and whole.whereabouts is not Whereabouts.NOWHERE:
            self._sizes[file] = whole.size

    def _entries(self) -> Iterator[Entry]:
        for file, beginning in self.begun.items():
            yield from ((self._keys[file], piece) for piece in beginning.pieces)
        yield from ((self._keys[file], whole) for file, whole in self.whole.items())

    def open(self, file: PlannedFile) -> BinaryIO:
        return self.path_of(file).open("ab" if file in self.begun else "wb")

    def note_piece(self, file: PlannedFile, piece: Piece) -> None:
        if self.stamps[file]:
            self._journal.add((self._keys[file], piece))
            self._sizes[file] = piece.size

    def note_whole(self, file: PlannedFile, whole: WholeFile) -> None:
        if self.stamps[file]:
            self._journal.add((self._keys[file], whole))
        self._take_whole(file, whole)

    def forget(self, files: Collection[PlannedFile]) -> None:
        """Gives up what is finished of these files. No file may be growing."""
        if not files:
            return
        for file in files:
            self.begun.pop(file, None)
            self.whole.pop(file, None)
            self._sizes.pop(file, None)
            self.path_of(file).unlink(missing_ok=True)
        self._journal.rewrite(self._entries())

    def discard(self) -> None:
        self._sizes.clear()
        self.whole = {}
        self.staging.discard_kept()


def _is_on_disk(finished: Piece | WholeFile) -> bool:
    return isinstance(finished, Piece) or finished.whereabouts is Whereabouts.DISK


def schedule_the_rest(works: Iterable[KeptWork], without: Collection[PlannedFile] = ()) -> Schedule:
    files = []
    beginnings: dict[PlannedFile, Beginning] = {}
    for work in works:
        files += [file for file in work.files if file not in work.whole and file not in without]
        beginnings |= work.begun
    return Schedule(files, beginnings)


class KeepingStore(Store):
    """Writes files where they are kept, and notes each piece."""

    def __init__(self, works: Sequence[KeptWork]) -> None:
        super().__init__(works[0].staging.folder)
        self._works = {file: work for work in works for file in work.files}

    def open(self, file: PlannedFile) -> BinaryIO:
        return self._works[file].open(file)

    def grew(self, file: PlannedFile, piece: Piece) -> None:
        self._works[file].note_piece(file, piece)

    def finished(self, written: Written) -> None:
        self._works[written.file].note_whole(written.file, WholeFile.of(written, Whereabouts.DISK))


@contextmanager
def kept_on_failure(work: KeptWork, *, is_wanted: bool) -> Iterator[None]:
    """Removes the work when the job ends, unless it fails with some weights finished."""
    try:
        yield
    except BaseException as error:
        amount = work.describe()
        if not is_wanted or not amount:
            work.discard()
            raise
        add_remarks(
            error,
            [
                f"{amount} was kept in {work.staging.folder}, and the same command goes on from there. To "
                "discard it, delete that folder."
            ],
        )
        raise
    work.discard()


@contextmanager
def discarding_if_hopeless(works: Iterable[KeptWork]) -> Iterator[None]:
    """Keeps nothing of a conversion that the weights themselves stop, since a rerun would stop there too."""
    try:
        yield
    except HubconvError as error:
        if not isinstance(error, Cancelled | OutsideFailure):
            for work in works:
                work.discard()
        raise
