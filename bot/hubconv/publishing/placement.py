"""Where in a repo an output's files go."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hubconv.output.occupancy import assess
from hubconv_core.formats import json_file
from hubconv_core.loaders.base import loader_named
from hubconv_core.receipt.records import OutputRecord, Receipt
from hubconv_core.source.side_files import is_licence
from hubconv_core.source.tree import join
from hubconv_core.source.weight_sets import set_name
from hubconv_core.tables.targets import TARGETS, format_of

INDEX_SUFFIX = ".safetensors.index.json"


@dataclass(frozen=True)
class Placement:
    folder: str = ""
    # The repo has the VAE and text encoders already, so unchanged copies of them stay behind.
    beside_original: bool = False

    def variant(self, record: OutputRecord) -> str | None:
        """Gives the diffusers variant to publish weights as, if they need one.

        A pipeline downloads weights with standard names from every folder, even those that it never loads.
        """
        if self.beside_original and loader_named(record.loader).is_part_of_pipeline(record):
            return record.target.replace("-", "_")
        return None

    def renamed_index(self, record: OutputRecord, content: bytes) -> bytes:
        index = json.loads(content)
        shards = {name: _as_variant(file, self.variant(record)) for name, file in index["weight_map"].items()}
        return json_file.dump({**index, "weight_map": shards})

    def paths(self, record: OutputRecord) -> dict[str, str]:
        """Maps each file to publish from its path in the output to its path below the receipt."""
        # A quantized pipeline's other components are unchanged copies.
        only_changed = self.beside_original and TARGETS[record.target].quantizes and not record.shares_folder
        changed = tuple(f"{folder}/" for folder in record.hints.changed_folders) if only_changed else ()
        variant = self.variant(record)
        paths = {}
        for file in record.files:
            if is_licence(file.path):
                paths[file.path] = file.path
            elif not changed or file.path.startswith(changed) or file.path == record.hints.evidence_picture:
                paths[file.path] = join(self.folder, _as_variant(file.path, variant))
        return paths

    def apply(self, record: OutputRecord) -> OutputRecord:
        paths = self.paths(record)
        files = [
            file.model_copy(update={"path": paths[file.path]}) for file in record.files if file.path in paths
        ]
        left_behind = sum(file.bytes for file in record.weight_files if file.path not in paths)
        changes = {
            "folder": join(self.folder, record.folder),
            "source_bytes": record.source_bytes - left_behind,
        }
        hints = replace(record.hints, variant=variant) if (variant := self.variant(record)) else record.hints
        return record.model_copy(update={"files": files, "hints": hints, **changes})


def _as_variant(path: str, variant: str | None) -> str:
    if variant and path.endswith(INDEX_SUFFIX):
        return f"{path.removesuffix('.json')}.{variant}.json"
    return re.sub(r"(-\d+-of-\d+)?\.safetensors$", rf".{variant}\g<0>", path, count=1) if variant else path


def place_in_repo(record: OutputRecord, others: Sequence[OutputRecord]) -> Placement:
    """Chooses the top of the repo, or a subfolder if another variant of the same model is in the way."""
    is_at_the_top = not (record.folder or record.shares_folder)
    is_component = is_at_the_top and loader_named(record.loader).keeps_source_layout
    natural = Placement((record.source.component or "") if is_component else "")
    variant = Placement(join(variant_folder(record), natural.folder), beside_original=True)
    for other in others:
        if other.identity == record.identity:
            return variant if other.folder == variant.apply(record).folder else natural
    existing = {file.path for other in others for file in other.files}
    in_the_way = assess(existing, Receipt(outputs=list(others)), [natural.apply(record)]).displaced
    same_model = all(other.source.name.lower() == record.source.name.lower() for other, _ in in_the_way)
    return variant if in_the_way and same_model else natural


def variant_folder(record: OutputRecord) -> str:
    """Gives a name that differs for each output of one source."""
    source = record.source
    file = source.file and (set_name(source.file) or source.file)
    is_loader_implied = loader_named(record.loader).keeps_source_layout
    if record.loader == format_of(record.target):
        # `mlx-4bit` says it already.
        is_loader_implied = True
    loader = None if is_loader_implied else record.loader
    others = [other.name.rpartition("/")[2] for other in record.sources[1:]]
    words = filter(None, (record.label, loader, source.component or file, *others))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words)).strip(".")
