"""Goes through an output's files and tensors, and collects what is wrong with them."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from hubconv_core.blob import Blob, sha256_of
from hubconv_core.dtypes import FULL_PRECISION, Bytes, to_float32
from hubconv_core.engine.prefetch import FetchPlan, Prefetcher
from hubconv_core.engine.workers import Task, check_cancel, default_threads, run_tasks
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats.headers import read_header
from hubconv_core.loaders.stored import StoredPart
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.receipt.records import FileRecord, OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.mmproj_files import BACKBONE, MMPROJ
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tree import Tree
from hubconv_core.source.weight_sets import set_name
from hubconv_core.tables.containers import Container
from hubconv_core.tables.targets import TARGETS
from hubconv_core.tensor import Checkpoint, Reader, Tensor
from hubconv_core.transforms.exclusion import excluded_names
from hubconv_core.transforms.experts import are_transposed, split_experts
from hubconv_core.verifier import configs, quantized_sources
from hubconv_core.verifier.tolerances import SELF_CONTAINED, Distance, chunks_of, distance

# The receipt rounds its errors, and the kernels sum in float32.
_MARGIN = 1.02


class Verifier:
    """Collects `problems`; none means that the output is sound."""

    def __init__(self, tree: Tree, watch: Callable[[int, int], None]) -> None:
        self.problems: list[str] = []
        self.not_compared: list[str] = []
        self.files = 0
        self.tensors = 0
        self._tree = tree
        self._watch = watch
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._done = 0
        self.total = 0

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

    def check_weights(self, output: OutputRecord, source: Model | None, *, knows_family: bool = True) -> None:
        """Checks an output's tensors and settings.

        With no source, quantized values can only be checked to be finite.
        """
        target = TARGETS[output.target]
        by_part: dict[str, list[FileRecord]] = defaultdict(list)
        for file in output.weight_files:
            by_part[str(file.part)].append(file)
        pairs: list[tuple[Tensor, Tensor | None]] = []
        # The receipt's error is the language model's, and says nothing of the mmproj beside it.
        unmeasured: set[Tensor] = set()
        companions = {label: name for label in by_part if (name := _companion_in(label, output))}
        for label, files in by_part.items():
            part = _source_part(source, label, companions, len(by_part)) if source else None
            try:
                checkpoint = self._read(files, target.container)
                if part and label not in companions:
                    part = quantized_sources.as_converted(part, checkpoint)
                copied = quantized_sources.copied_names(checkpoint, part, target)
                stored = StoredPart(self._tree, output, files, checkpoint, copied)
                decoded = stored.decoded
                is_primary = part.primary if part else len(by_part) == 1
                self._report_unread(stored, must_be_read=is_primary and target.quantizes)
                if is_primary:
                    self.problems += _own_problems(stored, part if knows_family else None)
                if source and part:
                    self.problems += _problems_against(stored, source, part)
            except HubconvError as error:
                self.problems.append(error.worded(as_flag))
                continue
            if output.hints.components == (BACKBONE, MMPROJ) and label in companions:
                unmeasured.update(decoded.tensors.values())
            if part:
                pairs += self._pair(decoded.tensors, part, output)
            else:
                pairs += [(tensor, None) for tensor in decoded.tensors.values()]
        if source:
            self.problems += configs.copy_problems(output, source)
            self.not_compared += _not_compared(output, source)
        self._check_pairs(pairs, output, unmeasured)

    def _report_unread(self, stored: StoredPart, *, must_be_read: bool) -> None:
        """Reports the quantized layers that cannot be decoded, so that none passes for checked."""
        faults = stored.decoding.faults
        if must_be_read:
            self.problems += [fault.cause.worded(as_flag) for fault in faults.values()]
        elif faults:
            self.not_compared.append(f"These quantized tensors could not be decoded: {some_of(faults)}.")

    def _check_pairs(
        self, pairs: list[tuple[Tensor, Tensor | None]], output: OutputRecord, unmeasured: Collection[Tensor]
    ) -> None:
        pairs.sort(key=lambda pair: (pair[1] or pair[0]).position)
        self.tensors += len(pairs)
        reads = [extent for _, original in pairs if original for extent in original.planned_reads()]
        has_importance = output.options.imatrix is not None
        fetcher = Prefetcher(FetchPlan(reads), None)
        distances: dict[Tensor, Distance] = defaultdict(Distance)
        faults: dict[Tensor, str] = {}

        def check(
            tensor: Tensor, original: Tensor | None, elements: range, ours: Reader, theirs: Reader
        ) -> None:
            expected = original.read(theirs, elements) if original else None
            try:
                found = _compare(tensor, original, expected, elements, ours, has_importance=has_importance)
            except HubconvError:
                faults[tensor] = "cannot be decoded"
                found = Distance()
            if not found.is_rounding:
                faults[tensor] = (
                    "differs from the source by more than rounding" if original else "is not finite"
                )
            self._advance(len(elements) * tensor.extent.size // max(tensor.count, 1))
            with self._lock:
                distances[tensor] += found

        def tasks() -> Iterator[Task]:
            for tensor, original in pairs:
                readers = Reader(), Reader(fetcher.read)
                for elements in chunks_of(tensor):
                    yield partial(check, tensor, original, elements, *readers)

        try:
            self._run(tasks(), fetcher.close)
        finally:
            fetcher.close()
        stated = max(output.error.worst.values(), default=0) if output.error else 0
        for tensor, total in distances.items():
            if fault := faults.get(tensor) or _too_far(total, math.inf if tensor in unmeasured else stated):
                self.problems.append(f"Tensor {tensor.name} in {tensor.extent.blob.name} {fault}.")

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

    def _read(self, files: Sequence[FileRecord], container: Container) -> Checkpoint:
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, str] = {}
        fields: dict[str, bytes] = {}
        for file in files:
            if blob := self._tree.files.get(file.path):
                shard = read_header(blob, container, neighbours={})
                tensors.update(shard.tensors)
                metadata = {**shard.metadata, **metadata}
                fields = {**shard.fields, **fields}
        return Checkpoint(tensors, metadata, fields)

    def _pair(
        self, stored: Mapping[str, Tensor], part: Part, output: OutputRecord
    ) -> Iterator[tuple[Tensor, Tensor]]:
        excluded = excluded_names(part, output.options.exclude)
        expert_names = output.hints.expert_names
        expected: dict[str, Tensor] = {}
        for name, tensor in part.checkpoint.tensors.items():
            if name in stored:
                expected[name] = tensor
            elif name not in excluded:
                is_transposed = part.has_transposed_experts or are_transposed(name, part.checkpoint.tensors)
                experts = (
                    split_experts(tensor, expert_names, is_transposed=is_transposed) if expert_names else []
                )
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
            convertible = original.dtype in FULL_PRECISION and tensor.dtype in SELF_CONTAINED
            if tensor.shape == original.shape and (convertible or tensor.dtype == original.dtype):
                yield stored[name], original
            else:
                self.problems.append(
                    f"Tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
                    f"but {original.dtype} {list(original.shape)} in the source."
                )


def _compare(
    tensor: Tensor,
    original: Tensor | None,
    expected: Bytes | None,
    elements: range,
    output: Reader,
    *,
    has_importance: bool,
) -> Distance:
    """Measures how far a run of the tensor is from the source.

    `expected` is that run of `original`, as it was read.
    """
    is_scaled = isinstance(tensor.computed, Scaled)
    if original is None or expected is None:
        is_quantized = is_scaled or tensor.dtype in SELF_CONTAINED.keys() - FULL_PRECISION
        return Distance(
            is_rounding=not is_quantized or bool(np.isfinite(tensor.values(output, elements)).all())
        )
    if original.read_dtype == tensor.dtype and not is_scaled:
        return Distance(is_rounding=np.array_equal(expected, tensor.read(output, elements)))
    return distance(
        tensor, to_float32(expected, original.read_dtype), elements, output, has_importance=has_importance
    )


def _too_far(total: Distance, stated: float) -> str | None:
    """Says how a whole tensor's error is above its format's bound or the receipt's figure, if it is."""
    if not total.noise <= total.allowed:
        return f"differs from the source by {total.relative:.1%}, which its format does not explain"
    if total.relative > stated * _MARGIN + 1e-5:
        return f"differs from the source by {total.relative:.2%}, and the receipt says at most {stated:.2%}"
    return None


def _own_problems(stored: StoredPart, part: Part | None) -> Iterator[str]:
    """Checks the index, manifest or scales of weights that hubconv laid out, and did not copy as files."""
    target = TARGETS[stored.output.target]
    yield from configs.index_problems(stored)
    if target.container is Container.PNG:
        yield from configs.manifest_problems(stored)
    if target.quantizes and target.container is Container.SAFETENSORS:
        yield from configs.scale_problems(stored, part)


def _problems_against(stored: StoredPart, source: Model, part: Part) -> Iterator[str]:
    if TARGETS[stored.output.target].container is Container.GGUF:
        yield from configs.gguf_problems(stored, source, part)
    else:
        yield from configs.config_problems(stored, part)
        yield from configs.metadata_problems(stored, part)


def _not_compared(output: OutputRecord, source: Model) -> Iterator[str]:
    if lacking := [file.path for file, blob in configs.copied_files(output, source).items() if not blob]:
        yield f"These files were not compared, since the source lacks them: {some_of(lacking, 10)}."
    if output.options.calibration:
        yield "Input scales were not compared: they come from the calibration, not from the source."
    if output.options.imatrix:
        yield (
            "The scales were not compared with the importance matrix. They were held to the error in the "
            "receipt, and each value to its nearest code."
        )


def _companion_in(label: str, output: OutputRecord) -> str | None:
    """Gives `mmproj` for the label `model.safetensors (mmproj)`, and None for a label of the model itself."""
    names = (name for name in output.hints.components if name != BACKBONE)
    return next((name for name in names if label.endswith(f" ({name})")), None)


def _source_part(source: Model, label: str, companions: Mapping[str, str], count: int) -> Part:
    """Finds the part that the receipt labels so. A copy of the source may have other file names.

    The output has `count` parts, and `companions` names those of them that are companions, by their labels.
    """
    if companions.get(label) in source.companions:
        return source.companions[companions[label]]
    parts = () if label in companions else source.parts
    folder = label.rpartition("/")[0]
    for matches in (
        [part for part in parts if part.weights.label == label],
        [part for part in parts if folder and part.weights.folder == folder],
        [part for part in parts if part.primary and count - len(companions) == 1],
    ):
        if len(matches) == 1:
            return matches[0]
    raise HubconvError(
        f"{source.name} has no {label}, which the output was made from.", Phrase("Check --against.")
    )
