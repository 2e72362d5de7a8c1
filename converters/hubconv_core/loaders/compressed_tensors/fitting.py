"""Chooses a model's group size, and finds the layers that a form does not fit."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.tables.schemes import Scheme
from hubconv_core.tensor import Tensor
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.linear import with_shapes

_BITS_OF_A_CODE = 4
# That of a scale too.
_BITS_OF_A_KEPT_WEIGHT = 16


def weights_of(candidate: Candidate) -> Sequence[Tensor]:
    """Lists the matrices that would be quantized for it."""
    if candidate.obstacle:
        return ()
    return candidate.pieces or (candidate.tensor,)


def group_size_for(scheme: Scheme, weights: Sequence[Tensor], given: int | None) -> int | None:
    """Gives the one size that the config states, or None for a scheme that has no choice.

    That is the largest that divides the widths. A few odd layers are kept instead, if the file is smaller so.
    """
    if not scheme.group_sizes:
        return None
    counts: Counter[int] = Counter()
    for weight in weights:
        counts[weight.shape[1]] += weight.count
    best = min(sorted(scheme.group_sizes), key=lambda size: _bits_with(size, counts))
    if given is None:
        return best
    if lost := [each for each in weights if each.shape[1] % given and not each.shape[1] % best]:
        raise HubconvError(
            f"Groups of {given} do not divide the rows of {with_shapes(lost)}.",
            Phrase("Use --group-size={}, or leave it out.", best),
        )
    return given


def _bits_with(group_size: int, counts_by_width: Counter[int]) -> float:
    quantized = _BITS_OF_A_CODE + _BITS_OF_A_KEPT_WEIGHT / group_size
    return sum(
        count * (_BITS_OF_A_KEPT_WEIGHT if width % group_size else quantized)
        for width, count in counts_by_width.items()
    )


def misfits_among(
    candidates: Sequence[Candidate],
    misfit: Callable[[Tensor], str | None],
    groups_of: Callable[[Tensor], Iterable[str]],
) -> dict[Tensor, str]:
    """Gives the reason to keep each candidate that does not fit, or that is joined with one that does not."""
    reasons: dict[Tensor, str] = {}
    reasons_of_groups: dict[str, str] = {}
    for candidate in candidates:
        for weight in weights_of(candidate):
            if reason := misfit(weight):
                reasons[candidate.tensor] = reason
                reasons_of_groups.update(dict.fromkeys(groups_of(weight), reason))
    if not reasons_of_groups:
        return reasons
    for candidate in candidates:
        groups = (group for weight in weights_of(candidate) for group in groups_of(weight))
        if group := next((group for group in groups if group in reasons_of_groups), None):
            reasons.setdefault(candidate.tensor, f"joined with another layer: {reasons_of_groups[group]}")
    return reasons
