"""Checks an output against its receipt and its source, without the kernels that wrote it."""

import posixpath
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hubconv_core.blob import Blob, sha256_of
from hubconv_core.dtypes import FULL_PRECISION, to_float32
from hubconv_core.engine.prefetch import FetchPlan, Prefetcher
from hubconv_core.engine.workers import Task, check_cancel, default_threads, run_tasks
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf, json_file, safetensors
from hubconv_core.formats.png import reading as png_reading
from hubconv_core.globs import Globs
from hubconv_core.receipt import FileRecord, OutputRecord
from hubconv_core.source.model import Model, Part, sign_of_quantization
from hubconv_core.source.tree import Tree, join
from hubconv_core.source.weight_sets import set_name
from hubconv_core.tensor import Checkpoint, Reader, Tensor
from hubconv_core.tolerances import LOSSY_TYPES, is_rounding_of
from hubconv_core.transforms.dequantize import dequantize
from hubconv_core.transforms.experts import split_experts
from hubconv_core.transforms.scaled import Scaled

_READERS: dict[str, Callable[[Blob], Checkpoint]] = {
    "GGUF": gguf.read,
    "PNG": partial(png_reading.read, beside=None),
}


class Verifier:
    """Collects `problems`; none means that the output is sound."""

    def __init__(self, tree: Tree, watch: Callable[[int, int], None]) -> None:
        self.problems: list[str] = []
        self.files = self.tensors = 0
        self._tree = tree
        self._watch = watch
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._done = self.total = 0
        self._damaged: set[str] = set()

    def check_files(self, outputs: Sequence[OutputRecord], *, tensors_follow: bool = False) -> None:
        records = {file.path: file for output in outputs for file in output.files}
        sets = {set_name(path) for path in records} - {None}
        for path in self._tree.files:
            if path not in records and set_name(path) in sets:
                self.problems.append(f"{path} is not in the receipt, and a loader may take it for the model.")
        tasks = []
        for path, record in records.items():
            blob = self._tree.files.get(path)
            if blob is None:
                self.problems.append(f"{path} is missing.")
            elif blob.size != record.bytes:
                self.problems.append(f"{path} has {blob.size:,} bytes; the receipt says {record.bytes:,}.")
            else:
                tasks.append(partial(self._check_hash, blob, record))
                self.total += blob.size
        self.files += len(records)
        if tensors_follow:
            self.total += sum(file.bytes for output in outputs for file in output.weight_files)
        self._run(iter(tasks))

    def check_tensors(self, output: OutputRecord, source: Model | None) -> None:
        """With no source, quantized values can only be checked to be finite."""
        by_part: dict[str, list[FileRecord]] = defaultdict(list)
        for file in output.weight_files:
            by_part[str(file.part)].append(file)
        pairs: list[tuple[Tensor, Tensor | None]] = []
        for label, files in by_part.items():
            part = _source_part(source, label, len(by_part)) if source else None
            try:
                stored = self._read(files)
                # Scales that were only copied from the source are tensors like any other.
                if not (part and sign_of_quantization(part.checkpoint, part.config)):
                    stored = dequantize(stored, self._config_beside(files[0])) or stored
            except HubconvError as error:
                self.problems.append(str(error))
                continue
            pairs += (
                self._pair(stored.tensors, part, output)
                if part
                else [(t, None) for t in stored.tensors.values()]
            )
        pairs.sort(key=lambda pair: (pair[1] or pair[0]).position)
        self.tensors += len(pairs)
        reads = [extent for _, original in pairs if original for extent in original.planned_reads()]
        is_weighted = output.options.imatrix is not None
        fetcher = Prefetcher(FetchPlan(reads), None)

        def tasks() -> Iterator[Task]:
            for tensor, original in pairs:
                readers = Reader(), Reader(fetcher.read)
                for elements in tensor.chunks():
                    yield partial(self._check_values, tensor, original, elements, *readers, is_weighted)

        try:
            self._run(tasks(), fetcher.close)
        finally:
            fetcher.close()

    def _run(self, tasks: Iterator[Task], close: Callable[[], None] = lambda: None) -> None:
        def abort() -> None:
            self._stop.set()
            close()

        run_tasks(tasks, default_threads(), lambda: self._watch(self._done, self.total), abort)

    def _advance(self, size: int) -> None:
        check_cancel(self._stop)
        with self._lock:
            self._done += size

    def _check_hash(self, blob: Blob, record: FileRecord) -> None:
        if sha256_of(blob, self._advance) != record.sha256:
            self.problems.append(f"{record.path} does not have the SHA-256 hash that the receipt gives.")

    def _read(self, files: Sequence[FileRecord]) -> Checkpoint:
        tensors: dict[str, Tensor] = {}
        for file in files:
            if blob := self._tree.files.get(file.path):
                read = _READERS.get(file.format.partition(",")[0], safetensors.read)
                tensors.update(read(blob).tensors)
        return Checkpoint(tensors, {})

    def _config_beside(self, file: FileRecord) -> Mapping[str, Any]:
        blob = self._tree.files.get(join(posixpath.dirname(file.path), "config.json"))
        return json_file.read_object(blob) if blob else {}

    def _pair(
        self, stored: Mapping[str, Tensor], part: Part, output: OutputRecord
    ) -> Iterator[tuple[Tensor, Tensor]]:
        excluded = Globs(output.options.exclude)
        expert_names = output.hints.get("expert_names", "").split(",")
        expected: dict[str, Tensor] = {}
        for name, tensor in part.checkpoint.tensors.items():
            if name in stored:
                expected[name] = tensor
            elif not excluded.match(name, part.match.prefix):
                experts = split_experts(tensor, expert_names) if expert_names[0] else []
                expected.update({piece.name: piece for piece in experts or [tensor]})
        if missing := [name for name in expected if name not in stored]:
            self.problems.append(
                f"Tensors of the source are missing from the output: {some_of(missing, 10)}."
            )
        if extra := [name for name in stored if name not in expected]:
            self.problems.append(f"The output has extra tensors that the source lacks: {some_of(extra, 10)}.")
        for name, original in expected.items():
            if name not in stored:
                continue
            tensor = stored[name]
            convertible = original.dtype in FULL_PRECISION and tensor.dtype in LOSSY_TYPES
            if tensor.shape == original.shape and (convertible or tensor.dtype == original.dtype):
                yield stored[name], original
            else:
                self.problems.append(
                    f"Tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
                    f"but {original.dtype} {list(original.shape)} in the source."
                )

    def _check_values(
        self,
        tensor: Tensor,
        original: Tensor | None,
        elements: range,
        output: Reader,
        source: Reader,
        is_weighted: bool,
    ) -> None:
        is_scaled = isinstance(tensor.computed, Scaled)
        expected = original.read(source, elements) if original else None
        fault = "differs from the source by more than rounding" if original else "is not finite"
        try:
            if original is None or expected is None:
                quantized = is_scaled or tensor.dtype in LOSSY_TYPES - FULL_PRECISION
                sound = not quantized or bool(np.isfinite(tensor.values(output, elements)).all())
            elif original.read_dtype == tensor.dtype and not is_scaled:
                sound = np.array_equal(expected, tensor.read(output, elements))
            else:
                values = to_float32(expected, original.read_dtype)
                sound = is_rounding_of(tensor, values, elements, output, is_weighted=is_weighted)
        except HubconvError:
            sound, fault = False, "cannot be decoded"
        self._advance(len(elements) * tensor.extent.size // max(tensor.count, 1))
        with self._lock:
            if not sound and tensor.name not in self._damaged:
                self._damaged.add(tensor.name)
                self.problems.append(f"Tensor {tensor.name} in {tensor.extent.blob.name} {fault}.")


def _source_part(source: Model, label: str, count: int) -> Part:
    folder = label.rpartition("/")[0]
    for matches in (
        [part for part in source.parts if part.label == label],
        [part for part in source.parts if part.role and label.endswith(f"({part.role})")],
        [part for part in source.parts if folder and part.weights.folder == folder],
        source.primary_parts if count == 1 else [],
    ):
        if len(matches) == 1:
            return matches[0]
    raise HubconvError(f"{source.name} has no {label}, which the output was made from. Check --against.")
