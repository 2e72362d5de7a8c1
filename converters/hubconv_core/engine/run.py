"""Turns planned files into steps, and steps into chunk-sized tasks."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from hubconv_core.blob import Extent
from hubconv_core.dtypes import size_of
from hubconv_core.encoder import Chunk, Encoded, Encoder
from hubconv_core.engine.prefetch import FetchPlan, Prefetcher
from hubconv_core.engine.sink import WINDOW_CHUNKS, Sink, window_for
from hubconv_core.engine.store import Beginning, Store, Written
from hubconv_core.engine.workers import Task, default_threads, run_tasks
from hubconv_core.errors import Cancelled
from hubconv_core.plan import Item, PlannedFile
from hubconv_core.tensor import Reader, Tensor


@dataclass(frozen=True, slots=True)
class _Step:
    """One read of a tensor, for all the files that want it."""

    tensor: Tensor
    rows_together: int
    uses: list[tuple[PlannedFile, Item]]
    # The tensors whose largest values it needs, and no earlier step has found.
    scans: list[Tensor]


class Schedule:
    """The order of work for a set of files, or for what follows their beginnings. It can be run once."""

    def __init__(
        self, files: Sequence[PlannedFile], beginnings: Mapping[PlannedFile, Beginning] | None = None
    ) -> None:
        self.files = files
        self.beginnings = beginnings or {}
        steps: dict[tuple[Tensor, int], _Step] = {}
        for file in files:
            for item in _items_left(file, self.beginnings.get(file)):
                # Some searches look at a whole chunk, so an encoder must get the same chunks in any company.
                cut = item.tensor, item.encoder.rows_together
                steps.setdefault(cut, _Step(*cut, uses=[], scans=[])).uses.append((file, item))
        self.steps = sorted(steps.values(), key=lambda step: step.tensor.position)
        reads: list[Extent] = []
        scanned: set[Tensor] = set()
        for step in self.steps:
            wanted = dict.fromkeys(tensor for _, item in step.uses for tensor in item.peak_inputs)
            step.scans.extend(tensor for tensor in wanted if tensor not in scanned)
            scanned.update(step.scans)
            reads += [extent for tensor in (*step.scans, step.tensor) for extent in tensor.planned_reads()]
        self.fetch = FetchPlan(reads)
        self.size = sum(step.tensor.size for step in self.steps)
        self.blobs = list(dict.fromkeys(extent.blob for extent in reads))
        self.fetch_size = self.fetch.size + sum(blob.unplanned_fetch for blob in self.blobs)
        self.scratch_size = self.fetch.scratch_size + sum(blob.unplanned_scratch for blob in self.blobs)


def _items_left(file: PlannedFile, beginning: Beginning | None) -> Sequence[Item]:
    if beginning is None:
        return file.items
    return sorted(file.items, key=lambda item: item.tensor.position)[beginning.last.items :]


def run(
    schedule: Schedule,
    store: Store,
    *,
    watch: Callable[[int], None],
    threads: int | None = None,
) -> dict[PlannedFile, Written]:
    """Writes every file.

    `watch` is told the source bytes done, in the caller's thread, and may raise to stop.
    """
    job = _Run(schedule, store)
    try:
        for sink in job.sinks.values():
            if not sink.file.items and not sink.file.by_product:
                sink.open()
                sink.finish()
        run_tasks(job.tasks(), threads or default_threads(), lambda: watch(job.done), job.abort)
        for blob in schedule.blobs:
            blob.check_after_reading()
        for file, sink in job.sinks.items():
            if file.by_product and (origin := job.sinks[file.by_product[0]].written):
                sink.open()
                sink.finish(origin.by_products[file.by_product[1]])
    finally:
        job.close()
    return {file: sink.written for file, sink in job.sinks.items() if sink.written}


@dataclass(slots=True)
class _Peak:
    chunks_left: int
    value: float = 0.0


class _Run:
    def __init__(self, schedule: Schedule, store: Store) -> None:
        self.done = 0
        files_at_once = max((len(step.uses) for step in schedule.steps), default=1)
        window = WINDOW_CHUNKS if store.is_slow else window_for(files_at_once)
        self.sinks = {
            file: Sink(file, store, schedule.beginnings.get(file), window) for file in schedule.files
        }
        self._store = store
        self._steps = schedule.steps
        self._source = Prefetcher(schedule.fetch, store.scratch, is_in_a_hurry=not store.is_slow)
        self._changed = threading.Condition()
        self._aborted = False
        self._peaks: dict[Tensor, _Peak] = {}

    def tasks(self) -> Iterator[Task]:
        """Yields the work in order.

        A task waits only for earlier ones, so any number of workers gets through.
        """
        issued: Counter[PlannedFile] = Counter()
        items_left = Counter(file for step in self._steps for file, _ in step.uses)
        unopened = set(items_left)
        closing: list[Sink] = []
        for step in self._steps:
            for file, _ in step.uses:
                if file in unopened:
                    unopened.remove(file)
                    # Earlier files finish first, so that the store knows how many it holds.
                    self._wait_until(lambda: all(sink.written for sink in closing))
                    closing.clear()
                    self.sinks[file].open()
                items_left[file] -= 1
            for tensor in step.scans:
                reader = Reader(self._source.read)
                self._peaks[tensor] = _Peak(sum(1 for _ in tensor.chunks()))
                for elements in tensor.chunks():
                    yield partial(self._scan, tensor, reader, elements, self._peaks[tensor])
            reader = Reader(self._source.read)
            for elements in step.tensor.chunks(step.rows_together):
                tickets = []
                for file, _ in step.uses:
                    tickets.append(issued[file])
                    issued[file] += 1
                yield partial(self._encode, step, reader, elements, tickets)
            closing.extend(self.sinks[file] for file, _ in step.uses if not items_left[file])

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._aborted or condition())
            if self._aborted:
                raise Cancelled

    def _scan(self, tensor: Tensor, reader: Reader, elements: range, peak: _Peak) -> None:
        from hubconv_core.kernels.peak import peak as largest_magnitude
        from hubconv_core.kernels.scalars import elements as typed

        value = largest_magnitude(typed(tensor.read(reader, elements), tensor.read_dtype))
        with self._changed:
            peak.value = max(peak.value, value)
            peak.chunks_left -= 1
            self._changed.notify_all()

    def _encode(self, step: _Step, reader: Reader, elements: range, tickets: Sequence[int]) -> None:
        raw = step.tensor.read(reader, elements)
        is_last = elements.stop == step.tensor.count
        # Several GGUF mixes give a tensor the same type, and then share the work and the bytes.
        encoded: dict[tuple[Encoder, float], Encoded] = {}
        for (file, item), ticket in zip(step.uses, tickets, strict=True):
            peak = self._peak_of(item.peak_inputs)
            if (item.encoder, peak) not in encoded:
                encoded[item.encoder, peak] = item.encoder.encode(Chunk(step.tensor, elements, raw, peak))
            self.sinks[file].put(ticket, item, encoded[item.encoder, peak], ends_item=is_last)
        with self._changed:
            self.done += size_of(step.tensor.dtype, len(elements))
            self._changed.notify_all()

    def _peak_of(self, tensors: Sequence[Tensor]) -> float:
        peaks = [self._peaks[tensor] for tensor in tensors]
        self._wait_until(lambda: not any(peak.chunks_left for peak in peaks))
        return max((peak.value for peak in peaks), default=0.0)

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify_all()
        self._source.close()
        self._store.abort()
        for sink in self.sinks.values():
            sink.abort()

    def close(self) -> None:
        self._source.close()
        for sink in self.sinks.values():
            # Finished files are closed already. On a full disk the rest fail again here.
            with suppress(OSError):
                sink.close()
