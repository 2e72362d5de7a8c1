"""An output on disk: checked before the work, and put in place only when whole."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hubconv.card.owner_text import EarlierCard
from hubconv.card.render import CARD_NAME, DOCUMENT_NAMES, PICTURE_NAME, render_documents
from hubconv.job.source import Source
from hubconv.output.occupancy import Occupancy, assess
from hubconv.output.opening import receipt_beside
from hubconv.output.sameness import other_result, will_be_the_same
from hubconv.output.staging import Staging
from hubconv_core.blob import Blob, LocalBlob, sha256_of
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.phrases import Phrase
from hubconv_core.receipt.records import RECEIPT_NAME, OutputRecord, Receipt, read_receipt


class LocalFolder:
    """Where outputs go: a folder, or with `is_file` one weights file that gets a receipt and no card."""

    def __init__(self, path: Path, *, is_file: bool, overwrite: bool) -> None:
        self.path = path
        self.folder = path.parent if is_file else path
        self.receipt_path = receipt_beside(path) if is_file else path / RECEIPT_NAME
        self.staging = Staging(path, is_file=is_file)
        self._is_file = is_file
        self._overwrite = overwrite

    def earlier_outputs(self) -> list[OutputRecord]:
        """Lists the receipt's outputs whose files are all still here."""
        receipt = self._read_receipt()
        return [
            output
            for output in (receipt.outputs if receipt else ())
            if all((self.folder / file.path).is_file() for file in output.files)
        ]

    def assess(self, records: Sequence[OutputRecord]) -> Occupancy:
        """Works out what writing these outputs would do to the files that are here now."""
        old = self._read_receipt()
        card = self._earlier_card(old)
        documents = []
        if not self._is_file and not old:
            documents = [name for name in DOCUMENT_NAMES if (self.folder / name).exists()]
        elif card.gives_way(overwrite=self._overwrite):
            documents = [CARD_NAME]
        occupancy = assess(self._existing_files(records, old), old, records, documents, self._has_hash)
        return occupancy.with_notes(card.notes(overwrite=self._overwrite))

    def check_before_work(self, records: Sequence[OutputRecord], source: Source) -> None:
        self.check(records, source)
        old = self._read_receipt()
        joins = old and all(record.shares_folder for record in (*old.outputs, *records))
        if not joins and not self._overwrite and self._has_content():
            raise self._already_exists("")

    def check(self, records: Sequence[OutputRecord], source: Source) -> Occupancy:
        """Refuses to replace anything without `overwrite`, and the source even with it."""
        paths = [file.path for record in records for file in record.files]
        paths += [self.receipt_path.name] if self._is_file else DOCUMENT_NAMES
        self._check_room_for_names(paths)
        if source.folder and not self._is_file and self.path.resolve() == source.folder.resolve():
            raise self._is_source()
        occupancy = self.assess(records)
        protected = source_files(source)
        if any(_entry(self.folder / path) in protected for path in (*paths, *occupancy.stale)):
            raise self._is_source()
        if self._overwrite:
            return occupancy
        if occupancy.displaced:
            raise self._already_exists(Phrase(", and holds {}", _described(*occupancy.displaced[0])))
        if occupancy.contests:
            contest = occupancy.contests[0]
            raise self._already_exists(f", and holds another {contest.path}, for its {contest.old.title}")
        if occupancy.foreign:
            raise self._already_exists(f", and hubconv did not write {some_of(occupancy.foreign)}")
        return occupancy

    def commit(
        self, records: Sequence[OutputRecord], staged: Mapping[str, Path], occupancy: Occupancy
    ) -> None:
        records = [*occupancy.remaining, *records]
        stale = occupancy.stale
        if self._is_file:
            documents = {self.receipt_path.name: Receipt(outputs=records).dump()}
        else:
            old = self._read_receipt()
            documents = render_documents(records, None, self._earlier_card(old), overwrite=self._overwrite)
            if old and PICTURE_NAME not in documents:
                stale.append(PICTURE_NAME)
        files = dict(staged)
        for name, content in documents.items():
            files[name] = self.staging.new_file()
            files[name].write_bytes(content)
        self.staging.commit(files, stale)

    def _earlier_card(self, old: Receipt | None) -> EarlierCard:
        return EarlierCard.of(None if self._is_file else card_in(self.folder), old)

    def _has_hash(self, path: str, sha256: str) -> bool:
        return sha256_of(LocalBlob(path, self.folder / path)) == sha256

    def _already_exists(self, detail: str | Phrase) -> HubconvError:
        return HubconvError(
            Phrase("{} already exists{}.", self.path, detail),
            Phrase("Choose another --output, or pass --overwrite."),
        )

    def _is_source(self) -> HubconvError:
        return HubconvError(
            f"Writing {self.path} would overwrite the source.", Phrase("Choose another --output.")
        )

    def _check_room_for_names(self, paths: Iterable[str]) -> None:
        targets = [self.folder / path for path in paths]
        blocked = [target for target in targets if target.is_dir()]
        parents = {parent for target in targets for parent in target.parents}
        blocked += [parent for parent in parents if parent.exists() and not parent.is_dir()]
        if blocked:
            raise HubconvError(
                f"{some_of(map(str, blocked))} already exists, and is a file where a folder must go or the "
                "other way round.",
                Phrase("Move it, or choose another --output."),
            )

    def _existing_files(self, records: Sequence[OutputRecord], old: Receipt | None) -> set[str]:
        known = [file.path for record in (*records, *(old.outputs if old else ())) for file in record.files]
        if self._is_file:
            return {path for path in known if (self.folder / path).exists()}
        folders = {(self.folder / path).parent for path in known}
        entries = (entry for folder in folders if folder.is_dir() for entry in folder.iterdir())
        return {entry.relative_to(self.folder).as_posix() for entry in entries if not entry.is_dir()}

    def _has_content(self) -> bool:
        if self._is_file or not self.folder.is_dir():
            return False
        return any(not entry.name.startswith(".") for entry in self.folder.iterdir())

    def _read_receipt(self) -> Receipt | None:
        if not self.receipt_path.is_file():
            return None
        try:
            return read_receipt(LocalBlob(str(self.receipt_path), self.receipt_path))
        except HubconvError:
            if self._overwrite:
                return None
            raise


def card_in(folder: Path) -> Blob | None:
    return LocalBlob(CARD_NAME, folder / CARD_NAME) if (folder / CARD_NAME).is_file() else None


def _described(old: OutputRecord, new: OutputRecord) -> str | Phrase:
    if other := other_result(old, new):
        return other
    described = f"{old.title} weights of {old.source.name}"
    if will_be_the_same(old, new):
        return f"the same {described}"
    if new.hints.has_dynamic_inputs and not old.hints.has_dynamic_inputs:
        return Phrase("{} without input scaling, which now takes --weights-only", described)
    return f"{described}, perhaps from another version of it or of hubconv"


def _entry(path: Path) -> Path:
    """Gives the directory entry that a rename would replace, which for a link is the link itself."""
    return path.parent.resolve() / path.name


def source_files(source: Source) -> set[Path]:
    model = source.model
    names = {path for part in model.parts for path in part.weights.paths} | {CARD_NAME}
    blobs = [*model.side_files.values(), *(source.tree.files.get(name) for name in names)]
    blobs += [blob for other in source.with_others[1:] for blob in other.tree.files.values()]
    paths = [blob.path for blob in blobs if isinstance(blob, LocalBlob)]
    return {*map(_entry, paths), *(path.resolve() for path in paths)}
