"""What the user chose from a source: a file, a folder, or one component of a checkpoint."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import json_file
from hubconv_core.models.family import Family, general_families
from hubconv_core.models.recognition import relative_of
from hubconv_core.phrases import Phrase
from hubconv_core.source.mmproj_files import BACKBONE, MMPROJ, has_tower, is_mmproj_name
from hubconv_core.source.tree import Tree
from hubconv_core.source.weight_sets import set_of
from hubconv_core.tables.loaders import SourceForm

_COMPONENT_NAME = re.compile(r"\w{1,60}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Choice:
    file: str | None = None
    # A folder, or a component of an all-in-one checkpoint. Beside `file` it is always the latter.
    component: str | None = None
    # The form to take from a repo that has both a pipeline and a single file.
    prefers: SourceForm | None = None
    family: Family | None = None
    allows_pickles: bool = True
    # Whether a diffusers config without weights will do, as it may for the base of a merge.
    allows_config_only: bool = False

    def spelled_as_in(self, tree: Tree) -> "Choice":
        """Spells the file and component as the source does, and refuses a folder that it lacks."""
        file = self.file and (_same_but_for_case(self.file, tree.files) or self.file)
        if not self.component:
            return replace(self, file=file)
        if file and not set_of(file):
            raise UsageError(Phrase("--file and --component both choose the weights."), "Give only one.")
        if is_gguf_component(self.component.lower(), tree):
            return replace(self, file=file, component=self.component.lower())
        if not file and (folder := _same_but_for_case(self.component, folders_with_weights(tree))):
            return replace(self, component=folder)
        if self.allows_config_only and not file:
            folders = {posixpath.dirname(path) for path in tree.files}
            if folder := _same_but_for_case(self.component, folders):
                return replace(self, component=folder)
        # Only a checkpoint's header tells whether it has this component.
        name = re.sub(r"[- ]", "_", self.component.lower())
        may_be_checkpoint = file or "model_index.json" not in tree.files
        if may_be_checkpoint and _COMPONENT_NAME.fullmatch(name):
            return replace(self, file=file, component=name)
        raise no_such_component(self.component, folders_with_weights(tree))


def no_such_component(name: str, others: Iterable[str]) -> HubconvError:
    listed = some_of(others, 12)
    remedy = f"Choose among: {listed}." if listed else Phrase("Leave --component out.")
    return HubconvError(f"The source has no component {name} with weights.", remedy)


def folders_with_weights(tree: Tree) -> list[str]:
    """Lists the folders that have weights in them or below them."""
    folders = {posixpath.dirname(path) for path in tree.files if set_of(path)}
    return sorted({each.as_posix() for folder in folders for each in PurePosixPath(folder, "_").parents[:-1]})


def is_gguf_component(name: str, tree: Tree) -> bool:
    """Tells whether it names one of this model's GGUF files, which have no folder in the source."""
    names = {component for family in general_families().values() for component in family.gguf_components}
    if name not in {BACKBONE, MMPROJ, *names}:
        return False
    config = json_file.read_object(tree.files["config.json"]) if "config.json" in tree.files else {}
    relative = relative_of(config)
    if relative and name in relative.gguf_components:
        return True
    if name not in (BACKBONE, MMPROJ) or _same_but_for_case(name, folders_with_weights(tree)):
        return False
    # In a GGUF repo the mmproj is a file, which `--file` chooses.
    return has_tower(config) or (name == BACKBONE and any(map(is_mmproj_name, tree.files)))


def _same_but_for_case(wanted: str, names: Iterable[str]) -> str | None:
    found = [name for name in names if name.lower() == wanted.lower()]
    if wanted in found:
        return wanted
    return found[0] if len(found) == 1 else None
