"""`--fit`: how a size is written, the formats that it serves, and the types that it chooses among."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase
from hubconv_core.tables.containers import Container
from hubconv_core.tables.schemes import GGUF_SCHEMES, MLX_SCHEMES, Scheme
from hubconv_core.tables.spelling import quoted
from hubconv_core.tables.targets import TARGETS, Target

MAX_SIZES = 32
_BUDGET = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) *(?:(bpw|bits?)|([kmgt])(i?)b?|b?)")
# A bare number below this was surely meant as gigabytes, or as bits.
_LEAST_BYTES = 1000
_MOST_BITS = 32

# Roughly the bits for each weight that they come to in a model of some billions.
_GGUF_MIXES = {
    **{"q8_0": 8.5, "q6_k": 6.6, "q5_k_m": 5.7, "q5_k_s": 5.6, "q4_k_m": 4.9, "q4_k_s": 4.7, "iq4_xs": 4.4},
    **{"q3_k_l": 4.3, "q3_k_m": 4.0, "iq3_m": 3.8, "q3_k_s": 3.6, "iq3_xs": 3.5, "iq3_xxs": 3.3},
    **{"q2_k": 3.1, "iq2_m": 2.9, "iq2_s": 2.7, "iq2_xs": 2.6, "iq2_xxs": 2.4},
}
USUAL_BITS: dict[Target, float] = {
    **{TARGETS[f"gguf:{name}"]: bits for name, bits in _GGUF_MIXES.items()},
    **{TARGETS[scheme.name]: bits + 0.5 for bits, scheme in reversed(MLX_SCHEMES.items())},
}
# The standard mixes of each format that can be fitted. The first has 8 bits, and every loader reads it.
STANDARD_MIXES = {format: [mix for mix in USUAL_BITS if mix.format == format] for format in ("gguf", "mlx")}
# What a format's bare name means beside `--fit`. Each stands for a target of each size, and is none itself.
FITTED = {
    "gguf": Target("gguf", "GGUF of a given size", Container.GGUF),
    "mlx": Target("mlx", "MLX of a given size", Container.SAFETENSORS),
}
_FOR_LONG_BLOCKS = (
    *("Q8_0", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "IQ3_S", "IQ3_XXS"),
    *("Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
)
_FOR_SHORT_BLOCKS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")


def gguf_schemes_for(columns: int) -> list[Scheme]:
    """Lists the types worth trying for rows of that length. Blocks of 32 are never the best if 256 fit."""
    for names in (_FOR_LONG_BLOCKS, _FOR_SHORT_BLOCKS):
        schemes = [GGUF_SCHEMES[name] for name in names]
        if not any(columns % scheme.block for scheme in schemes):
            return schemes
    return []


@dataclass(frozen=True)
class Budget:
    """One value of `--fit`."""

    # Its usual spelling, such as `12GB` or `4.5bpw`.
    name: str
    amount: Decimal
    # If set, the amount is in bits for each weight, and does not count the header. If not, it is in bytes.
    is_per_weight: bool = False

    @classmethod
    def parse(cls, text: str) -> "Budget":
        found = _BUDGET.fullmatch(text.strip().lower())
        if not found or not Decimal(found[1]):
            raise _no_size(text)
        number = Decimal(found[1])
        digits = f"{number.normalize():f}"
        if found[2]:
            if number > _MOST_BITS:
                raise _no_size(text)
            return cls(f"{digits}bpw", number, is_per_weight=True)
        if found[3]:
            unit = (1024 if found[4] else 1000) ** ("kmgt".index(found[3]) + 1)
            return cls(f"{digits}{found[3].upper()}{found[4]}B", number * unit)
        if number < _LEAST_BYTES:
            raise _no_size(text)
        return cls(f"{digits}B", number)

    def bytes_for(self, weights: int) -> int:
        return int(self.amount * weights / 8 if self.is_per_weight else self.amount)


def tidy_sizes(entries: Iterable[str]) -> tuple[str, ...]:
    """Gives each size once, in its usual spelling. An entry may list several, with commas."""
    texts = [text for entry in entries for text in re.split(r"[,\n]", entry) if text.strip()]
    names: dict[tuple[Decimal, bool], str] = {}
    for budget in map(Budget.parse, texts or [""]):
        names.setdefault((budget.amount, budget.is_per_weight), budget.name)
    if len(names) > MAX_SIZES:
        raise UsageError(Phrase("--fit lists over {} sizes.", MAX_SIZES), "Give fewer.")
    return tuple(names.values())


def _no_size(text: str) -> UsageError:
    return UsageError(
        Phrase("--fit takes a size with its unit, and not {}.", quoted(text)),
        "Write one such as 12GB, 7.5GiB or 4.5bpw. A comma separates two sizes.",
    )
