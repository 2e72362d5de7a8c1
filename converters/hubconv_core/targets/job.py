"""What a target is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from hubconv_core.errors import HubconvError
from hubconv_core.globs import Globs
from hubconv_core.plan import Recipe
from hubconv_core.source.model import Model, Part
from hubconv_core.targets import Target
from hubconv_core.tensor import Tensor

KEPT_BY_USER = "--keep"


@dataclass(frozen=True)
class Job:
    model: Model
    target: Target
    loader: str
    recipe: Recipe

    def tensors(self, part: Part) -> Iterator[tuple[Tensor, bool]]:
        """Each tensor that `--exclude` leaves, and whether `--keep` names it."""
        prefix = part.match.prefix
        for name, tensor in part.checkpoint.tensors.items():
            if not self._exclude.match(name, prefix):
                yield tensor, self._keep.match(name, prefix)

    def check_globs(self, parts: list[Part]) -> None:
        names = [(name, part.match.prefix) for part in parts for name in part.checkpoint.tensors]
        typed = [pattern for pattern, _ in self.recipe.tensor_types]
        for option, patterns in (
            ("--keep", self.recipe.keep),
            ("--exclude", self.recipe.exclude),
            ("--tensor-type", typed),
        ):
            for pattern in patterns:
                globs = Globs([pattern])
                if not any(globs.match(name, prefix) for name, prefix in names):
                    example = f"Names look like {names[len(names) // 2][0]}" if names else "There are none"
                    raise HubconvError(
                        f"{option} {pattern!r} matches no tensor that {self.target.name} converts.",
                        f"{example}; `hubconv inspect --tensors` lists them.",
                    )

    @cached_property
    def _keep(self) -> Globs:
        return Globs(self.recipe.keep)

    @cached_property
    def _exclude(self) -> Globs:
        return Globs(self.recipe.exclude)
