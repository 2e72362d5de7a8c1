"""Lays encoded tensors out as the safetensors files and folders that each loader reads."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import json_file, safetensors
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile, describe_types
from hubconv_core.source.model import Part
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.tree import join
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.targets.job import Job

DEFAULT_SHARD_SIZE = 5_000_000_000


@dataclass(frozen=True)
class Encoding:
    """A target's decision for one part."""

    items: Sequence[Item]
    # The part's new config.json, if it changes.
    config: Mapping[str, Any] | None = None
    notes: Sequence[str] = ()


def package(
    job: Job, encode: Callable[[Part], Encoding], description: str, *, all_parts: bool = False
) -> Output:
    """Encode the primary parts, or with `all_parts` those beside them too, and copy the rest."""
    weights_only = job.loader == "comfyui" or job.recipe.file_name is not None
    parts = job.model.primary_parts if weights_only else list(job.model.parts)
    encoded = [part for part in parts if part.primary or all_parts]
    job.check_globs(encoded)
    files: list[PlannedFile] = []
    notes: list[str] = []
    for part in parts:
        if part not in encoded:
            files += _copied(job, part)
            continue
        encoding = encode(part)
        if not encoding.items and part.primary:
            raise HubconvError(
                f"No tensor of {part.weights.label} is left.", Phrase("Check the source and --exclude.")
            )
        files += _weight_files(job, part, encoding.items)
        notes += encoding.notes
        config = encoding.config or part.config
        if config and config != part.weights.config and not weights_only:
            files.append(PlannedFile(join(part.folder, "config.json"), json_file.dump(config)))
    check_fits_output(job, files)
    beside = side_files(job, files, licences_only=weights_only)
    if job.recipe.exclude:
        notes.append("Tensors were excluded: a loader that expects them fails, or fills them at random.")
    lone_file = len(parts) == 1 and not parts[0].folder and all(is_licence(f.path) for f in beside)
    return Output(
        target=job.target.name,
        loader=job.loader,
        description=description,
        files=files + beside,
        shares_folder=weights_only or (lone_file and job.loader == "native" and not parts[0].config),
        source_size=sum(source_size(part) for part in parts),
        hints=hints_for(job),
        notes=list(dict.fromkeys([*job.model.notes, *notes])),
    )


def check_fits_output(job: Job, files: Sequence[PlannedFile]) -> None:
    if job.recipe.file_name and len(files) > 1:
        raise HubconvError(
            f"{job.model.name} has {len(files)} parts, which do not fit in one file.",
            Phrase("Give a folder to --output, or choose one with --component."),
        )


def side_files(job: Job, files: Sequence[PlannedFile], *, licences_only: bool) -> list[PlannedFile]:
    # On Windows and macOS, names that differ only in case are one file.
    taken, copies = {file.path.casefold() for file in files}, []
    # Lower case comes first, so config.json wins over Config.json.
    for path, blob in sorted(job.model.side_files.items(), key=lambda entry: entry[0].swapcase()):
        if (
            path.casefold() not in taken
            and not job.recipe.file_name
            and (is_licence(path) or not licences_only)
        ):
            taken.add(path.casefold())
            copies.append(PlannedFile.copy_of(blob, path))
    return copies


def source_size(part: Part) -> int:
    weights = part.weights
    return sum(weights.tree.files[path].size for path in weights.paths if path != weights.index)


def _copied(job: Job, part: Part) -> Iterator[PlannedFile]:
    weights = part.weights
    # Under a variant name, `from_pretrained` would not find it.
    if weights.variant or weights.format != "safetensors" or part.checkpoint is not weights.checkpoint:
        items = [Item(tensor, kept="not a denoiser") for tensor in part.checkpoint.tensors.values()]
        yield from _weight_files(job, part, items)
        return
    types = describe_types(list(weights.checkpoint.tensors.values()))
    for path in sorted(weights.paths):
        output_path = join(part.folder, path.removeprefix(weights.folder).lstrip("/"))
        about = (None, "") if path == weights.index else (weights.label, f"safetensors, {types}")
        yield PlannedFile.copy_of(weights.tree.files[path], output_path, *about)


def _weight_files(job: Job, part: Part, items: Sequence[Item]) -> Iterator[PlannedFile]:
    stem = _stem(job, part)
    shards = shards_of(sorted(items, key=lambda item: item.tensor.position), _shard_limit(job, part))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        path = f"{stem}-{number:05}-of-{len(shards):05}" if len(shards) > 1 else stem
        path = job.recipe.file_name or f"{path}.safetensors"
        layout = safetensors.arrange(spec for item in shard for spec in item.specs)
        head = safetensors.header(layout, part.checkpoint.metadata)
        yield PlannedFile(
            path, head, shard, layout, part.weights.label, f"safetensors, {describe_types(layout)}"
        )
        weight_map.update(dict.fromkeys((spec.name for spec in layout), posixpath.basename(path)))
    if len(weight_map) != sum(len(item.specs) for item in items):
        raise HubconvError(
            f"Two tensors of {part.weights.label} would share a name.", Phrase("Use --exclude on one.")
        )
    if len(shards) > 1:
        total = sum(item.size for item in items)
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        yield PlannedFile(f"{stem}.safetensors.index.json", json_file.dump(index))


def _stem(job: Job, part: Part) -> str:
    weights = part.weights
    suffix = job.model.suffix
    if job.target.name != "safetensors":
        suffix += "_" + job.target.name.replace("-", "_")
    if job.loader == "comfyui":
        if weights.stem not in STANDARD_STEMS:
            several = len({other.weights.stem for other in job.model.primary_parts}) < len(
                job.model.primary_parts
            )
            return (f"{posixpath.basename(weights.folder)}_" if several else "") + weights.stem + suffix
        words = filter(None, (job.model.name.rpartition("/")[2], posixpath.basename(weights.folder)))
        return re.sub(r"[^\w.-]+", "-", "_".join(words)).lstrip(".") + suffix
    # Code that reads a config.json, or a part beside the denoiser, expects the name that it had.
    renamed = job.loader == "native" and part.primary and not part.config
    return join(part.folder, weights.stem + (suffix if renamed else ""))


def _shard_limit(job: Job, part: Part) -> int | None:
    limit = job.recipe.max_shard_size
    if job.loader == "comfyui" or job.recipe.file_name:
        if limit:
            raise UsageError(
                Phrase("This output is a single file, so --max-shard-size does not apply."), "Leave it out."
            )
        return None
    if part.library or len(part.weights.files) > 1:
        return limit or DEFAULT_SHARD_SIZE
    return limit if part.primary else None


def shards_of(items: Sequence[Item], limit: int | None, first_head: int = 0) -> list[list[Item]]:
    """A weight and its scales stay together; one larger than the limit gets a shard of its own."""
    shards: list[list[Item]] = [[]]
    size = first_head
    for item in items:
        if limit and shards[-1] and size + item.size > limit:
            shards.append([])
            size = 0
        shards[-1].append(item)
        size += item.size
    return shards


def hints_for(job: Job) -> dict[str, str]:
    parts = job.model.primary_parts
    config = parts[0].config
    architectures = config.get("architectures")
    name = (
        architectures[0] if isinstance(architectures, list) and architectures else config.get("_class_name")
    )
    hints = {"family": parts[0].match.family.title}
    if isinstance(name, str):
        hints["class"] = name[:200]
    if job.model.is_pipeline:
        hints["pipeline"] = job.model.pipeline_class
    changed = [
        part for part in job.model.parts if part.primary or part.checkpoint is not part.weights.checkpoint
    ]
    if all(part.folder for part in parts):
        hints["folders"] = ",".join(part.folder for part in parts)
        hints["changed_folders"] = ",".join(part.folder for part in changed)
    if parts[0].match.family.fused_experts:
        hints["expert_names"] = ",".join(parts[0].match.family.expert_names)
    if job.loader == "comfyui" and parts[0].library == "transformers":
        hints["text_encoder"] = "yes"
    if "auto_map" in config:
        hints["custom_code"] = "yes"
    return hints
