"""Finds the formula or the flag that explains what every variant of a model showed."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from hubconv_core.models.blueprint import ALWAYS, Formula
from hubconv_core.models.settings import evaluate
from tools.catalogue.variants import Variant

# Any other factor probably stands for a setting that no variant could change.
_USUAL_FACTORS = {Fraction(1, 2), 1, 2, 3, 4, 6, 8}


class Fitted:
    """Explains a size as a product of settings. A size that is anything else stays unexplained."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._variants = variants

    def size(self, seen: Mapping[int, int]) -> Formula:
        if not seen.get(0):
            return None
        first = self._variants[0].settings
        powers = self._powers(seen)
        factor = Fraction(seen[0]) / math.prod(Fraction(first[key]) ** power for key, power in powers.items())
        above = [key for key, power in powers.items() for _ in range(power)]
        below = [key for key, power in powers.items() for _ in range(-power)]
        if not above or factor not in _USUAL_FACTORS:
            return None
        above = [str(factor.numerator)] * (factor.numerator != 1) + above
        below += [str(factor.denominator)] * (factor.denominator != 1)
        formula = "/".join(["*".join(above), *below])
        for position, size in seen.items():
            if evaluate(formula, self._variants[position].settings.get) not in (size, None):
                return None
        return formula

    def _powers(self, seen: Mapping[int, int]) -> dict[str, int]:
        first = self._variants[0].settings
        powers: dict[str, int] = {}
        for position, size in seen.items():
            variant = self._variants[position]
            if variant.changed is None or size in (0, seen[0]):
                continue
            before = first.get(variant.changed)
            after = variant.settings.get(variant.changed)
            if type(before) is type(after) is int and before > 0 and after > 0 and before != after:
                powers.setdefault(variant.changed, round(math.log(size / seen[0], after / before)))
        return {key: power for key, power in powers.items() if 0 < abs(power) <= 2}

    def condition(self, is_there: Mapping[int, bool]) -> str | None:
        if all(is_there.values()):
            return ALWAYS
        flags = [key for key, value in self._variants[0].settings.items() if isinstance(value, bool)]
        for flag in flags:
            agrees = {self._variants[at].settings.get(flag) is there for at, there in is_there.items()}
            if len(agrees) == 1:
                return flag if agrees == {True} else f"!{flag}"
        return None
