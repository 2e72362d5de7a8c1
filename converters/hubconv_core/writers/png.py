"""Plans every tensor as fp16 pixels, with a manifest beside the picture and inside it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from hubconv_core.dtypes import FULL_PRECISION, NUMPY_INTEGERS
from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import json_file
from hubconv_core.formats.png import FORMAT_VERSION, THUMBNAIL_NAME, manifest_path, writing
from hubconv_core.hints import Hints
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate, Writer
from hubconv_core.writers.common import side_files, source_size
from hubconv_core.writers.order import Order

_BYTES_PER_PIXEL = 2.2
_THUMBNAIL_BYTES = 150_000
_PILLOW_WARNS = 89_478_485
_PILLOW_FAILS = 178_956_970
_SURE_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked|inv_freq|position_ids)$")
_LIKELY_BUFFER = re.compile(r"(mask|freqs\w*|_cached|masked_bias)$")


class PngWriter(Writer):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        if len(self.parts) > 1:
            raise HubconvError(
                f"{order.model.name} has {len(self.parts)} denoisers, and a PNG holds one.",
                Phrase("Choose it with --component."),
            )
        if order.recipe.keep or order.recipe.max_shard_size:
            raise UsageError(
                Phrase("A PNG is one file of fp16, so --keep and --max-shard-size do not apply."),
                "Leave them out.",
            )

    def candidates(self, part: Part) -> Iterable[Candidate]:
        tensors = sorted(self.order.tensors(part), key=lambda tensor: tensor.position)
        if unfit := [
            t.name for t in tensors if t.dtype not in FULL_PRECISION and t.dtype not in NUMPY_INTEGERS
        ]:
            raise HubconvError(
                f"A PNG cannot hold {some_of(unfit)}.", Phrase("Leave them out with --exclude.")
            )
        return map(Candidate, tensors)

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        tensors = [candidate.tensor for candidate in candidates]
        *starts, count = accumulate((tensor.count for tensor in tensors), initial=0)
        if not count:
            raise HubconvError(
                f"No value of {part.weights.label} is left.", Phrase("Check the source and --exclude.")
            )
        side = writing.side_for(count)
        return [
            Item(tensor, writing.Pixels(start, side)) for tensor, start in zip(tensors, starts, strict=True)
        ]

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        order = self.order
        (part,) = assigned
        files = self._picture_and_manifest(part, assigned[part])
        if not order.file_name:
            files.append(
                PlannedFile(THUMBNAIL_NAME, by_product=(files[0], "thumbnail"), estimate=_THUMBNAIL_BYTES)
            )
            if part.config:
                files.append(PlannedFile("config.json", json_file.dump(part.config)))
        return Output(
            target=order.target.name,
            loader=order.loader,
            description="one fp16 value in each pixel: red is the high byte, green the low one",
            files=files + side_files(order, files, licences_only=bool(part.folder)),
            shares_folder=False,
            source_size=source_size(part),
            hints=Hints(family=part.family.title),
            notes=[*order.model.notes, *_notes([item.tensor for item in assigned[part]])],
        )

    def _picture_and_manifest(self, part: Part, items: Sequence[Item]) -> list[PlannedFile]:
        count = sum(item.tensor.count for item in items)
        side = writing.side_for(count)
        manifest = {
            "cfg": part.config.get("dit", part.config),
            "params": [manifest_entry(item.tensor) for item in items],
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
                f"One PNG cannot list {len(items):,} tensors.", Phrase("Leave some out with --exclude.")
            )
        picture = PlannedFile(
            self.order.file_name or "model.png",
            head,
            items,
            part=part.weights.label,
            format=f"PNG, {side}x{side}, F16",
            assembler=partial(writing.PngAssembler, count, manifest),
            estimate=len(head) + int(count * _BYTES_PER_PIXEL),
        )
        placeholder = writing.manifest_file(manifest, 0)
        return [
            picture,
            PlannedFile(manifest_path(picture.path), placeholder, by_product=(picture, "manifest")),
        ]


def is_surely_a_buffer(tensor: Tensor) -> bool:
    return tensor.dtype not in FULL_PRECISION or bool(_SURE_BUFFER.search(tensor.name))


def manifest_entry(tensor: Tensor) -> dict[str, Any]:
    entry = {"name": tensor.name, "shape": list(tensor.shape), "numel": tensor.count}
    return entry if tensor.dtype in FULL_PRECISION else {**entry, "dtype": tensor.dtype}


def _notes(tensors: Sequence[Tensor]) -> Iterator[str]:
    if buffers := [
        t.name for t in tensors if is_surely_a_buffer(t) or _LIKELY_BUFFER.search(t.name) or not t.shape
    ]:
        yield (
            f"These look like buffers or scalars, which load_model_png cannot take: {some_of(buffers, 10)}. "
            "--exclude leaves them out."
        )
    pixels = writing.side_for(sum(tensor.count for tensor in tensors)) ** 2
    if pixels > _PILLOW_WARNS:
        verb = "refuses" if pixels > _PILLOW_FAILS else "warns about"
        yield f"Pillow {verb} a picture of {pixels:,} pixels, unless a loader raises Image.MAX_IMAGE_PIXELS."
