"""Plans targets that share an importance matrix, which only some of them may be able to use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hubconv_core.blob import Blob
from hubconv_core.errors import Cancelled, HubconvError
from hubconv_core.phrases import as_flag
from hubconv_core.plan import Output
from hubconv_core.tables.containers import Container
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import Target

Plan = Callable[[Target, Recipe[Blob]], Output]


@dataclass(frozen=True)
class TargetPlan:
    target: Target
    output: Output
    has_imatrix: bool
    # Why it goes without the importance matrix that it was offered.
    refusal: HubconvError | None = None


def plan_targets(
    plan: Plan, recipes: Sequence[tuple[Target, Recipe[Blob]]], *, is_used_elsewhere: bool = False
) -> list[TargetPlan]:
    """Plans each target. One that cannot use the matrix goes without it, provided that another uses it."""
    plans = [_plan_target(plan, target, recipe) for target, recipe in recipes]
    refusals = [each.refusal for each in plans if each.refusal]
    if refusals and not is_used_elsewhere and not any(each.has_imatrix for each in plans):
        raise refusals[0]
    return plans


def _plan_target(plan: Plan, target: Target, recipe: Recipe[Blob]) -> TargetPlan:
    try:
        return TargetPlan(target, plan(target, recipe), has_imatrix=recipe.imatrix is not None)
    except HubconvError as refusal:
        # Every GGUF can use one, so there a refusal is the file's fault.
        if recipe.imatrix is None or target.container is Container.GGUF or isinstance(refusal, Cancelled):
            raise
        # If the target has another obstacle, this raises it.
        output = plan(target, replace(recipe, imatrix=None))
        note = f"This output was made without the importance matrix. {refusal.cause.worded(as_flag)}"
        output = replace(output, notes=[*output.notes, note])
        return TargetPlan(target, output, has_imatrix=False, refusal=refusal)
