"""Which of a checkpoint's tensors make each parameter of a model, by transformers' own rules for loading."""

from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from hubconv.blueprints.observing import only_stacks
from hubconv_core.engine.reading import Watch, read_values
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import joined


@dataclass(eq=False)
class Origin:
    """The saved tensors of one parameter, or of several if a converter cuts them apart."""

    first_name: str
    # What transformers does to them as it loads, if it does more than rename one.
    converter: Any = None
    # In the order of their numbers, under the converter's pattern that each matched.
    saved: dict[str | None, list[Tensor]] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.saved.values() for tensor in group]

    def stacks(self, loaded_shape: tuple[int, ...]) -> list[list[Tensor]]:
        """Lists each kind of matrix in the order of its rows, if the converter only stacks experts."""
        if not only_stacks(self.converter) or len(loaded_shape) != 3:
            return []
        kinds = [self.saved.get(pattern, []) for pattern in self.converter.source_patterns]
        experts, rows, columns = loaded_shape
        shape = (rows // len(kinds), columns)
        is_whole = all([tensor.shape for tensor in kind] == [shape] * experts for kind in kinds)
        return kinds if is_whole else []

    def as_one_tensor(self, loaded_shape: tuple[int, ...]) -> Tensor | None:
        """Gives the parameter as a view of the saved tensors, if it needs no step of transformers."""
        if self.converter is None:
            return self.tensors[0]
        if not (kinds := self.stacks(loaded_shape)):
            return None
        runs = [(tensor, range(tensor.count)) for expert in zip(*kinds, strict=True) for tensor in expert]
        return joined(self.first_name, loaded_shape, runs)

    @property
    def is_transposed(self) -> bool:
        """Tells whether all that loading does is to swap the sides of each matrix."""
        return _only_transposes(self.converter)


class SavedWeights:
    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
        self._model = model
        self._state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self.origins: dict[str, Origin] = {}
        for name in sorted(tensors, key=loading.dot_natural_key):
            self._add(tensors[name])
        for copy, original in model.all_tied_weights_keys.items():
            # Either of two tied weights may be the one that was saved.
            if shared := self.origins.get(original) or self.origins.get(copy):
                self.origins.setdefault(original, shared)
                self.origins.setdefault(copy, shared)

    def read(self, names: Collection[str], watch: Watch) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the values of these parameters."""
        views = {name: self.origins[name].as_one_tensor(self.shape_of(name)) for name in names}
        arrays = read_values(list(filter(None, views.values())), watch)
        yield from ((name, torch.from_numpy(arrays[view])) for name, view in views.items() if view)
        others = [name for name in names if views[name] is None]
        # A converter copies, so it gets one origin at a time.
        for origin in dict.fromkeys(self.origins[name] for name in others):
            made = self._converted(origin, read_values(origin.tensors, watch))
            for name in others:
                if self.origins[name] is origin:
                    yield name, made.get(name, next(iter(made.values())))

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._state[name].shape)

    def _converted(self, origin: Origin, arrays: Mapping[Tensor, Any]) -> dict[str, torch.Tensor]:
        converter = deepcopy(origin.converter)
        for pattern, tensors in origin.saved.items():
            for tensor in tensors:
                converter.add_tensor(
                    origin.first_name, tensor.name, pattern, torch.from_numpy(arrays[tensor])
                )
        made = converter.convert(origin.first_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _add(self, tensor: Tensor) -> None:
        prefix = self._model.base_model_prefix
        name, pattern = loading.rename_source_key(
            tensor.name, self._renamings, self._converters, prefix, self._state
        )
        if name not in self._state:
            name, pattern = loading.rename_source_key(tensor.name, [], [], prefix, self._state)
        if name not in self._state:
            return
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        is_as_loaded = tensor.shape == self.shape_of(name)
        # Such a converter serves checkpoints of both forms.
        if converter and _only_transposes(converter) and converter.operations[0].check_dims and is_as_loaded:
            converter = None
        origin = self.origins.setdefault(name, Origin(name, converter))
        origin.saved.setdefault(pattern, []).append(tensor)
        if converter:
            first, *others = converter.target_patterns
            self.origins |= {name.replace(first, further): origin for further in others}


def _only_transposes(converter: Any) -> bool:
    return [type(step) for step in getattr(converter, "operations", ())] == [loading.Transpose]
