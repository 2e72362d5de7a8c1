"""A model's tensors under llama.cpp's names, with the values and shapes that it expects."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.loaders.llama_cpp.architecture import Architecture, Changes
from hubconv_core.loaders.llama_cpp.changes import Change, Cut
from hubconv_core.loaders.llama_cpp.name_table import Names, look_up, split_name
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import by_new_name, stack_of


def with_gguf_names(tensors: Mapping[str, Tensor], names: Names, kind: str) -> dict[str, Tensor]:
    """Renames tensors by a table, and stacks each layer's experts."""
    named: list[tuple[str, Tensor]] = []
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    unknown = []
    for saved, tensor in tensors.items():
        found = look_up(saved, names)
        if found is None:
            unknown.append(tensor.name)
            continue
        name, numbers = found
        if "*" in name:
            name = name.replace("*", str(numbers.pop(0)))
        if numbers:
            stacks[name][numbers[-1]] = tensor
        else:
            named.append((name, tensor))
    if unknown:
        raise no_place_for(unknown, kind)
    return by_new_name([*named, *((name, _stacked(name, experts)) for name, experts in stacks.items())])


def with_changes(tensors: Iterable[Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Changes and cuts tensors that have their GGUF names."""
    changes = architecture.changes()
    cuts = architecture.cuts()
    return by_new_name((each.name, each) for tensor in tensors for each in _changed(tensor, changes, cuts))


def only_moved(tensors: Iterable[Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Arranges tensors as `with_changes` does, and changes no value."""
    moves: Changes = {
        role: [change for change in changes if change.only_moves]
        for role, changes in architecture.changes().items()
    }
    cuts = architecture.cuts()
    return {each.name: each for tensor in tensors for each in _changed(tensor, moves, cuts)}


def changes_for(name: str, changes: Changes) -> Sequence[Change]:
    _, role, suffix = split_name(name)
    return changes.get(role + suffix, changes.get(role, ()))


def no_place_for(names: Sequence[str], kind: str) -> HubconvError:
    return HubconvError(
        f"llama.cpp's {kind} has no place for {some_of(names)}.",
        "Convert the plain language model, or choose a target other than GGUF.",
    )


def _changed(tensor: Tensor, changes: Changes, cuts: Mapping[str, Cut]) -> Iterator[Tensor]:
    block, role, suffix = split_name(tensor.name)
    for change in changes_for(tensor.name, changes):
        tensor = change.apply(tensor)
    if role not in cuts:
        yield tensor
        return
    for piece_role, piece in zip(cuts[role].shares, cuts[role].apply(tensor), strict=True):
        yield from _changed(replace(piece, name=block + piece_role + suffix), changes, cuts)


def _stacked(name: str, experts: Mapping[int, Tensor]) -> Tensor:
    if max(experts) >= len(experts) or len({expert.shape for expert in experts.values()}) > 1:
        raise HubconvError(
            f"The experts of {name} are incomplete or differ in shape.", "Download the model again."
        )
    return stack_of(name, [experts[number] for number in range(len(experts))])
