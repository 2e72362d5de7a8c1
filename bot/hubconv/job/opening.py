"""Opens whatever SOURCE names: a local file or folder, or a place on the Hub."""

import os
from dataclasses import replace
from pathlib import Path

from hubconv.hub.address import TAG, Address, is_url, parse_address
from hubconv.job.access import Access
from hubconv.job.adapter_base import BaseNotFound, hub_base, is_usable_folder, stated_base
from hubconv.job.request import Selection
from hubconv.job.source import Source
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import Cancelled, HubconvError, UsageError
from hubconv_core.formats.png import manifest_path
from hubconv_core.models.family import built_in, load_family
from hubconv_core.phrases import Phrase
from hubconv_core.source.gguf_tags import file_for_tag
from hubconv_core.source.selection import Choice
from hubconv_core.source.tree import Tree, as_text, local_tree
from hubconv_core.source.weight_sets import ADAPTER_CONFIG, STANDARD_STEMS, set_of
from hubconv_core.tables.loaders import SourceForm, entries_of
from hubconv_core.tables.lora_syntax import split_lora
from hubconv_core.transforms.lora.adapter import Usage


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
