"""What a writer is asked to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.source.model import Model, Part
from hubconv_core.tables.options import Recipe, split_tensor_type
from hubconv_core.tables.schemes import Scheme
from hubconv_core.tables.targets import Target
from hubconv_core.tensor import Tensor
from hubconv_core.writers.adjustable import Chosen
from hubconv_core.writers.layout import Layout


@dataclass(frozen=True)
class Order:
    """A model after its transforms, with the target, the loader and the user's options."""

    model: Model
    target: Target
    loader: str
    layout: Layout
    recipe: Recipe[Blob]
    # If set, the output is this one weights file, with nothing beside it.
    file_name: str | None = None
    # What `--fit` chose for each primary part, in place of the target's own types.
    chosen: Sequence[Chosen] = ()

    @property
    def scheme(self) -> Scheme:
        if self.target.scheme is None:
            raise ValueError(f"{self.target.name} copies tensors, and has no scheme.")
        return self.target.scheme

    def tensors(self, part: Part) -> list[Tensor]:
        """Lists the part's tensors, without those that `--exclude` names."""
        tensors = list(part.checkpoint.tensors.values())
        if not self.recipe.exclude:
            return tensors
        return [each for each in tensors if not self._exclude.match(each.name, part.match.prefix)]

    def chosen_for(self, part: Part) -> Chosen:
        return dict(zip(self.model.primary_parts, self.chosen, strict=False)).get(part, {})

    def keeps(self, part: Part, tensor: Tensor) -> bool:
        """Tells whether `--keep` names the tensor."""
        return bool(self.recipe.keep) and self._keep.match(tensor.name, part.match.prefix)

    def check_globs(self, parts: Sequence[Part]) -> None:
        """Refuses a glob that matches nothing, since it is surely a mistake."""
        names = [(name, part.match.prefix) for part in parts for name in part.checkpoint.tensors]
        given = [
            *(Setting("keep", glob) for glob in self.recipe.keep),
            *(Setting("exclude", glob) for glob in self.recipe.exclude),
            *(Setting("tensor-type", split_tensor_type(entry)[0]) for entry in self.recipe.tensor_type),
        ]
        for setting in given:
            globs = Globs([str(setting.value)])
            if not any(globs.match(name, prefix) for name, prefix in names):
                example = f"Names look like {names[len(names) // 2][0]}" if names else "There are none"
                raise HubconvError(
                    Phrase("{} matches no tensor that {} converts.", setting, self.target.name),
                    f"{example}; `hubconv inspect --tensors` lists them.",
                )

    @cached_property
    def _keep(self) -> Globs:
        return Globs(self.recipe.keep)

    @cached_property
    def _exclude(self) -> Globs:
        return Globs(self.recipe.exclude)
