"""An output on disk: checked before the work, and put in place only when whole."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hubconv.card.render import CARD_NAME, DOCUMENT_NAMES, PICTURE_NAME, render_documents
from hubconv.occupancy import Occupancy, assess
from hubconv.sources import Source
from hubconv.staging import Staging
from hubconv_core.blob import LocalBlob, sha256_of
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.receipt import RECEIPT_NAME, OutputRecord, Receipt, read_receipt
from hubconv_core.units import format_size

_ROOM_FOR_DOCUMENTS = 1_000_000


def receipt_beside(file: Path) -> Path:
    return file.with_name(f"{file.stem}.{RECEIPT_NAME}")


class LocalFolder:
    """`path` is a folder, or with `is_file` one weights file that gets a receipt and no card."""

    def __init__(self, path: Path, *, is_file: bool, overwrite: bool) -> None:
        self.path = path
        self.folder = path.parent if is_file else path
        self.receipt_path = receipt_beside(path) if is_file else path / RECEIPT_NAME
        self.staging = Staging(path, is_file=is_file)
        self._is_file, self._overwrite = is_file, overwrite

    def check(self, records: Sequence[OutputRecord], source: Source) -> Occupancy:
        paths = [file.path for record in records for file in record.files]
        documents = [self.receipt_path.name] if self._is_file else list(DOCUMENT_NAMES)
        self._check_room_for_names(paths + documents)
        if source.folder and not self._is_file and self.path.resolve() == source.folder.resolve():
            raise self._is_source()
        existing = self._existing_files(paths)
        old = self._old_receipt()
        occupancy = assess(existing, old, records)
        protected = _source_files(source)
        if any(_entry(self.folder / path) in protected for path in (*paths, *documents, *occupancy.stale)):
            raise self._is_source()
        joins = old and all(record.shares_folder for record in (*old.outputs, *records))
        in_the_way = occupancy.replaced or occupancy.foreign or (not joins and self._has_content())
        if in_the_way and (existing or not self._is_file) and not self._overwrite:
            raise HubconvError(f"{self.path} already exists. Choose another --output, or pass --overwrite.")
        return occupancy

    def commit(
        self, records: Sequence[OutputRecord], staged: Mapping[str, Path], occupancy: Occupancy
    ) -> None:
        records = [*occupancy.remaining, *records]
        if self._is_file:
            documents = {self.receipt_path.name: Receipt(outputs=records).dump()}
        else:
            documents = render_documents(records, kept_card=self._receipt_of_edited_card())
        files = dict(staged)
        for name, content in documents.items():
            files[name] = self.staging.new_file()
            files[name].write_bytes(content)
        unused_picture = not self._is_file and occupancy.replaced and PICTURE_NAME not in documents
        self.staging.commit(files, occupancy.stale + [PICTURE_NAME] * bool(unused_picture))

    def up_to_date(self, planned: Sequence[OutputRecord], source: Source) -> list[OutputRecord] | None:
        """The records of these very outputs, if an earlier run left them here."""
        old = self._read_receipt()
        by_recipe = {record.recipe: record for record in (old.outputs if old else ())}
        found = [by_recipe[record.recipe] for record in planned if record.recipe in by_recipe]
        sizes = {self.folder / file.path: file.bytes for record in found for file in record.files}
        if len(found) < len(planned) or any(
            not p.is_file() or p.stat().st_size != n for p, n in sizes.items()
        ):
            return None
        # A local source has no commit to compare, so it goes by time, as in make.
        statuses = (
            []
            if all(each.snapshot for each in source.with_others)
            else [path.stat() for path in _source_files(source)]
        )
        changed = max((max(status.st_mtime_ns, status.st_ctime_ns) for status in statuses), default=0)
        return found if changed <= self.receipt_path.stat().st_mtime_ns else None

    def _receipt_of_edited_card(self) -> Receipt | None:
        old, card = self._old_receipt(), self.folder / CARD_NAME
        if self._overwrite or not old or not card.is_file():
            return None
        return None if sha256_of(LocalBlob(CARD_NAME, card)) == old.card_sha256 else old

    def _is_source(self) -> HubconvError:
        return HubconvError(f"Writing {self.path} would overwrite the source. Choose another --output.")

    def _check_room_for_names(self, paths: Iterable[str]) -> None:
        targets = [self.folder / path for path in paths]
        blocked = [target for target in targets if target.is_dir()]
        parents = {parent for target in targets for parent in target.parents}
        blocked += [parent for parent in parents if parent.exists() and not parent.is_dir()]
        if blocked:
            raise HubconvError(
                f"{some_of(map(str, blocked))} already exists, and is a file where a folder must go or the "
                "other way round. Move it, or choose another --output."
            )

    def _existing_files(self, planned: Sequence[str]) -> set[str]:
        if self._is_file:
            return {path for path in planned if (self.folder / path).exists()}
        old = self._old_receipt()
        known = [*planned, *(file.path for output in (old.outputs if old else ()) for file in output.files)]
        folders = {(self.folder / path).parent for path in known}
        entries = (entry for folder in folders if folder.is_dir() for entry in folder.iterdir())
        return {entry.relative_to(self.folder).as_posix() for entry in entries if not entry.is_dir()}

    def _has_content(self) -> bool:
        if self._is_file or not self.folder.is_dir():
            return False
        return any(not entry.name.startswith(".") for entry in self.folder.iterdir())

    def _old_receipt(self) -> Receipt | None:
        """The earlier outputs of a folder. A lone file's receipt is simply replaced."""
        return None if self._is_file else self._read_receipt()

    def _read_receipt(self) -> Receipt | None:
        if not self.receipt_path.is_file():
            return None
        try:
            return read_receipt(LocalBlob(str(self.receipt_path), self.receipt_path))
        except HubconvError:
            if self._overwrite:
                return None
            raise


def _entry(path: Path) -> Path:
    """The directory entry that a rename would replace, which for a link is the link itself."""
    return path.parent.resolve() / path.name


def _source_files(source: Source) -> set[Path]:
    model = source.model
    names = {path for part in model.parts for path in part.weights.paths} | {CARD_NAME}
    blobs = [*model.side_files.values(), *(source.tree.files.get(name) for name in names)]
    blobs += [blob for other in source.with_others[1:] for blob in other.tree.files.values()]
    paths = [blob.path for blob in blobs if isinstance(blob, LocalBlob)]
    return {*map(_entry, paths), *(path.resolve() for path in paths)}


def check_disk(folder: Path, size: int, remedy: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free, needed = shutil.disk_usage(existing).free, size + _ROOM_FOR_DOCUMENTS
    if free < needed:
        raise HubconvError(
            f"There is too little disk space: {format_size(needed)} is needed in {existing}, and "
            f"{format_size(free)} is free. Free some, or {remedy}."
        )
