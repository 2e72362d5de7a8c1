"""Plans the outputs of `--fit`, and words the types that they got."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hubconv_core.blob import Blob
from hubconv_core.fitting.fitter import Fitter
from hubconv_core.plan import Item, Output
from hubconv_core.planner import Planner
from hubconv_core.schemes.mlx_affine import MlxAffine
from hubconv_core.tables.fit import Budget
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS, Target
from hubconv_core.writers.adjustable import Chosen


@dataclass(frozen=True)
class Fitted:
    size: str
    output: Output
    # False if the size has room for 8 bits throughout.
    has_a_choice: bool


def plan_sizes(
    planner: Planner,
    widest: Output,
    recipe: Recipe[Blob],
    file_name: str | None,
    watch: Callable[[int, int], None],
    *,
    awaits_sensitivities: bool,
) -> Iterator[Fitted]:
    """Yields an output for each of the recipe's sizes. `widest` is the format's plan at 8 bits."""

    def plan(target: Target, budget: Budget | None, chosen: Sequence[Chosen]) -> Output:
        sized = replace(recipe, fit=(budget.name,) if budget else ())
        return planner.plan(target, widest.loader, sized, file_name, chosen)

    parts = planner.adjustable(TARGETS[widest.target], widest.loader, recipe, file_name)
    fitter = Fitter(widest, parts, plan, watch, awaits_sensitivities=awaits_sensitivities)
    for budget in map(Budget.parse, recipe.fit):
        yield Fitted(budget.name, fitter.plan(budget), not fitter.has_room_for_8_bits(budget))


def type_of(item: Item) -> str:
    if isinstance(item.encoder, MlxAffine):
        return f"{item.encoder.bits}bit/{item.encoder.group_size}"
    return item.specs[0].dtype
