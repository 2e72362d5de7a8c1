"""Renames, stacks, cuts and shifts tensors, so that nothing is left for a model's `sanitize` in MLX to do.

That function handles only `.weight` in many models, so it would lose the scales of a quantized layer.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from hubconv_core.dtypes import Floats
from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.models.mlx_types import Cut, MlxType, Pairs
from hubconv_core.source.model import Part
from hubconv_core.tensor import MAX_EXPERTS, Tensor
from hubconv_core.tensor_views import by_new_name, joined, mapped, stored_as
from hubconv_core.transforms.to_mlx.axes import with_axes
from hubconv_core.transforms.to_mlx.experts import ExpertNames, with_stacked_experts

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.([0-9]{1,9})\.(.*)")


def mlx_tensors(part: Part, rules: MlxType, settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Gives the part's tensors as MLX holds them. `settings` is the language model's config."""
    tensors = by_new_name(_used_tensors(part, rules, settings))
    if rules.experts:
        tensors = _by_name(with_stacked_experts(tensors, rules.experts))
    for cut in rules.cuts:
        tensors = _by_name(piece for tensor in tensors.values() for piece in _pieces(tensor, cut, settings))
    tensors = by_new_name((_with_words(name, rules.renames), tensor) for name, tensor in tensors.items())
    for glob, order in rules.axes.items():
        for name in filter(Globs([glob]).match, tensors):
            tensors[name] = _with_checked_axes(tensors[name], order)
    for name in filter(Globs(rules.plus_one).match, tensors):
        # A wider norm would make MLX compute everything after it in that type.
        tensors[name] = stored_as(mapped(tensors[name], _plus_one), tensors[name].dtype)
    return tensors


def mlx_names(names: Iterable[str], rules: MlxType) -> Iterator[str]:
    """Names the tensors of MLX that these tensors of the source go into."""
    experts = ExpertNames(rules.experts) if rules.experts else None
    for source_name in names:
        name = _under_mlx_prefix(source_name, rules)
        pieces = experts.stacks_of(name) if experts else []
        pieces += [piece for cut in rules.cuts for piece in _piece_names(name, cut)]
        yield from (_with_words(each, rules.renames) for each in pieces or [name])


def unknown_tensors(part: Part, rules: MlxType, settings: Mapping[str, Any]) -> list[str]:
    """Lists the tensors that transformers skips as it loads, and that the rules do not explain."""
    dropped = Globs(rules.dropped)
    towers = Globs(rules.towers)
    unknown = []
    for source_name in part.differences.unused:
        name = _under_mlx_prefix(source_name, rules)
        if not (dropped.match(source_name) or towers.match(name) or _is_spare(name, rules, settings)):
            unknown.append(source_name)
    return unknown


def _used_tensors(part: Part, rules: MlxType, settings: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Leaves out what transformers skips as it loads, since MLX refuses a tensor that it does not use."""
    dropped = Globs(rules.dropped)
    towers = Globs(rules.towers)
    unknown = set(unknown_tensors(part, rules, settings))
    for source_name, tensor in part.checkpoint.tensors.items():
        name = _under_mlx_prefix(source_name, rules)
        if source_name in unknown or dropped.match(source_name):
            continue
        if towers.match(name) or not _is_spare(name, rules, settings):
            yield name, tensor


def _is_spare(name: str, rules: MlxType, settings: Mapping[str, Any]) -> bool:
    """Tells whether a tensor is in a layer for speculative decoding, or makes keys that its layer borrows."""
    found = _IN_LAYER.search(name)
    count = settings.get("num_hidden_layers")
    if not found or not isinstance(count, int):
        return False
    shared = settings.get("num_kv_shared_layers")
    if isinstance(shared, int) and found[2].rpartition(".")[0] in rules.dropped_where_kv_is_shared:
        count -= shared
    return int(found[1]) >= count


def _under_mlx_prefix(name: str, rules: MlxType) -> str:
    for old, new in rules.prefixes:
        if name.startswith(old):
            name = new + name.removeprefix(old)
            break
    return _with_words(name, rules.other_spellings)


def _with_words(name: str, pairs: Pairs) -> str:
    for old, new in pairs:
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name


def _by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return by_new_name((tensor.name, tensor) for tensor in tensors)


def _piece_names(name: str, cut: Cut) -> list[str]:
    layer = name.removesuffix(f".{cut.module}.weight")
    return [f"{layer}.{piece}.weight" for piece in cut.pieces] if layer != name else []


def _pieces(tensor: Tensor, cut: Cut, settings: Mapping[str, Any]) -> Iterator[Tensor]:
    names = _piece_names(tensor.name, cut)
    if not names:
        yield tensor
        return
    rows, columns = tensor.shape if len(tensor.shape) == 2 else (0, 0)
    heads: Any = settings.get(cut.heads) if cut.heads else 1
    sizes: list[Any] = [settings.get(key) for key in cut.sizes] or [rows // len(names)] * len(names)
    are_sizes = all(type(each) is int and each > 0 for each in (heads, *sizes))
    if not are_sizes or heads > MAX_EXPERTS or heads * sum(sizes) != rows:
        raise _misshapen(tensor)
    for name, size, end in zip(names, sizes, accumulate(sizes), strict=True):
        starts = [(head * sum(sizes) + end - size) * columns for head in range(heads)]
        runs = [(tensor, range(start, start + size * columns)) for start in starts]
        yield joined(name, (heads, size, columns) if cut.heads else (size, columns), runs)


def _with_checked_axes(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if len(tensor.shape) != len(order):
        raise _misshapen(tensor)
    return with_axes(tensor, order)


def _misshapen(tensor: Tensor) -> HubconvError:
    return HubconvError(
        f"{tensor.name} is {list(tensor.shape)}, which does not fit config.json.",
        "Correct config.json, or restore the one that belongs to these weights.",
    )


def _plus_one(values: Floats) -> Floats:
    return values + np.float32(1)
