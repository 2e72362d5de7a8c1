"""Looks at a model that transformers has built without weights, and at how it saves and loads each tensor."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from hubconv.blueprints.observation import Observation, Owned, Owner, Seen, Shape
from hubconv_core.models.blueprint import EXPERT_PIECES, Role, numbers_in

_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# The other buffers are constants, which checkpoints often leave out.
_LEARNED_BUFFERS = ("running_mean", "running_var")


def observe(model: PreTrainedModel, saved: Mapping[str, Shape] | None = None) -> Observation:
    """Describes the model. `saved` holds a checkpoint's tensors, whose names may be yet another spelling."""
    return _Observer(model).observation(saved or {})


class _Observer:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._state = model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self._base_prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""
        self._owners = dict(self._sub_models())
        self._copies: dict[str, str] = model.all_tied_weights_keys
        self._tied = {*self._copies, *self._copies.values()}
        self._expert_names: tuple[str, ...] = ()
        self._has_transposed_experts = False

    def observation(self, saved: Mapping[str, Shape]) -> Observation:
        originals = loading.revert_weight_conversion(self._model, dict(self._state))
        owners: dict[Owner, Owned] = defaultdict(Owned)
        for spelling in (_shapes(self._state), _shapes(originals), self._with_single_experts(), saved):
            by_owner: dict[str, dict[str, Seen]] = defaultdict(dict)
            for name, shape in spelling.items():
                if seen := self._seen(name, shape, is_own=spelling is not saved):
                    by_owner[self._root_of(seen.loads_as[0])][name] = seen
            for root, tensors in by_owner.items():
                self._add_spelling(owners[self._owners[root]], root, tensors)
        for name in self._needed():
            root = self._root_of(name)
            owners[self._owners[root]].needed.add(name.removeprefix(root))
        return Observation(
            base_prefix=self._base_prefix,
            owners=dict(owners),
            unused=tuple(sorted(self._model._keys_to_ignore_on_load_unexpected or ())),
            expert_names=self._expert_names,
            has_transposed_experts=self._has_transposed_experts,
            may_be_quantized=self._may_be_quantized(),
        )

    def _may_be_quantized(self) -> bool:
        """Looks for the two things that transformers 5.27 cannot expand weights around."""
        has_weight_buffer = any(
            name.endswith("weight") and name in self._state for name, _ in self._model.named_buffers()
        )
        splits = [each for each in self._converters if len(each.target_patterns) > 1]
        return not has_weight_buffer and not any(
            each.source_patterns[0].endswith(".weight") for each in splits
        )

    def _with_single_experts(self) -> dict[str, Shape]:
        """Gives the loaded names with each expert on its own, as hubconv writes them."""
        shapes = {}
        for name, tensor in self._state.items():
            path, _, kind = name.rpartition(".")
            if self._role_of(name) is not Role.EXPERTS or self._has_transposed_experts:
                shapes[name] = tuple(tensor.shape)
                continue
            experts, rows, columns = tensor.shape
            pieces = [self._expert_names[position] for position in EXPERT_PIECES[kind]]
            for expert, piece in product(range(min(experts, 2)), pieces):
                shapes[f"{path}.{expert}.{piece}.weight"] = (rows // len(pieces), columns)
        return shapes

    def _sub_models(self) -> Iterator[tuple[str, Owner]]:
        """Yields each owner with the prefix of its tensors in the loaded model."""
        config = self._model.config
        if self._base_prefix:
            yield "", Owner(config="", model_type=config.model_type, is_head=True)
        yield self._base_prefix, Owner(config="", model_type=config.model_type)
        sub_configs = dict(_sub_configs(config))
        text = config.get_text_config(decoder=True)
        text_path = next((path for path, each in sub_configs.items() if each is text), None)
        roots: dict[str, list[str]] = defaultdict(list)
        for name, module in self._modules.items():
            if not isinstance(module, PreTrainedModel) or numbers_in(name):
                continue
            path = _path_of(module.config, sub_configs)
            if path is None or name.startswith(tuple(roots[path])):
                continue
            roots[path].append(f"{name}.")
            is_beside_text = text_path is not None and not f"{text_path}.".startswith(f"{path}.")
            yield (
                f"{name}.",
                Owner(
                    config=path,
                    model_type=module.config.model_type,
                    module=name.removeprefix(self._base_prefix),
                    is_tower=is_beside_text and not path.startswith(f"{text_path}."),
                ),
            )

    def _root_of(self, loaded_name: str) -> str:
        return max((root for root in self._owners if loaded_name.startswith(root)), key=len)

    def _loaded_name(self, name: str) -> tuple[str, Any]:
        """Gives the tensor that a saved name is loaded into, and any converter on the way."""
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            loaded, pattern = loading.rename_source_key(
                name, renamings, converters, self._model.base_model_prefix, self._state
            )
            if loaded in self._state:
                return loaded, next((each for each in converters if pattern in each.source_patterns), None)
        return name, None

    def _seen(self, name: str, shape: Shape, *, is_own: bool) -> Seen | None:
        loaded, converter = self._loaded_name(name)
        if loaded not in self._state:
            return None
        if converter is None:
            # A checkpoint's own shapes are what is to be checked.
            seen_shape = shape if is_own else tuple(self._state[loaded].shape)
            role = self._role_of(loaded)
            return Seen(role=role, shape=seen_shape, loads_as=(loaded,), is_tied=loaded in self._tied)
        first = converter.target_patterns[0]
        targets = dict.fromkeys(loaded.replace(first, each) for each in converter.target_patterns)
        loads_as = tuple(each for each in targets if each in self._state)
        if len(loads_as) == 1 and len(shape) == 2 and only_stacks(converter):
            rows, columns = self._state[loaded].shape[-2:]
            seen_shape = shape if is_own else (rows // len(converter.source_patterns), columns)
            return Seen(role=Role.LINEAR, shape=seen_shape, loads_as=loads_as, is_tied=False)
        return Seen(role=Role.REARRANGED, shape=(), loads_as=loads_as, is_tied=False)

    def _role_of(self, loaded_name: str) -> Role:
        path, _, kind = loaded_name.rpartition(".")
        module = self._modules.get(path)
        if self._state[loaded_name].ndim == 3 and self._reads_experts_singly(path, kind):
            return Role.EXPERTS
        if kind != "weight" or self._state[loaded_name].ndim != 2:
            return Role.OTHER
        if isinstance(module, torch.nn.Linear):
            return Role.LINEAR
        if isinstance(module, Conv1D):
            return Role.CONV1D
        return Role.EMBEDDING if isinstance(module, torch.nn.Embedding) else Role.OTHER

    def _reads_experts_singly(self, path: str, kind: str) -> bool:
        if kind not in EXPERT_PIECES:
            return False
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(self._modules[path]).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            self._expert_names = _EXPERT_NAMES[0]
            self._has_transposed_experts = True
            return True
        for names in _EXPERT_NAMES:
            loaded, converter = self._loaded_name(f"{path}.0.{names[EXPERT_PIECES[kind][0]]}.weight")
            if loaded == f"{path}.{kind}" and only_stacks(converter):
                self._expert_names = names
                return True
        return False

    def _add_spelling(self, owned: Owned, root: str, tensors: Mapping[str, Seen]) -> None:
        prefix = _prefix_of(tensors, root)
        owned.prefixes |= {prefix, prefix.removeprefix(self._base_prefix)}
        for renaming in self._renamings:
            is_own = (renaming.scope_prefix or "") == self._owners[root].module
            if is_own and isinstance(renaming, loading.PrefixChange) and renaming.prefix_to_remove:
                owned.prefixes.add(f"{prefix}{renaming.prefix_to_remove}.")
        for name, seen in tensors.items():
            loads_as = tuple(each.removeprefix(root) for each in seen.loads_as)
            owned.tensors.setdefault(name.removeprefix(prefix), replace(seen, loads_as=loads_as))

    def _needed(self) -> Iterator[str]:
        """Yields the tensors that the loader would fill at random if a checkpoint lacked them."""
        parameters = dict(self._model.named_parameters())
        optional = re.compile("|".join(self._model._keys_to_ignore_on_load_missing or ()) or "(?!)")
        declared_copies = self._model._tied_weights_keys or {}
        for name in self._state:
            if name in self._copies or optional.search(name):
                continue
            # Of the tensors that can be tied, checkpoints with untied embeddings hold only the head.
            if name in declared_copies and self._role_of(name) is not Role.LINEAR:
                continue
            if name in parameters or name.endswith(_LEARNED_BUFFERS):
                yield name


def _shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _sub_configs(config: Any, prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key in config.sub_configs:
        if hasattr(sub_config := getattr(config, key, None), "sub_configs"):
            yield prefix + key, sub_config
            yield from _sub_configs(sub_config, f"{prefix}{key}.")


def _path_of(config: Any, sub_configs: Mapping[str, Any]) -> str | None:
    """Finds a sub-model's config. Some sub-models hold a copy of it."""
    same = [path for path, each in sub_configs.items() if each is config]
    alike = [path for path, each in sub_configs.items() if type(each) is type(config)]
    if same:
        return same[0]
    return alike[0] if len(alike) == 1 else None


def only_stacks(converter: Any) -> bool:
    """Tells whether it only stacks a layer's experts, which is all that the loader can do to scaled ones."""
    kinds = [type(operation) for operation in getattr(converter, "operations", ())]
    return kinds in ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate])


def _prefix_of(tensors: Mapping[str, Seen], root: str) -> str:
    """Finds what stands in these saved names where the loaded names have `root`."""
    endings = {name: seen.loads_as[0].removeprefix(root) for name, seen in tensors.items()}
    found = Counter(name.removesuffix(end) for name, end in endings.items() if f".{name}".endswith(f".{end}"))
    likeliest = [prefix for prefix, _ in found.most_common(1)]
    prefix = (likeliest or [root])[0]
    while numbers_in(prefix) or not all(name.startswith(prefix) for name in tensors):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return prefix
