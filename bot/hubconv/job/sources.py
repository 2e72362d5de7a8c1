"""Opens whatever SOURCE names: a local file or folder, or a place on the Hub."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubconv.blueprints.asking import ask_diffusers, ask_transformers
from hubconv.hub.address import TAG, Address, is_url, parse_address
from hubconv.job.access import Access
from hubconv.job.adapter_base import BaseNotFound, hub_base, is_usable_folder, stated_base
from hubconv.job.inherited_card import Inherited, inherited_fields
from hubconv.job.request import Selection
from hubconv_core.blob import Blob, LocalBlob, sha256_of
from hubconv_core.errors import Cancelled, HubconvError, UsageError, some_of
from hubconv_core.formats.png import manifest_path
from hubconv_core.models.blueprint import Blueprint
from hubconv_core.models.family import built_in, load_family
from hubconv_core.phrases import Phrase
from hubconv_core.planner import Planner
from hubconv_core.receipt.fingerprint import content_of
from hubconv_core.receipt.naming import lora_suffix
from hubconv_core.receipt.recording import Origin
from hubconv_core.receipt.records import LoraRecord, SourceRecord
from hubconv_core.source.adapter_files import files_for_model
from hubconv_core.source.gguf_tags import file_for_tag
from hubconv_core.source.model import Model
from hubconv_core.source.selection import AmbiguousSource, Choice, select_adapter, select_model
from hubconv_core.source.side_files import licences_of
from hubconv_core.source.tree import Tree, as_text, local_tree
from hubconv_core.source.weight_sets import ADAPTER_CONFIG, STANDARD_STEMS, WeightSet, set_of
from hubconv_core.tables.loaders import SourceForm, entries_of
from hubconv_core.tables.lora_syntax import split_lora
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


def open_source(selection: Selection, access: Access, prefers: SourceForm | None = None) -> Source:
    """Opens the model, with its merge base and LoRAs. `prefers` applies if no loader is named."""
    loaders = entries_of(selection.loader)
    if loaders:
        prefers = loaders[0].prefers
    source = open_alone(selection, access, prefers)
    base = None
    if selection.onto:
        wants_pipeline = selection.loader is not None and prefers is SourceForm.PIPELINE
        form = SourceForm.PIPELINE if wants_pipeline else SourceForm.SINGLE_FILE
        base = open_alone(Selection.of(source=selection.onto), access, form)
        base = replace(base, choice=replace(base.choice, allows_config_only=not source.adapter))
    elif not any(entry.takes_any_tensors for entry in loaders):
        base = _base_of_adapter(source, access)
    if base and source.adapter:
        base = replace(base, choice=replace(base.choice, family=source.choice.family))
    return replace(
        source,
        base=base,
        loras=tuple(_open_lora(text, access) for text in selection.lora),
        skip_unmatched=selection.skip_unmatched,
        may_ask_library=not access.hub_only,
    )


def _open_lora(text: str, access: Access) -> tuple[Source, Usage]:
    def is_path(source: str) -> bool:
        return not access.hub_only and os.path.exists(os.path.expanduser(source))

    chosen = split_lora(text, is_path)
    return open_alone(Selection.of(source=chosen.source), access), Usage(chosen.strength, chosen.component)


def _base_of_adapter(source: Source, access: Access) -> Source | None:
    stated = stated_base(source.adapter) if source.adapter else None
    if stated is None:
        return None
    choice = Choice(allows_pickles=not access.hub_only)
    # A repo on the Hub must not choose a folder on this machine.
    if not source.snapshot and os.path.exists(stated):
        if not is_usable_folder(Path(stated)):
            raise BaseNotFound(source.name, stated)
        return _open_local(Path(stated), choice)
    repo = hub_base(stated)
    if repo is None:
        raise BaseNotFound(source.name, stated)
    try:
        return _open_hub(hub_address(repo), choice, access)
    except Cancelled:
        raise
    except HubconvError as error:
        raise BaseNotFound(source.name, stated, error.message) from error


def open_alone(selection: Selection, access: Access, prefers: SourceForm | None = None) -> Source:
    """Opens only what the source itself names: no base, and no LoRA."""
    if access.hub_only and selection.family and selection.family.lower() not in built_in():
        raise UsageError(f"The family must be one of: {', '.join(built_in())}.")
    choice = Choice(
        file=selection.file,
        component=selection.component,
        prefers=prefers,
        family=load_family(selection.family) if selection.family else None,
        allows_pickles=not access.hub_only,
    )
    text = selection.source
    if not access.hub_only and (local := local_source(text)):
        if selection.revision:
            raise UsageError(
                Phrase("{} is a local path, so --revision does not apply.", text), "Leave it out."
            )
        return _with_tag(_open_local(local[0], choice), local[1])
    address = hub_address(text, hub_only=access.hub_only)
    if address.revision and selection.revision not in (None, address.revision):
        raise UsageError(
            Phrase("The source names revision {}, and --revision another.", address.revision), "Give one."
        )
    source = _open_hub(replace(address, revision=address.revision or selection.revision), choice, access)
    return _with_tag(source, address.tag)


def local_source(text: str) -> tuple[Path, str] | None:
    """Gives the path that a source names if it exists, and the tag of one such as `folder:Q8_0`."""
    if is_url(text):
        return None
    if (path := Path(text).expanduser()).exists():
        return path, ""
    folder, _, tag = text.rpartition(":")
    # One letter is a drive.
    if len(folder) > 1 and TAG.fullmatch(tag) and (path := Path(folder).expanduser()).is_dir():
        return path, tag
    return None


def _with_tag(source: Source, tag: str) -> Source:
    if not tag:
        return source
    if source.choice.file or source.choice.component:
        raise UsageError(Phrase("The source chooses {}, so --file and --component do not apply.", tag))
    return source.choosing(file_for_tag(source.tree, source.name, tag), None)


def hub_address(text: str, *, hub_only: bool = False) -> Address:
    """Reads a source that is not a local path, and refuses it if it is no Hub address either."""
    address = parse_address(text)
    if address and (is_url(text) or address.tag or not set_of(text)):
        return address
    if hub_only:
        raise UsageError("That is not a Hub model.", "Give a repo ID such as org/model, or its URL.")
    raise HubconvError(f"{text} does not exist, and is not a repo ID such as org/model.", "Check the path.")


def _open_local(path: Path, choice: Choice) -> Source:
    path = path.absolute()
    if path.is_dir():
        return Source(_folder_name(path), local_tree(path), choice, folder=path)
    if choice.file:
        raise UsageError(Phrase("{} is a file, so --file does not apply.", path.name), "Leave it out.")
    if not path.is_file():
        raise HubconvError(f"{path} is not a regular file.", "Save the weights to disk first.")
    own_set = set_of(path.name)
    if path.name in ("config.json", "model_index.json", ADAPTER_CONFIG):
        return _open_local(path.parent, choice)
    choice = replace(choice, file=as_text(path.name))
    stem = own_set[0].partition(".")[0] if own_set else ""
    config_name = ADAPTER_CONFIG if stem == "adapter_model" else "config.json"
    if stem in (*STANDARD_STEMS, "adapter_model") and (path.parent / config_name).is_file():
        return Source(_folder_name(path.parent), local_tree(path.parent, recursive=False), choice)
    describing = [manifest_path(path.name)]
    if path.name.startswith("adapter_model"):
        describing.append(ADAPTER_CONFIG)
    # The other neighbours of a loose file, in Downloads say, are no part of it.
    shards = [
        p for p in path.parent.iterdir() if (own_set and set_of(p.name) == own_set) or p.name in describing
    ]
    blobs = [LocalBlob(as_text(file.name), file) for file in sorted({path, *shards}) if file.is_file()]
    name = as_text(own_set[0] if own_set else path.stem)
    return Source(name, Tree({blob.name: blob for blob in blobs}), choice)


def _folder_name(folder: Path) -> str:
    folder = folder.resolve()
    in_hub_cache = folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")
    if in_hub_cache:
        return folder.parents[1].name.rpartition("--")[2]
    return as_text(folder.name) or "model"


def _open_hub(address: Address, choice: Choice, access: Access) -> Source:
    snapshot = access.open_input(address)
    path = address.path.strip("/")
    if path in snapshot.tree.files and path.endswith((".md", "config.json", "model_index.json")):
        path = path.rpartition("/")[0]
    if path:
        is_folder = path not in snapshot.tree.files and any(
            name.lower().startswith(f"{path.lower()}/") for name in snapshot.tree.files
        )
        # In a file, the component is one part of an all-in-one checkpoint.
        chosen = {choice.file, choice.component} if is_folder else {choice.file}
        if chosen - {None, path}:
            raise UsageError(Phrase("The URL chooses {}, so --file and --component do not apply.", path))
        choice = replace(choice, file=None, component=path) if is_folder else replace(choice, file=path)
    return Source(snapshot.repo, snapshot.tree, choice, snapshot=snapshot)
