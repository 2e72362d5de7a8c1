"""Divides a text's chunks into passes that fit the memory and the disk, and counts the work that is done."""

import math
import os
import shutil
from collections.abc import Callable, Sequence

import torch

from hubconv.measuring.running.layers import FLOAT_BYTES, LayeredModel
from hubconv.measuring.subject import check_scratch
from hubconv_core.errors import HubconvError
from hubconv_core.units import format_size

# Each pass reads the model again, so a model with large layers may spend as much again on its chunks.
_MEMORY_FOR_CHUNKS = 600_000_000
# A chunk holds its embeddings, a layer's input and that layer's output.
_STATES_IN_MEMORY = 3
# Each is a thread.
_MOST_CHUNKS = 256
# The layers outside the blocks have inputs too, and some models pass more than one state between layers.
_SCRATCH_MARGIN = 2


class Meter:
    def __init__(self, report: Callable[[int, int], None]) -> None:
        self._report = report
        self._done = 0
        self._total = 1

    def expect(self, total: int) -> None:
        self._total = total
        self.watch()

    def advance(self, work: int) -> None:
        self.watch()
        self._done += work

    def watch(self) -> None:
        """Reports, and raises if the caller has cancelled."""
        self._report(min(self._done, self._total - 1), self._total)

    def finish(self) -> None:
        self._report(self._total, self._total)


def passes_over(
    chunks: Sequence[torch.Tensor], model: LayeredModel, *, keeps_inputs: bool
) -> list[Sequence[torch.Tensor]]:
    """Refuses a model that has no room even for one chunk at a time."""
    largest = max(block.memory for block in model.blocks)
    _check_memory(model, largest)
    state = FLOAT_BYTES * len(chunks[0]) * model.width
    most = min(max(_MEMORY_FOR_CHUNKS, largest) // (_STATES_IN_MEMORY * state), _MOST_CHUNKS)
    inputs = _SCRATCH_MARGIN * state * len(model.blocks) if keeps_inputs else 0
    check_scratch(model.scratch, model.scratch_for_tables + inputs)
    if keeps_inputs:
        most = min(most, (shutil.disk_usage(model.scratch).free - model.scratch_for_tables) // inputs)
    size = math.ceil(len(chunks) / math.ceil(len(chunks) / max(most, 1)))
    return [chunks[start : start + size] for start in range(0, len(chunks), size)]


def _check_memory(model: LayeredModel, needed: int) -> None:
    # Windows has no such call, and pages instead of ending the process.
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise HubconvError(
            f"One layer of {model.label} takes {format_size(needed)} in float32, and this machine has "
            f"{format_size(memory)} of memory.",
            "Use a larger machine.",
        )
