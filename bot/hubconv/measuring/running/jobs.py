"""The two things that a model is run for. Only these functions are used from outside this folder."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from hubconv.blueprints.exact import quietly
from hubconv.measuring.running.gradients import gather
from hubconv.measuring.running.layers import LayeredModel
from hubconv.measuring.running.passes import Meter
from hubconv.measuring.running.predictions import Comparison, Reference, work_to_predict
from hubconv.measuring.running.tokens import chunks_of
from hubconv.measuring.statistics import Run
from hubconv.measuring.texts import Text
from hubconv.output.scratch import scratch_folder
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model
from hubconv_core.tables.spelling import quoted

Report = Callable[[int, int], None]
# It takes a scratch folder, and gives an output as transformers would load it.
OpenOutput = Callable[[Path], Model]


def measure(model: Model, text: Text, device_name: str | None, report: Report) -> Run:
    device = _device(device_name)
    meter = Meter(report)
    with _running(model), scratch_folder() as scratch:
        layered = LayeredModel(model.primary_parts[0], device, scratch, meter.watch)
        chunks = chunks_of(text, model, layered.context)
        return Run(gather(layered, chunks, meter), len(chunks), len(chunks[0]), str(device))


def compare(
    original: Model, outputs: Sequence[OpenOutput], text: Text, device_name: str | None, report: Report
) -> list[Comparison]:
    device = _device(device_name)
    meter = Meter(report)
    comparisons = []
    with _running(original), scratch_folder() as scratch, tempfile.TemporaryFile(dir=scratch) as file:
        layered = LayeredModel(original.primary_parts[0], device, scratch, meter.watch)
        # hubconv's own text is short, and only the second half of a chunk counts.
        chunks = chunks_of(text, original, layered.context, overlapping=text.given is None)
        meter.expect(work_to_predict(layered, chunks) * (1 + len(outputs)))
        reference = Reference(layered, chunks, file, meter)
        for open_output in outputs:
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
                part = open_output(Path(own)).primary_parts[0]
                comparisons.append(
                    reference.compare(LayeredModel(part, device, Path(own), meter.watch), meter)
                )
    meter.finish()
    return comparisons


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    if name == "cpu":
        return torch.device(name)
    found = re.fullmatch(r"([a-z]+)(?::([0-9]{1,3}))?", name)
    is_there = found and accelerator and found[1] == accelerator.type
    if found and is_there and int(found[2] or 0) < torch.accelerator.device_count():
        return torch.device(name)
    others = f" or {accelerator.type}" if accelerator else ""
    raise UsageError(f"torch finds no device {quoted(name)}.", Phrase("Use --device=cpu{}.", others))


@contextmanager
def _running(model: Model) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise HubconvError(
            f"The memory ran out while a layer of {model.name} was running.",
            Phrase("Free some. If that was on a GPU, --device=cpu may have more."),
        ) from error
