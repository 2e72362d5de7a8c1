"""From a model and a target to planned files: choose the loader, transform, and run its writer."""

from collections.abc import Iterator
from dataclasses import replace

from hubconv_core.blob import Blob, LocalBlob
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import lfs
from hubconv_core.loaders.base import NO_TRANSFORMS, loader_named, writer_for
from hubconv_core.loaders.choice import choose_loader, loaders_for
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.plan import Output
from hubconv_core.source.checking import check_source
from hubconv_core.source.model import Model, refuse_quantized
from hubconv_core.source.surroundings import advice_on_layout
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.schemes import FP8_PLAIN
from hubconv_core.tables.targets import Target
from hubconv_core.transforms.chain import Chain
from hubconv_core.writers.common import source_size
from hubconv_core.writers.order import Order


class Planner:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain

    def loaders(self) -> list[str]:
        return loaders_for(self._as_loaders_see_it())

    def plan(
        self, target: Target, loader: str | None, recipe: Recipe[Blob], file_name: str | None = None
    ) -> Output:
        """Plans one target's files. With `file_name`, the output is that one weights file."""
        advice = advice_on_layout(self._chain.model)
        try:
            output = self._plan(target, loader, recipe, file_name)
        except HubconvError as refusal:
            if advice is None or isinstance(refusal, UsageError):
                raise
            raise HubconvError(refusal.cause, advice, *refusal.remedies) from refusal
        return replace(output, notes=[*output.notes, advice.worded(as_flag)]) if advice else output

    def _plan(
        self, target: Target, loader: str | None, recipe: Recipe[Blob], file_name: str | None
    ) -> Output:
        takes_any_tensors = loader is not None and LOADERS[loader].takes_any_tensors
        findings = [] if takes_any_tensors else self._check_source(target)
        loader = choose_loader(self._as_loaders_see_it(), target, loader, recipe)
        model = self.model_for(target, loader, one_file=file_name is not None)
        for part in model.primary_parts:
            if target.scheme or part.was_quantized or self._chain.adapters:
                refuse_quantized(part)
        writer = writer_for(model, target, loader, recipe, file_name)
        writer.order.check_globs(writer.parts)
        assigned = {part: writer.assign(part, writer.candidates(part)) for part in writer.parts}
        output = writer.package(assigned)
        _refuse_lfs_pointers(output)
        base = self._chain.base
        base_size = sum(map(source_size, base.primary_parts)) if base else 0
        notes = [*findings, *output.notes, *self._notes(writer.order)]
        return replace(output, source_size=max(output.source_size, base_size), notes=notes)

    def model_for(self, target: Target, loader: str, *, one_file: bool = False) -> Model:
        """Gives the tensors that the target starts from."""
        own = loader_named(loader)
        holds_other_parts = target.container is Container.SAFETENSORS and not own.layout.is_single_file
        return self._chain.transformed(
            own.transforms(target),
            primary_only=one_file or not holds_other_parts,
            copies=target.scheme is None,
        )

    def _check_source(self, target: Target) -> list[str]:
        """Refuses a source that no loader would compute rightly with, and gives notes on an unusual one."""
        needs_layers = target.container is Container.GGUF or (
            target.quantizes and target.scheme is not FP8_PLAIN
        )
        if needs_layers and any(part.is_adapter for part in self._chain.model.primary_parts):
            raise HubconvError(
                f"{self._chain.model.name} is an adapter, and does not name its base model.",
                Phrase("Convert the base model, and give the adapter to --lora."),
            )
        model = self._chain.as_read(primary_only=False, copies=target.scheme is None)
        return [
            note for part in model.primary_parts for note in check_source(part, needs_layers=needs_layers)
        ]

    def _as_loaders_see_it(self) -> Model:
        """Gives the model after any merge, since a fine-tune may be recognisable only with its base."""
        if self._chain.base:
            return self._chain.transformed(NO_TRANSFORMS, primary_only=True, copies=False)
        return self._chain.model

    def _notes(self, order: Order) -> Iterator[str]:
        if any(part.was_quantized for part in (*order.model.parts, *order.model.companions.values())):
            if order.target.quantizes:
                yield (
                    "The source was quantized, so its weights are quantized twice. Errors are against "
                    "that source."
                )
            else:
                yield (
                    "The source was quantized. Its weights are wider now, and no more precise than they were."
                )
        if order.recipe.calibration and (self._chain.base or self._chain.adapters):
            yield "The calibration was made before the merge or LoRAs, which may change the activations."


def _refuse_lfs_pointers(output: Output) -> None:
    """Refuses to copy the short text that a clone without Git LFS holds in place of a large file."""
    for item in output.items:
        blob = item.tensor.extent.blob
        if isinstance(blob, LocalBlob) and item.tensor.size == blob.size <= lfs.MAX_POINTER_BYTES:
            lfs.refuse_pointer(blob.name, blob.read(0, blob.size))
