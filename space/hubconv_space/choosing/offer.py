"""The formats on offer for one model and one app: a recommendation, its neighbours, and the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from hubconv.job.results import TargetGroup, TargetSummary
from hubconv_core.errors import some_of
from hubconv_core.tables.ladder import LADDER
from hubconv_core.tables.targets import TARGETS, format_of
from hubconv_core.units import counted
from hubconv_space.apps import App, format_title, quality_of
from hubconv_space.wording import sentence_of

_NEIGHBOURS = 3


@dataclass(frozen=True, kw_only=True)
class Row:
    target: str
    bits: int | None
    quality: str
    # None if only a plan with the visitor's options can tell.
    size: int | None
    is_estimated: bool = False
    remark: str = ""
    exceeds_memory: bool = False

    @property
    def title(self) -> str:
        return format_title(self.target)


@dataclass(frozen=True)
class Offer:
    recommended: Row
    neighbours: list[Row]
    others: list[Row]
    # Why each of the app's further formats is not on offer, by their titles.
    refusals: dict[str, str]
    # The bytes that the weights may take, if the visitor has named their memory.
    room: int | None

    @property
    def targets(self) -> list[str]:
        return [row.target for row in (self.recommended, *self.neighbours, *self.others)]


def usable_targets(group: TargetGroup, filled_in: Collection[str]) -> list[TargetSummary]:
    """Lists the targets that work, and those that ask for an option which the visitor has filled in."""
    return [
        target
        for target in group.targets
        if target.reason is None or any(setting.option in filled_in for setting in target.reason.settings)
    ]


def reasons_against(targets: Iterable[TargetSummary]) -> dict[str, str]:
    """Gives each reason once, under the titles of the formats that it rules out."""
    titles = defaultdict(list)
    for target in targets:
        if target.reason:
            titles[sentence_of(target.reason)].append(format_title(target.target))
    return {_listed(names): reason for reason, names in titles.items()}


def offer_for(app: App, group: TargetGroup, filled_in: Collection[str], memory: int | None) -> Offer:
    """Makes the offer from a group that has a usable target."""
    room = int(memory * app.memory_share) if memory and app.memory else None
    usable = usable_targets(group, filled_in)
    rows = {target.target: _row(app, target, room) for target in usable}
    usual = [name for name in app.usual if name in rows]
    best = _recommend(rows, usual, group.pick, room)
    near = _neighbours(best, usual)
    others = [row for name, row in rows.items() if name not in (best, *near)]
    others.sort(key=lambda row: (-(row.bits or 0), -(row.size or 0)))
    if group.ladder:
        types = counted(len(group.ladder.targets), "type")
        remark = "The set that publishers usually offer"
        others.insert(
            0, Row(target=LADDER.name, bits=None, quality=types, size=group.ladder.bytes, remark=remark)
        )
    refusals = reasons_against(target for target in group.targets if target not in usable)
    return Offer(rows[best], [rows[name] for name in near], others, refusals, room)


def _row(app: App, target: TargetSummary, room: int | None) -> Row:
    return Row(
        target=target.target,
        bits=TARGETS[target.target].bits,
        quality=quality_of(target.target),
        size=target.bytes,
        is_estimated=target.estimated,
        remark=app.needs.get(format_of(target.target), ""),
        exceeds_memory=room is not None and (target.bytes or 0) > room,
    )


def _recommend(rows: Mapping[str, Row], usual: list[str], pick: str | None, room: int | None) -> str:
    """Chooses the loader's own pick, or with a known memory, the best of the usual formats that fits."""
    if pick is None or pick not in rows:
        pick = next(iter(usual or rows))
    if room is None:
        return pick
    # A pick of 8 bits or more loses next to nothing, and those before it were passed over for a reason.
    if (rows[pick].bits or 8) >= 8:
        usual = [pick, *(name for name in usual if (rows[name].bits or 8) < 8)]
    sized = [name for name in usual if rows[name].size]
    fitting = [name for name in sized if not rows[name].exceeds_memory]
    if fitting:
        return fitting[0]
    return min(sized, key=lambda name: rows[name].size or 0, default=pick)


def _neighbours(best: str, usual: list[str]) -> list[str]:
    """Chooses the best of all, and those that are closest to the recommended one on either side."""
    position = usual.index(best) if best in usual else 0
    others = [name for name in usual if name != best]
    others.sort(key=lambda name: (name != usual[0], abs(usual.index(name) - position)))
    return sorted(others[:_NEIGHBOURS], key=usual.index)


def _listed(titles: list[str]) -> str:
    # A fourth title is no longer than "and 1 more".
    return some_of(titles, 4 if len(titles) == 4 else 3)
