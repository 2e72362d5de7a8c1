"""`gguf:ladder`: the GGUF types that publishers usually offer. It stands for targets, and is none itself."""

from collections.abc import Iterable

from hubconv_core.tables.containers import Container
from hubconv_core.tables.fit import STANDARD_MIXES
from hubconv_core.tables.targets import TARGETS, Target

LADDER = Target("gguf:ladder", "The usual published set of GGUF types, from one read", Container.GGUF)

# From the largest to the smallest.
_TYPES = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_1", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl", "iq4_xs"),
    *(
        "q3_k_l",
        "q3_k_m",
        "iq3_m",
        "q3_k_s",
        "iq3_xs",
        "iq3_xxs",
        "q2_k",
        "iq2_m",
        "iq2_s",
        "iq2_xs",
        "iq2_xxs",
    ),
)
RUNGS = [TARGETS[f"gguf:{name}"] for name in _TYPES]
NEED_IMATRIX = frozenset(
    f"gguf:{name}" for name in ("iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs")
)


def targets_among(names: Iterable[str]) -> list[Target]:
    """Gives each target that these names could lead to, once. A fitted format counts as its widest mix."""
    standing_for = {LADDER.name: RUNGS} | {format: mixes[:1] for format, mixes in STANDARD_MIXES.items()}
    listed = (standing_for.get(name) or [TARGETS[name]] for name in names)
    return list(dict.fromkeys(target for targets in listed for target in targets))
