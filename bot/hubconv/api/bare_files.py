"""A conversion from named files to named files, with no card or receipt. It replaces what is there."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hubconv.job.failures import explaining_os_errors
from hubconv.job.results import OnProgress, reporter
from hubconv.output.scratch import check_disk
from hubconv.output.staging import Staging
from hubconv_core.blob import LocalBlob
from hubconv_core.engine.run import Schedule, run
from hubconv_core.engine.store import PathStore
from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.planner import Planner
from hubconv_core.receipt.recording import Origin, finished_record, planned_record
from hubconv_core.receipt.records import RecordedRecipe, SourceRecord
from hubconv_core.source.model import Model
from hubconv_core.source.selection import Choice, select_model
from hubconv_core.source.tree import Tree, as_text, local_tree
from hubconv_core.source.weight_sets import set_of
from hubconv_core.tables.containers import Container
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.chain import Chain
from hubconv_core.units import format_size
from hubconv_core.writers.png import is_surely_a_buffer


@explaining_os_errors()
def write_bare_files(
    target: str,
    loader: str,
    source: str,
    outputs: Sequence[str],
    base: str | None,
    config: str | None,
    progress: OnProgress,
) -> list[str]:
    """Converts, and returns the lines of a report."""
    paths = [Path(output).resolve() for output in outputs]
    is_gguf = TARGETS[target].container is Container.GGUF
    model = _vocoder(source) if is_gguf else _model(source)
    blobs = [part.weights.tree.files[name] for part in model.parts for name in part.weights.paths]
    inputs = [blob.path for blob in blobs if isinstance(blob, LocalBlob)] + [
        Path(path) for path in (base, config) if path
    ]
    if len({*paths} - {path.resolve() for path in inputs}) < len(paths):
        raise HubconvError("An output would overwrite the source, or another output.", "Choose another name.")
    if config:
        # The script stores parameters only, and its loader fails on anything else.
        (part,) = model.parts
        tensors = {
            name: tensor for name, tensor in part.checkpoint.tensors.items() if not is_surely_a_buffer(tensor)
        }
        settings = json_file.read_object(LocalBlob(config, Path(config)))
        part = replace(part, checkpoint=Checkpoint(tensors, part.checkpoint.metadata), config=settings)
        model = replace(model, parts=(part,))
    planner = Planner(Chain(model, _model(base) if base else None))
    output = planner.plan(TARGETS[target], loader, Recipe(), paths[0].name)
    schedule = Schedule(output.files)
    report = reporter("converting", progress, None)
    with ExitStack() as stack:
        stagings = [stack.enter_context(Staging(path, is_file=True)) for path in paths]
        check_disk(paths[0].parent, sum(file.size for file in output.files), "choose another output")
        staged = {file: staging.new_file() for file, staging in zip(output.files, stagings, strict=True)}
        store = PathStore(stagings[0].folder, staged)
        written = run(schedule, store, watch=lambda done: report(done, schedule.size))
        for file, path in zip(output.files, paths, strict=True):
            staged[file].replace(path)
    origin = Origin(SourceRecord(name=model.name), None, [], {})
    record = finished_record(planned_record(output, origin, RecordedRecipe()), output, written)
    error = f", weight error {record.error.relative * 100:.3g}%" if record.error else ""
    return [*record.notes, f"Wrote {', '.join(outputs)}: {format_size(record.weight_bytes)}{error}"]


def _vocoder(text: str) -> Model:
    folder = Path(text).resolve()
    return select_model(local_tree(folder), as_text(folder.name), Choice(component="vocoder"))


def _model(text: str) -> Model:
    path = Path(text)
    if not path.is_file():
        raise HubconvError(f"{text} was not found.", "Check the path.")
    # The scripts read safetensors whatever a file is called.
    name = path.name if set_of(path.name) else f"{path.name}.safetensors"
    return select_model(Tree({name: LocalBlob(name, path)}), path.name, Choice(file=name))
