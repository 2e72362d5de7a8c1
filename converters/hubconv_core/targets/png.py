"""`png`: every tensor as fp16 pixels, with a manifest beside the picture and inside it."""

import re
from functools import partial
from itertools import accumulate
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION, NUMPY_INTEGERS
from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import json_file
from hubconv_core.formats.png import FORMAT_VERSION, THUMBNAIL_NAME, manifest_path, writing
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile
from hubconv_core.targets.job import Job
from hubconv_core.targets.packaging import side_files, source_size
from hubconv_core.tensor import Tensor

_BYTES_PER_PIXEL = 2.2
_PILLOW_WARNS, _PILLOW_FAILS = 89_478_485, 178_956_970
_SURE_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked|inv_freq|position_ids)$")
_LIKELY_BUFFER = re.compile(r"(mask|freqs\w*|_cached|masked_bias)$")


def is_surely_a_buffer(tensor: Tensor) -> bool:
    return tensor.dtype not in FULL_PRECISION or bool(_SURE_BUFFER.search(tensor.name))


def plan(job: Job) -> Output:
    parts = job.model.primary_parts
    if len(parts) > 1:
        raise HubconvError(
            f"{job.model.name} has {len(parts)} denoisers, and a PNG holds one.",
            Phrase("Choose it with --component."),
        )
    if job.recipe.keep or job.recipe.max_shard_size:
        raise UsageError(
            Phrase("A PNG is one file of fp16, so --keep and --max-shard-size do not apply."),
            "Leave them out.",
        )
    (part,) = parts
    job.check_globs(parts)
    tensors = sorted((tensor for tensor, _ in job.tensors(part)), key=lambda tensor: tensor.position)
    *starts, count = accumulate((tensor.count for tensor in tensors), initial=0)
    if not count:
        raise HubconvError(
            f"No value of {part.weights.label} is left.", Phrase("Check the source and --exclude.")
        )
    if unfit := [t.name for t in tensors if t.dtype not in FULL_PRECISION and t.dtype not in NUMPY_INTEGERS]:
        raise HubconvError(f"A PNG cannot hold {some_of(unfit)}.", Phrase("Leave them out with --exclude."))
    side = writing.side_for(count)
    manifest = {
        "cfg": part.config.get("dit", part.config),
        "params": [manifest_entry(tensor) for tensor in tensors],
        "total_parameters": count,
        "side": side,
        "dtype": "float16",
        "channels": "R=hi,G=lo,B=unused",
        "hubconv_format": FORMAT_VERSION,
        "metadata": dict(sorted(part.checkpoint.metadata.items())),
    }
    head = writing.head(side, manifest)
    if len(head) > json_file.MAX_CONFIG_BYTES:
        raise HubconvError(
            f"One PNG cannot list {len(tensors):,} tensors.", Phrase("Leave some out with --exclude.")
        )
    picture = PlannedFile(
        job.recipe.file_name or "model.png",
        head,
        [Item(tensor, writing.Pixels(start, side)) for tensor, start in zip(tensors, starts, strict=True)],
        part=part.weights.label,
        format=f"PNG, {side}x{side}, F16",
        assembler=partial(writing.PngAssembler, count, manifest),
        estimate=len(head) + int(count * _BYTES_PER_PIXEL),
    )
    files = [
        picture,
        PlannedFile(
            manifest_path(picture.path), writing.manifest_file(manifest, 0), by_product=(picture, "manifest")
        ),
    ]
    if not job.recipe.file_name:
        files.append(PlannedFile(THUMBNAIL_NAME, by_product=(picture, "thumbnail"), estimate=150_000))
        if part.config:
            files.append(PlannedFile("config.json", json_file.dump(part.config)))
    return Output(
        target=job.target.name,
        loader=job.loader,
        description="one fp16 value in each pixel: red is the high byte, green the low one",
        files=files + side_files(job, files, licences_only=bool(part.folder)),
        shares_folder=False,
        source_size=source_size(part),
        hints={"family": part.match.family.title},
        notes=[*job.model.notes, *_notes(tensors, side)],
    )


def manifest_entry(tensor: Tensor) -> dict[str, Any]:
    entry = {"name": tensor.name, "shape": list(tensor.shape), "numel": tensor.count}
    return entry if tensor.dtype in FULL_PRECISION else {**entry, "dtype": tensor.dtype}


def _notes(tensors: list[Tensor], side: int) -> list[str]:
    notes = []
    if buffers := [
        t.name for t in tensors if is_surely_a_buffer(t) or _LIKELY_BUFFER.search(t.name) or not t.shape
    ]:
        notes.append(
            f"These look like buffers or scalars, which load_model_png cannot take: {some_of(buffers, 10)}. "
            "--exclude leaves them out."
        )
    if side**2 > _PILLOW_WARNS:
        verb = "refuses" if side**2 > _PILLOW_FAILS else "warns about"
        notes.append(
            f"Pillow {verb} a picture of {side**2:,} pixels, unless a loader raises Image.MAX_IMAGE_PIXELS."
        )
    return notes
