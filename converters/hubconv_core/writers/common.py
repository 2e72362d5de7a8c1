"""What packaging needs for every kind of file."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.hints import Hints
from hubconv_core.models.all_in_one import Kind, text_encoders_in
from hubconv_core.models.placement import class_in
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, PlannedFile
from hubconv_core.source.components import ComponentWeights, kind_of
from hubconv_core.source.model import Model, Part
from hubconv_core.source.sentence_models import sentence_class
from hubconv_core.source.side_files import is_licence
from hubconv_core.writers.order import Order


def no_tensor_left(part: Part) -> HubconvError:
    return HubconvError(
        f"No tensor of {part.weights.label} is left.", Phrase("Check the source and --exclude.")
    )


def check_fits_output(order: Order, files: Sequence[PlannedFile]) -> None:
    if order.file_name and len(files) > 1:
        raise HubconvError(
            f"{order.model.name} has {len(files)} parts, which do not fit in one file.",
            Phrase("Give a folder to --output, or choose one with --component."),
        )


def check_config_is_written(order: Order) -> None:
    """Refuses a lone weights file, for a loader that applies scales only if config.json says so."""
    if order.file_name:
        raise HubconvError(
            f"{order.loader} applies scales only when config.json says so, and computes garbage from the "
            "weights file alone.",
            Phrase("Give a folder to --output."),
        )


def side_files(order: Order, files: Sequence[PlannedFile], *, licences_only: bool) -> list[PlannedFile]:
    """Plans copies of the configs, tokenizers and licences that `files` do not replace."""
    if order.file_name:
        return []
    # On Windows and macOS, names that differ only in case are one file.
    taken = {file.path.casefold() for file in files}
    copies = []
    # Lower case comes first, so config.json wins over Config.json.
    for path, blob in sorted(order.model.side_files.items(), key=lambda entry: entry[0].swapcase()):
        if path.casefold() not in taken and (is_licence(path) or not licences_only):
            taken.add(path.casefold())
            copies.append(PlannedFile.copy_of(blob, path))
    return copies


def source_size(part: Part) -> int:
    weights = part.weights
    if kind_of(part):
        return weights.size
    return sum(weights.tree.files[path].size for path in weights.paths if path != weights.index)


def absorbed_size(model: Model) -> int:
    """Adds up the source's other parts that went into a converted one, as a VAE goes into a checkpoint."""
    if not model.set_aside:
        return 0
    read = {tensor.extent.blob for part in model.parts for tensor in part.checkpoint.tensors.values()}
    return sum(
        source_size(part)
        for part in model.set_aside
        if any(part.weights.tree.files[path] in read for path in part.weights.files)
    )


def file_name_from(words: Iterable[str], separator: str) -> str:
    """Joins the words that are not empty into a name that is safe, and not hidden, on every platform."""
    return re.sub(r"[^\w.-]+", "-", separator.join(filter(None, words))).lstrip(".")


def shards_of(items: Sequence[Item], limit: int | None, first_head: int = 0) -> list[list[Item]]:
    """Cuts items into shards. A weight stays with its scales, and one over the limit gets its own shard."""
    shards: list[list[Item]] = [[]]
    size = first_head
    for item in items:
        if limit and shards[-1] and size + item.size > limit:
            shards.append([])
            size = 0
        shards[-1].append(item)
        size += item.size
    return shards


def _is_text_encoder(part: Part) -> bool:
    is_known = part.match.is_text_encoder and part.match.has_comfyui_names
    return is_known or kind_of(part) is Kind.TEXT_ENCODER


def _what_it_holds(part: Part) -> str:
    if isinstance(part.weights, ComponentWeights):
        return part.weights.component.name
    is_wrapped = part.match.has_comfyui_names and part.match.prefix
    return "checkpoint" if is_wrapped and text_encoders_in(part.checkpoint.tensors) else ""


def hints_for(model: Model) -> Hints:
    """Collects what a loading snippet needs to know about the model."""
    parts = [*model.primary_parts, *model.companions.values()]
    config = parts[0].config
    placement = parts[0].placement
    name = placement.class_name if placement else class_in(config) or config.get("_class_name")
    hints = Hints(
        family=parts[0].family.title,
        class_name=name[:200] if isinstance(name, str) else "",
        pipeline=model.pipeline_class or "",
        expert_names=parts[0].expert_names,
        text_encoder=_is_text_encoder(parts[0]),
        holds=_what_it_holds(parts[0]),
        custom_code="auto_map" in config,
        task=placement.task if placement else "",
    )
    if parts[0].is_transformers:
        hints = replace(hints, sentence_class=sentence_class(model.side_files, config, model.card_library))
    if not all(part.folder for part in parts):
        return hints
    changed = [part for part in model.parts if part.primary or part.checkpoint is not part.weights.checkpoint]
    return replace(
        hints,
        folders=tuple(part.folder for part in parts),
        changed_folders=tuple(part.folder for part in changed),
    )
