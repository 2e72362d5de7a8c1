"""Measures a source's importance matrix, and keeps it in the Hub's cache of assets for the next run."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from gguf import Keys

from hubconv.job.access import Access
from hubconv.job.placeholders import safe_name
from hubconv.job.results import OPERATIONS, OnProgress, reporter
from hubconv.job.source import Source
from hubconv.measuring.arrangement import Arrangement
from hubconv.measuring.imatrix_file import BlankImatrix, write_imatrix
from hubconv.measuring.statistics import Run
from hubconv.measuring.subject import check_runnable, language_model_in, tokenizer_files_of
from hubconv.measuring.texts import Text
from hubconv.output.scratch import scratch_folder
from hubconv_core.blob import Blob, LocalBlob, MemoryBlob, sha256_of
from hubconv_core.engine.workers import check_cancel
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf, imatrix
from hubconv_core.receipt.fingerprint import digest_of
from hubconv_core.source.gguf_names import is_imatrix_name
from hubconv_core.units import counted

# Raise it whenever the same model and text come to give other sums. Kept files are then measured again.
_REVISION = 1


class Measurer:
    """One source and one text. Making it refuses a source that is no language model."""

    def __init__(self, source: Source, text: Text, access: Access) -> None:
        self.model = language_model_in(source.planner, source.name)
        self.text = text
        self._arrangement = Arrangement(self.model.primary_parts[0])
        self._source = source
        self._access = access

    @cached_property
    def key(self) -> str:
        """Gives a hash of all that decides the measurement."""
        origin = self._source.origin
        tokenizer = {name: sha256_of(blob) for name, blob in tokenizer_files_of(self.model).items()}
        loras = [(lora.strength, lora.component) for lora in origin.loras]
        config = dict(self.model.primary_parts[0].config)
        return digest_of([_REVISION, origin.contents, loras, config, tokenizer, self.text.sha256])

    @property
    def file_name(self) -> str:
        name = f"{safe_name(self._source.record.name, self._source.suffix)}-imatrix.gguf"
        # With a type in its name, an app would take it for a model.
        return name if is_imatrix_name(name) else "imatrix.gguf"

    @property
    def kept_path(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_ASSETS_CACHE, "hubconv", "imatrix", f"{self.key[:32]}.gguf")

    def blank(self) -> Blob:
        return BlankImatrix(self.file_name, self._arrangement, self.text.name)

    def kept(self) -> Blob | None:
        """Gives the file from an earlier run, unless it is gone or damaged."""
        if not self.kept_path.is_file():
            return None
        blob = LocalBlob(self.file_name, self.kept_path)
        return blob if self.is_this(blob) else None

    def is_this(self, blob: Blob) -> bool:
        try:
            measurement = imatrix.read_imatrix(blob).measurement
        except HubconvError:
            return False
        return measurement is not None and measurement.key == self.key

    def measure_into(self, path: Path, device: str | None, progress: OnProgress | None) -> Run:
        check_runnable(self.model)
        # Only a job that runs a model pays for importing torch.
        from hubconv.measuring.running.jobs import measure

        report = reporter("measuring", progress, self._access.cancel, OPERATIONS)
        found = measure(self.model, self.text, device, report)
        keys: dict[str, gguf.Value] = {
            Keys.IMatrix.DATASETS: [self.text.name],
            Keys.IMatrix.CHUNK_COUNT: found.chunks,
            Keys.IMatrix.CHUNK_SIZE: found.chunk_tokens,
            imatrix.TEXT_HASH_KEY: self.text.sha256,
            imatrix.MEASUREMENT_KEY: self.key,
        }
        write_imatrix(path, self._arrangement, found.findings, keys)
        return found

    def measure_and_keep(self, device: str | None, progress: OnProgress | None) -> Blob:
        if not self._can_be_kept():
            with scratch_folder() as folder:
                self.measure_into(folder / self.file_name, device, progress)
                return MemoryBlob(self.file_name, memoryview((folder / self.file_name).read_bytes()))
        with self._keeping() as staged:
            # Another job may have measured it while this one waited.
            if not self.kept():
                self.measure_into(staged, device, progress)
        return LocalBlob(self.file_name, self.kept_path)

    def keep_copy_of(self, path: Path) -> None:
        """Spares a later `--imatrix auto` the work, if the cache can be written."""
        with suppress(OSError), self._keeping() as staged:
            if not self.kept():
                shutil.copyfile(path, staged)

    def _can_be_kept(self) -> bool:
        """Makes the cache's folder. A home folder may be read-only."""
        with suppress(OSError):
            self.kept_path.parent.mkdir(parents=True, exist_ok=True)
        return os.access(self.kept_path.parent, os.W_OK)

    @contextmanager
    def _keeping(self) -> Iterator[Path]:
        """Gives a place for the file, which is kept if it is there at the end."""
        self.kept_path.parent.mkdir(parents=True, exist_ok=True)
        staged = self.kept_path.with_suffix(".partial")
        lock = FileLock(self.kept_path.with_suffix(".lock"), timeout=1)
        while not lock.is_locked:
            check_cancel(self._access.cancel)
            with suppress(Timeout):
                lock.acquire()
        try:
            staged.unlink(missing_ok=True)
            yield staged
            if staged.exists():
                staged.replace(self.kept_path)
        finally:
            staged.unlink(missing_ok=True)
            lock.release()


def notes_on_experts(unreached: Mapping[int, Sequence[int]]) -> list[str]:
    if not unreached:
        return []
    places = [f"{some_of(map(str, experts), 8)} in layer {layer}" for layer, experts in unreached.items()]
    listed = "; ".join(places[:3])
    if further := places[3:]:
        listed += f"; and others in {counted(len(further), 'more layer')}"
    return [
        f"No token reached {sum(map(len, unreached.values())):,} of the experts: {listed}. They get the "
        "plain fit. A longer or more varied text may reach them."
    ]
