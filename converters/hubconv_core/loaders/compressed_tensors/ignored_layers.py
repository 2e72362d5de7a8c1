"""Finds the layers that a compressed-tensors config must tell the loader to leave alone."""

import re
from collections.abc import Sequence

from hubconv_core.models.blueprint import Role
from hubconv_core.models.family import Family
from hubconv_core.plan import Item
from hubconv_core.source.model import Part

# The loader matches its own module names, which differ from the file's in these prefixes.
_WRAPPERS = re.compile(r"^((model|language_model|bert|roberta|distilbert|electra|mpnet)\.)+")
# Covers tied heads and new task heads, which are Linear modules with no tensor in the file.
_OUTSIDE_BLOCKS = r"(?!.*\.\d+\.).*"


def _module(item: Item) -> str:
    return item.tensor.name.removesuffix(".weight")


def _as_loaded(module: str, family: Family) -> str:
    for old, new in family.modules_on_load.items():
        module = module.replace(old, new)
    return module


def ignore_list(items: Sequence[Item], family: Family) -> list[str]:
    """Gives patterns for every Linear that the loader builds and that has no scale."""
    quantized = [_module(item) for item in items if not item.kept]
    kept = [_module(i) for i in items if i.kept and len(i.tensor.shape) == 2 and _module(i) != i.tensor.name]
    broad = [
        pattern
        for pattern in (_OUTSIDE_BLOCKS, *family.renamed_on_load)
        if not any(map(re.compile(pattern).match, quantized))
    ]
    covered = re.compile("|".join(broad) or "(?!)")
    modules = dict.fromkeys([*kept, *(_as_loaded(name, family) for name in kept)])
    tails = {module: _WRAPPERS.sub("", module) for module in modules if not covered.match(module)}
    depths = {tail.count(".") + 1 for tail in tails.values()}
    endings = {".".join(name.split(".")[-depth:]) for depth in depths for name in quantized}
    ignore = ["lm_head"] if "lm_head" not in quantized else []
    ignore += [f"re:{pattern}" for pattern in broad]
    ignore += [module if tail in endings else ending_with(tail) for module, tail in tails.items()]
    return ignore


def names_on_load(items: Sequence[Item], part: Part, ignored: Sequence[str]) -> list[str]:
    """Gives patterns for the kept Linear layers that transformers renames, so that `ignored` misses them."""
    if not part.placement:
        return []
    listed = set(ignored)
    endings = {ending for entry in ignored if (ending := ending_of(entry))}
    broad = [entry[3:] for entry in ignored if entry.startswith("re:") and not ending_of(entry)]
    covered = re.compile("|".join(broad) or "(?!)")
    patterns = []
    for item in items:
        place = part.placement.place_of(item.tensor.name) if item.kept else None
        if not place or place.slot.role not in (Role.LINEAR, Role.REARRANGED):
            continue
        for name in place.loaded_paths(item.tensor.name):
            module = name.removesuffix(".weight")
            is_ignored = (
                module in listed or covered.match(module) or not endings.isdisjoint(endings_in(module))
            )
            if module != name and not is_ignored:
                patterns.append(ending_with(module))
    return list(dict.fromkeys(patterns))


def ending_with(tail: str) -> str:
    """Gives the entry of `ignore` for each module whose name ends so."""
    return rf"re:(.*\.)?{re.escape(tail)}$"


def ending_of(entry: object) -> str | None:
    """Gives the end of a module's name, if that is all that an entry of `ignore` asks for."""
    ending = re.sub(r"\\(.)", r"\1", str(entry).removeprefix(r"re:(.*\.)?").removesuffix("$"))
    return ending if ending_with(ending) == entry else None


def endings_in(module: str) -> list[str]:
    words = module.split(".")
    return [".".join(words[start:]) for start in range(len(words))]
