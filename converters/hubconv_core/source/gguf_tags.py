"""Finds the file that `org/repo:Q8_0` means, as llama.cpp's `-hf` and Ollama spell a source."""

import posixpath
from collections.abc import Sequence

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.phrases import Phrase
from hubconv_core.source.gguf_names import is_companion_name, is_imatrix_name, type_in
from hubconv_core.source.tree import Tree
from hubconv_core.source.weight_sets import WeightSet, find_weight_sets
from hubconv_core.tables.containers import Container
from hubconv_core.tables.spelling import quoted, squeezed
from hubconv_core.tables.target_spellings import GUESSES_WITHIN

_MOST_LISTED = 40
# What llama.cpp takes if no type is named.
_LATEST = ("Q4_K_M", "Q8_0")


def file_for_tag(tree: Tree, source_name: str, tag: str) -> str:
    """Gives the path of the model's file with that type or name, or of its first shard."""
    ggufs = [each for each in find_weight_sets(tree) if each.container is Container.GGUF]
    # An importance matrix may be named after the file that it was measured on.
    sets = [each for each in ggufs if not is_companion_name(each.label) and not _is_imatrix(each)]
    if not sets:
        raise HubconvError(
            f"{source_name} has no model in GGUF, so {quoted(':' + tag)} chooses nothing.",
            Phrase("Leave it out. To write that type, give it to --to."),
        )
    found = _with_type(sets, tag) or [each for each in sets if _is_called(each, tag)]
    if not found:
        offered = dict.fromkeys(type_in(each.label) or posixpath.basename(each.label) for each in sets)
        raise HubconvError(
            f"{source_name} has no GGUF of type {quoted(tag)}.",
            f"It has: {some_of(sorted(offered), _MOST_LISTED)}.",
        )
    # A model may be there both whole and split, or again in a folder.
    if len({each.name for each in found}) == 1:
        depth = min(each.label.count("/") for each in found)
        found = [each for each in found if each.label.count("/") == depth]
    if len({(each.folder, each.name) for each in found}) > 1:
        labels = some_of((each.label for each in found), _MOST_LISTED)
        raise HubconvError(
            f"{source_name} has several files of type {quoted(tag)}: {labels}.",
            Phrase("Leave the type out, and choose one with --file."),
        )
    return found[0].label


def _is_imatrix(weights: WeightSet) -> bool:
    if "imatrix" not in weights.name.lower():
        return False
    return is_imatrix_name(weights.label) or weights.checkpoint.metadata.get("general.type") == "imatrix"


def _with_type(sets: Sequence[WeightSet], tag: str) -> list[WeightSet]:
    """Prefers the very type, then its usual spelling (Q4_K_M for Q4_K), and then Unsloth's form of either."""
    wanted = list(_LATEST) if tag.lower() == "latest" else [tag]
    usual = GUESSES_WITHIN["gguf"].get(squeezed(tag))
    if usual:
        wanted.append(usual.name.partition(":")[2])
    for name in (*wanted, *(f"UD-{each}" for each in wanted)):
        if found := [each for each in sets if _key(type_in(each.label) or "") == _key(name)]:
            return found
    return []


def _key(type_name: str) -> str:
    return squeezed(type_name).replace("fp", "f").removesuffix("moe")


def _is_called(weights: WeightSet, tag: str) -> bool:
    """Tells whether the tag is the file's name, or its ending, as in `i1-Q4_K_M`."""
    wanted = tag.lower().removesuffix(".gguf")
    names = (weights.name.lower(), posixpath.basename(weights.label).lower().removesuffix(".gguf"))
    return wanted in names or names[0].endswith((f"-{wanted}", f".{wanted}"))
