"""Lays tensors out as safetensors files, shards and folders."""

import posixpath
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import json_file, safetensors
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item, Output, PlannedFile, describe_types
from hubconv_core.source.model import Part
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.tree import join
from hubconv_core.tables.containers import Container
from hubconv_core.tables.targets import PLAIN_COPY
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import KEPT_BY_USER, Candidate, Writer
from hubconv_core.writers.common import (
    absorbed_size,
    check_fits_output,
    hints_for,
    no_tensor_left,
    shards_of,
    side_files,
    source_size,
)

DEFAULT_SHARD_SIZE = 5_000_000_000


class SafetensorsWriter(Writer):
    """Writes safetensors. A subclass says which tensors are candidates, and what each of them becomes."""

    @property
    @abstractmethod
    def description(self) -> str:
        """Says what the output holds, for its card."""

    @abstractmethod
    def item_for(self, part: Part, tensor: Tensor) -> Item:
        """Assigns a candidate that has no obstacle, and that the user does not keep."""

    def config_for(self, part: Part, items: Sequence[Item]) -> Mapping[str, Any]:
        """Gives the part's config.json, for a loader that must be told about the new types."""
        return part.config

    def notes_for(self, part: Part, items: Sequence[Item]) -> list[str]:
        return []

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = []
        for candidate in candidates:
            if self.order.keeps(part, candidate.tensor):
                items.append(Item(candidate.tensor, kept=KEPT_BY_USER))
            elif candidate.obstacle:
                items.append(Item(candidate.tensor, kept=candidate.obstacle))
            elif candidate.pieces:
                items += [self.item_for(part, piece) for piece in candidate.pieces]
            else:
                items.append(self.item_for(part, candidate.tensor))
        return items

    def package(self, assigned: Mapping[Part, Sequence[Item]]) -> Output:
        """Parts that were not assigned, such as a pipeline's VAE, are copied."""
        order = self.order
        parts = order.model.parts
        files: list[PlannedFile] = []
        notes = list(order.model.notes)
        for part in parts:
            if part in assigned:
                files += self._converted(part, assigned[part])
                notes += self.notes_for(part, assigned[part])
            else:
                files += self._copied(part)
        check_fits_output(order, files)
        beside = side_files(order, files, licences_only=self._is_weights_only)
        if order.recipe.exclude:
            notes.append("Tensors were excluded: a loader that expects them fails, or fills them at random.")
        is_lone_file = len(parts) == 1 and not parts[0].folder and all(is_licence(f.path) for f in beside)
        return Output(
            target=order.target.name,
            loader=order.loader,
            description=self.description,
            files=files + beside,
            shares_folder=self._is_weights_only
            or (is_lone_file and order.layout.names_say_the_target(parts[0])),
            source_size=sum(map(source_size, parts)) + absorbed_size(order.model),
            hints=hints_for(order.model),
            notes=list(dict.fromkeys(notes)),
        )

    @property
    def _is_weights_only(self) -> bool:
        return self.order.layout.is_single_file or self.order.file_name is not None

    def _converted(self, part: Part, items: Sequence[Item]) -> Iterator[PlannedFile]:
        if not items and part.primary:
            raise no_tensor_left(part)
        config = self.config_for(part, items)
        yield from self._weight_files(part, items)
        if config and config != part.weights.config and not self._is_weights_only:
            yield PlannedFile(join(part.folder, "config.json"), json_file.dump(config))

    def _copied(self, part: Part) -> Iterator[PlannedFile]:
        weights = part.weights
        # Under a variant name, `from_pretrained` would not find it.
        if (
            weights.variant
            or weights.container is not Container.SAFETENSORS
            or part.checkpoint is not weights.checkpoint
        ):
            items = [Item(tensor, kept="not a denoiser") for tensor in part.checkpoint.tensors.values()]
            yield from self._weight_files(part, items)
            return
        types = describe_types(list(weights.checkpoint.tensors.values()))
        for path in sorted(weights.paths):
            blob = weights.tree.files[path]
            output_path = join(part.folder, path.removeprefix(weights.folder).lstrip("/"))
            if path == weights.index:
                yield PlannedFile.copy_of(blob, output_path)
            else:
                yield PlannedFile.copy_of(blob, output_path, weights.label, f"safetensors, {types}")

    def _weight_files(self, part: Part, items: Sequence[Item]) -> Iterator[PlannedFile]:
        stem = self.order.layout.stem(self.order.model, part, self._suffix)
        shards = shards_of(sorted(items, key=lambda item: item.tensor.position), self._shard_limit(part))
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            path = f"{stem}-{number:05}-of-{len(shards):05}" if len(shards) > 1 else stem
            path = self.order.file_name or f"{path}.safetensors"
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

    @property
    def _suffix(self) -> str:
        order = self.order
        if order.target is PLAIN_COPY:
            return order.model.suffix
        return f"{order.model.suffix}_{order.target.name.replace('-', '_')}"

    def _shard_limit(self, part: Part) -> int | None:
        limit = self.order.recipe.max_shard_size
        if self._is_weights_only:
            if limit:
                raise UsageError(
                    Phrase("This output is a single file, so --max-shard-size does not apply."),
                    "Leave it out.",
                )
            return None
        if part.is_transformers or part.is_diffusers or len(part.weights.files) > 1:
            return limit or DEFAULT_SHARD_SIZE
        return limit if part.primary else None
