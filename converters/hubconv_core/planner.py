"""From a model and a target to planned files: choose the loader, transform, and run its writer."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hubconv_core.blob import Blob, LocalBlob
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import lfs
from hubconv_core.globs import Globs
from hubconv_core.loaders.base import NO_TRANSFORMS, loader_named, writer_for
from hubconv_core.loaders.choice import choose_loader, loaders_for, readers_of
from hubconv_core.loaders.gguf_kinds import is_for_llama_cpp
from hubconv_core.phrases import Phrase, as_flag
from hubconv_core.plan import Output
from hubconv_core.source.checking import check_source
from hubconv_core.source.model import Model, Part
from hubconv_core.source.surroundings import advice_on_layout
from hubconv_core.tables.containers import Container
from hubconv_core.tables.loaders import LOADER_OF_ANY_TENSORS, LOADERS
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.schemes import FP8_PLAIN
from hubconv_core.tables.targets import PLAIN_COPY, Target
from hubconv_core.transforms.all_in_one import other_component_names
from hubconv_core.transforms.chain import Chain
from hubconv_core.transforms.dequantize import refuse_unread, with_layers_decoded
from hubconv_core.transforms.exclusion import (
    choices_to_drop,
    excluded_names,
    unmatched_patterns,
    without_excluded,
    without_orphans,
)
from hubconv_core.transforms.other_components import in_quantized_components
from hubconv_core.writers.adjustable import Adjustable, Chosen
from hubconv_core.writers.base import Candidate, Writer
from hubconv_core.writers.common import source_size
from hubconv_core.writers.order import Order
from hubconv_core.writers.whole_model import ALREADY_QUANTIZED


@dataclass(frozen=True)
class _Start:
    """A source that is ready for a writer."""

    model: Model
    loader: str
    findings: list[str]
    # The `--exclude` globs whose tensors were dropped before the transforms.
    spent_patterns: Collection[str] = ()


class Planner:
    def __init__(self, chain: Chain, sample_of: Callable[[Part], Part] = lambda part: part) -> None:
        self._chain = chain
        self._sample_of = sample_of

    def sampling(self, sample_of: Callable[[Part], Part]) -> "Planner":
        """Gives a planner for estimates. It checks the whole source, and plans only a sample of each part."""
        return Planner(self._chain, sample_of)

    def loaders(self) -> list[str]:
        return loaders_for(self._as_loaders_see_it())

    def readers(self, target: Target) -> list[str]:
        """Lists the loaders that take the model as this target, the best first. A plan may still fail."""
        return readers_of(self._as_loaders_see_it(), target)

    def plan(
        self,
        target: Target,
        loader: str | None,
        recipe: Recipe[Blob],
        file_name: str | None = None,
        chosen: Sequence[Chosen] = (),
    ) -> Output:
        """Plans one target's files. With `file_name`, the output is that one weights file."""
        if self._must_restore(target, loader):
            return self._restoring.plan(target, loader, recipe, file_name, chosen)
        advice = advice_on_layout(self._chain.model)
        try:
            output = self._plan(target, loader, recipe, file_name, chosen)
        except HubconvError as refusal:
            if advice is None or isinstance(refusal, UsageError):
                raise
            raise HubconvError(refusal.cause, advice, *refusal.remedies) from refusal
        return replace(output, notes=[*output.notes, advice.worded(as_flag)]) if advice else output

    def adjustable(
        self, target: Target, loader: str, recipe: Recipe[Blob], file_name: str | None
    ) -> list[list[Adjustable]]:
        """Lists, for each primary part of a target that was planned, the tensors whose type is open."""
        if self._must_restore(target, loader):
            return self._restoring.adjustable(target, loader, recipe, file_name)
        start = self._start(target, loader, recipe, one_file=file_name is not None)
        writer = writer_for(self._written(start, target, recipe), target, loader, recipe, file_name)
        parts = writer.order.model.primary_parts
        return [writer.adjustable(part, _candidates(writer, part)) for part in parts]

    def with_own_names(self) -> Model:
        """Gives the decoded model after any merge and LoRAs, and before any loader's transforms."""
        return self._chain.transformed(NO_TRANSFORMS, primary_only=True, copies=False)

    def _written(self, start: _Start, target: Target, recipe: Recipe[Blob]) -> Model:
        parts = map(self._sample_of, start.model.parts)
        return start.model.with_parts(_for_writer(part, target, recipe) for part in parts)

    def _plan(
        self,
        target: Target,
        loader: str | None,
        recipe: Recipe[Blob],
        file_name: str | None,
        chosen: Sequence[Chosen],
    ) -> Output:
        start = self._start(target, loader, recipe, one_file=file_name is not None)
        model = self._written(start, target, recipe)
        writer = writer_for(model, target, start.loader, recipe, file_name, chosen)
        unspent = tuple(pattern for pattern in recipe.exclude if pattern not in start.spent_patterns)
        order = writer.order
        replace(order, recipe=replace(order.recipe, exclude=unspent)).check_globs(writer.parts)
        assigned = {part: writer.assign(part, _candidates(writer, part)) for part in writer.parts}
        output = writer.package(assigned)
        _refuse_lfs_pointers(output)
        base = self._chain.base
        base_size = sum(map(source_size, base.primary_parts)) if base else 0
        notes = [*start.findings, *self._notes(order), *output.notes]
        return replace(output, source_size=max(output.source_size, base_size), notes=notes)

    def model_for(self, target: Target, loader: str, *, exclude: Sequence[str] = ()) -> Model:
        """Gives the tensors that the target starts from. It may still have those that are excluded."""
        if self._must_restore(target, loader):
            return self._restoring.model_for(target, loader, exclude=exclude)
        if exclude:
            with suppress(HubconvError):
                return self._start(target, loader, Recipe(exclude=tuple(exclude)), one_file=False).model
        return self._transformed(target, loader, one_file=False)

    def _must_restore(self, target: Target, loader: str | None) -> bool:
        """Tells whether the source is a GGUF for llama.cpp, and the loader needs a config and a tokenizer."""
        if not _is_llama_cpp_gguf(self._chain.model):
            return False
        readers = (
            [loader] if loader else [name for name in LOADERS if target.name in loader_named(name).writers]
        )
        return all(loader_named(name).needs_tokenizer_files for name in readers)

    @cached_property
    def _restoring(self) -> "Planner":
        # Other sources never pay for importing llama.cpp's architectures.
        from hubconv_core.loaders.llama_cpp.restoring import restored

        def change(model: Model) -> Model:
            return restored(model) if _is_llama_cpp_gguf(model) else model

        return Planner(self._chain.starting_from(change), self._sample_of)

    def _start(self, target: Target, loader: str | None, recipe: Recipe[Blob], *, one_file: bool) -> _Start:
        """Checks and transforms the source. An excluded tensor is never the reason for a refusal.

        Checks, renaming and LoRAs expect a whole model, so excluded tensors normally stay until the writer
        leaves them out. If that is refused, or loses the names that were given, they are dropped first.
        """
        in_source = set(recipe.exclude) - set(unmatched_patterns(self._chain.model, recipe.exclude))
        outcomes: list[_Start | HubconvError] = []
        for dropped in choices_to_drop(in_source):
            try:
                start = self._without(dropped)._checked(target, loader, recipe, one_file=one_file)
            except HubconvError as refusal:
                outcomes.append(refusal)
                continue
            if not unmatched_patterns(start.model, sorted(in_source - dropped)):
                return replace(start, spent_patterns=dropped)
            outcomes.append(start)
        # Dropping did not help, so the outcome for the whole source stands.
        if isinstance(outcomes[0], HubconvError):
            raise outcomes[0]
        return outcomes[0]

    def _without(self, patterns: Collection[str]) -> "Planner":
        if not patterns:
            return self
        return Planner(self._chain.starting_from(partial(without_excluded, patterns=sorted(patterns))))

    def _checked(self, target: Target, loader: str | None, recipe: Recipe[Blob], *, one_file: bool) -> _Start:
        if loader is None and target is PLAIN_COPY and self._chain.is_only_for_mlx:
            # Any other loader would get it decoded and renamed, which is no copy.
            loader = LOADER_OF_ANY_TENSORS
        takes_any_tensors = loader is not None and LOADERS[loader].takes_any_tensors
        findings = [] if takes_any_tensors else self._check_source(target)
        loader = choose_loader(self._as_loaders_see_it(), target, loader, recipe)
        try:
            model = self._transformed(target, loader, one_file=one_file)
        except HubconvError:
            # A layer that could not be read would otherwise be blamed on a LoRA, or on its name.
            read = self._chain.as_read(primary_only=True, copies=target.scheme is None)
            self._refuse_unread(read, target, recipe)
            raise
        self._refuse_unread(model, target, recipe)
        return _Start(model, loader, findings)

    def _refuse_unread(self, model: Model, target: Target, recipe: Recipe[Blob]) -> None:
        for part in model.primary_parts:
            if target.scheme or part.was_quantized or self._chain.adapters or self._chain.base:
                refuse_unread(part, excluded_names(part, recipe.exclude) | other_component_names(part))

    def _transformed(self, target: Target, loader: str, *, one_file: bool) -> Model:
        own = loader_named(loader)
        holds_other_parts = target.container is Container.SAFETENSORS and not own.layout.is_single_file
        return self._chain.transformed(
            own.transforms(target),
            primary_only=one_file or not holds_other_parts,
            keeps_mlx_form=LOADERS[loader].takes_any_tensors,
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
        check = partial(check_source, needs_layers=needs_layers, has_base=self._chain.base is not None)
        return [note for part in model.primary_parts for note in check(part)]

    def _as_loaders_see_it(self) -> Model:
        """Gives the model after any merge, since a fine-tune may be recognisable only with its base."""
        if self._chain.base:
            return self._chain.merged()
        return self._chain.under_own_names()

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


def _for_writer(part: Part, target: Target, recipe: Recipe[Blob]) -> Part:
    """Settles what becomes of quantized tensors that the transforms left as they are stored."""
    if part.primary or not target.quantizes:
        part = without_orphans(part, recipe.exclude)
    holds_scales = target.container is Container.SAFETENSORS
    if not part.primary or target.scheme is None or (target.quantizes and holds_scales):
        return part
    # A cast converts an all-in-one file's other components too, and only safetensors can hold their scales.
    kept = Globs(recipe.keep if holds_scales else ())
    others = other_component_names(part) - excluded_names(part, recipe.exclude)
    part = with_layers_decoded(part, {name for name in others if not kept.match(name)})
    if others and not holds_scales:
        refuse_unread(part, excluded_names(part, recipe.exclude))
    return part


def _candidates(writer: Writer, part: Part) -> list[Candidate]:
    """Lists the writer's candidates, and protects a quantized text encoder or VAE beside the denoiser."""
    protected = in_quantized_components(part, writer.order.tensors(part))
    return [
        Candidate(each.tensor, ALREADY_QUANTIZED) if each.tensor.name in protected else each
        for each in writer.candidates(part)
    ]


def _refuse_lfs_pointers(output: Output) -> None:
    """Refuses to copy the short text that a clone without Git LFS holds in place of a large file."""
    for item in output.items:
        blob = item.tensor.extent.blob
        if isinstance(blob, LocalBlob) and item.tensor.size == blob.size <= lfs.MAX_POINTER_BYTES:
            lfs.refuse_pointer(blob.name, blob.read(0, blob.size))


def _is_llama_cpp_gguf(model: Model) -> bool:
    part = model.primary_parts[0]
    return part.weights.container is Container.GGUF and not part.is_transformers and is_for_llama_cpp(model)
