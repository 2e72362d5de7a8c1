"""Sorts a card's outputs into those that are alternatives to each other, and recommends one of each set."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from hubconv_core.hints import Use
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import TARGETS, bits_in, format_of

# These models are small, and their results are stored and compared, so precision counts for more than size.
_WORTH_8_BITS = (Use.EMBEDDING, Use.TOKEN_EMBEDDING, Use.RERANKING)


def grouped(
    records: Iterable[OutputRecord], key: Callable[[OutputRecord], Hashable]
) -> list[list[OutputRecord]]:
    groups: dict[Hashable, list[OutputRecord]] = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def alternatives(records: Iterable[OutputRecord]) -> list[list[OutputRecord]]:
    """Groups the outputs by model and loader, each group from its largest to its smallest."""
    groups = grouped(records, lambda record: (record.model, record.loader))
    return [sorted(group, key=lambda record: -record.weight_bytes) for group in groups]


def picks_for(loader: str, use: str) -> tuple[str, ...]:
    """Lists the targets to recommend for a model with that use, the best first."""
    picks = LOADERS[loader].picks
    if use in _WORTH_8_BITS:
        return tuple(pick for pick in picks if bits_in(pick) == 8)
    return picks


def recommended(group: Sequence[OutputRecord]) -> OutputRecord:
    """Chooses the loader's pick, or else the smallest output with at least its bits, or else the largest."""
    current = [record for record in group if not record.outdated] or group
    picks = picks_for(group[0].loader, current[0].hints.use)
    formats = {format_of(record.target) for record in current}
    pick = next((pick for pick in picks if format_of(pick) in formats), (picks or (current[0].target,))[0])
    exact = [record for record in current if record.target == pick]
    wide_enough = [
        record for record in current if (TARGETS[record.target].bits or 32) >= (bits_in(pick) or 0)
    ]
    if exact or wide_enough:
        return min(exact or wide_enough, key=lambda record: record.weight_bytes)
    return max(current, key=lambda record: record.weight_bytes)
