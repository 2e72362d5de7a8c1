"""A model that has been opened, with its merge base and LoRAs, and what is known about it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubconv.blueprints.asking import ask_diffusers, ask_transformers
from hubconv.job.inherited_card import Inherited, inherited_fields
from hubconv_core.blob import Blob, sha256_of
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.blueprint import Blueprint
from hubconv_core.planner import Planner
from hubconv_core.receipt.fingerprint import content_of
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.receipt.recording import Origin
from hubconv_core.receipt.records import LoraRecord, SourceRecord
from hubconv_core.source.adapter_files import files_for_model
from hubconv_core.source.model import Model
from hubconv_core.source.selection import AmbiguousSource, Choice, select_adapter, select_model
from hubconv_core.source.side_files import licences_of
from hubconv_core.source.tree import Tree
from hubconv_core.source.weight_sets import ADAPTER_CONFIG, WeightSet
from hubconv_core.tables.loaders import SourceForm
from hubconv_core.tensor import Spec
from hubconv_core.transforms.chain import Chain
from hubconv_core.transforms.lora.adapter import Usage, read_adapter, told_apart
from hubconv_core.units import format_size

if TYPE_CHECKING:
    from hubconv.hub.snapshot import Snapshot


@dataclass(frozen=True)
class Source:
    name: str
    tree: Tree
    choice: Choice
    # The folder that was named, if it is local.
    folder: Path | None = None
    snapshot: "Snapshot | None" = None
    # What it is merged onto, or for an adapter, the model that it is baked into.
    base: "Source | None" = None
    loras: "tuple[tuple[Source, Usage], ...]" = ()
    skip_unmatched: bool = False
    # Whether an installed transformers may be asked about it. A public server builds no stranger's model.
    may_ask_library: bool = True

    @property
    def with_others(self) -> "list[Source]":
        return [self, *([self.base] if self.base else []), *(lora for lora, _ in self.loras)]

    @cached_property
    def origin(self) -> Origin:
        """Describes the inputs for the receipt. It reads local LoRAs whole, and a sample of a local model."""
        models = [self.model, self.base.model] if self.base else [self.model]
        contents = [content_of(_files_of(part.weights for part in model.primary_parts)) for model in models]
        for weights in self._lora_weights:
            # LoRAs are small. With their hashes known, a rerun need not fetch a model from the Hub.
            beside = licences_of(weights.tree.files)
            if weights.is_adapter:
                beside |= files_for_model(weights.tree.files, weights.folder)
            for blob in [*_files_of([weights]), *beside.values()]:
                blob.digest = blob.digest or sha256_of(blob)
            contents.append(content_of(_files_of([weights])))
        loras = [
            LoraRecord(source=lora.record, strength=usage.strength, component=usage.component)
            for lora, usage in self.loras
        ]
        hashes = self.snapshot.hashes if self.snapshot else {}
        base = self.base.record if self.base else None
        return Origin(self.record, base, loras, hashes, contents, skip_unmatched=self.skip_unmatched)

    @property
    def suffix(self) -> str:
        return lora_suffix(self.record, (lora.record for lora, _ in self.loras))

    @cached_property
    def planner(self) -> Planner:
        model = self.model
        with _asking_for_one_file():
            base = self.base.model if self.base else None
        adapters = [
            read_adapter(weights, lora.name, usage, skip_unmatched=self.skip_unmatched)
            for weights, (lora, usage) in zip(self._lora_weights, self.loras, strict=True)
        ]
        adapters = told_apart(adapters, self._lora_weights)
        if base and self.adapter:
            adapters.insert(
                0, read_adapter(self.adapter, self.name, Usage(), skip_unmatched=self.skip_unmatched)
            )
            model = replace(base, name=model.name)
            base = None
        library = next((each._card.library for each in self.with_others if each._card.library != "peft"), "")
        model = replace(model, suffix=self.suffix, card_library=library, card=self._model_card)
        into_pipeline = self.base is not None and self.base.choice.prefers is SourceForm.PIPELINE
        ask_library = _ask_library if self.may_ask_library else None
        return Planner(Chain(model, base, adapters, ask_library, into_pipeline=into_pipeline))

    @property
    def adapter(self) -> WeightSet | None:
        """Gives the source's weights, if they are a PEFT adapter."""
        if not any(path.endswith(ADAPTER_CONFIG) for path in self.tree.files):
            return None
        try:
            weights = self.model.primary_parts[0].weights
        except AmbiguousSource:
            return None
        return weights if weights.is_adapter else None

    @cached_property
    def _lora_weights(self) -> list[WeightSet]:
        with _asking_for_one_file():
            return [select_adapter(lora.tree, lora.name, lora.choice) for lora, _ in self.loras]

    @cached_property
    def record(self) -> SourceRecord:
        """Names what was chosen as the source spells it, whatever the user typed."""
        choice = self.choice.spelled_as_in(self.tree)
        snapshot = self.snapshot
        return SourceRecord(
            name=self.name,
            repo=snapshot.repo if snapshot else None,
            commit=snapshot.commit if snapshot else None,
            file=choice.file,
            component=choice.component,
            restricted=snapshot.private or snapshot.gated if snapshot else self._card.asks_for_terms,
            card=self._card.fields,
        )

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.snapshot and self.snapshot.offline:
            notes.append("The Hub could not be reached, so only the files in the Hub cache were used.")
        return notes + self._card.notes

    @cached_property
    def _card(self) -> Inherited:
        return inherited_fields(self.tree)

    @property
    def _model_card(self) -> dict[str, str | list[str]]:
        # A fine-tune that states no licence is bound by its base's.
        bound = self.base if self.base and "license" not in self._card.fields else self
        return bound._card.fields | self._card.fields | self._card.lineage

    @cached_property
    def model(self) -> Model:
        return select_model(self.tree, self.name, self.choice)

    def choosing(self, file: str | None, component: str | None) -> "Source":
        return replace(self, choice=replace(self.choice, file=file, component=component))

    @property
    def bytes_fetched(self) -> int:
        return sum(
            getattr(blob, "bytes_read", 0)
            for source in self.with_others
            for blob in source.tree.files.values()
        )


def _ask_library(config: Mapping[str, Any], tensors: Mapping[str, Spec]) -> Blueprint | None:
    ask = ask_diffusers if "_class_name" in config else ask_transformers
    return ask(config, tensors)


@contextmanager
def _asking_for_one_file() -> Iterator[None]:
    """Rewords the error for an ambiguous base or LoRA, for which `--file` and `--component` are no remedy."""
    try:
        yield
    except AmbiguousSource as ambiguity:
        listed = [f"{setting.value} ({format_size(size)})" for setting, size in ambiguity.candidates.items()]
        raise HubconvError(
            f"{ambiguity.source} holds several sets of weights: {some_of(listed, 10)}.",
            "Give one by its path or URL, as in hf://org/model/file.safetensors.",
        ) from None


def _files_of(sets: Iterable[WeightSet]) -> list[Blob]:
    return [weights.tree.files[path] for weights in sets for path in weights.paths]
