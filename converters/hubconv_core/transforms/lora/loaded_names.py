"""Translates an adapter's names, which are those of the loaded model, into the checkpoint's."""

from collections import defaultdict

from hubconv_core.models.blueprint import Role
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.lora.settings import PEFT_PREFIX


class LoadedNames:
    def __init__(self, part: Part) -> None:
        self._placement = part.placement
        self._tensors = part.checkpoint.tensors
        self._saved: dict[str, list[Tensor]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            if self._placement and (place := self._placement.place_of(name)):
                for path in place.loaded_paths(name):
                    self._saved[path].append(tensor)

    def path_of(self, name: str) -> str | None:
        """Gives the one tensor of the loaded model that a name stands for, under any spelling."""
        name = name.removeprefix(PEFT_PREFIX)
        place = self._placement.place_for(name) if self._placement else None
        paths = place.loaded_paths(name) if place else []
        return paths[0] if len(paths) == 1 else None

    def sources_of(self, name: str) -> list[Tensor]:
        """Lists the checkpoint's tensors that are loaded into it."""
        return self._saved.get(self.path_of(name) or "", [])

    def tensor_for(self, name: str) -> Tensor | None:
        """Gives the checkpoint's tensor that is loaded, unchanged, under this name."""
        name = name.removeprefix(PEFT_PREFIX)
        if name in self._tensors:
            return self._tensors[name]
        sources = self.sources_of(name)
        if len(sources) != 1 or not self._placement:
            return None
        own = self._placement.place_of(sources[0].name)
        given = self._placement.place_for(name)
        assert own and given
        is_the_same = own.slot.role is not Role.REARRANGED and own.slot.role is given.slot.role
        return sources[0] if is_the_same else None
