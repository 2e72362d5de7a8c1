"""What `--exclude` takes with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hubconv_core.globs import Globs
from hubconv_core.source.model import Model, Part
from hubconv_core.transforms.markers import with_marker_tensors
from hubconv_core.transforms.scaled_layers import tensors_beside

# Each try runs all the transforms again.
_MAX_TRIED_ALONE = 8


def matched_names(part: Part, patterns: Sequence[str]) -> set[str]:
    if not patterns:
        return set()
    globs = Globs(patterns)
    return {name for name in part.checkpoint.tensors if globs.match(name, part.match.prefix)}


def excluded_names(part: Part, patterns: Sequence[str]) -> set[str]:
    """Gives the names that the patterns match, and those of the scales and markers of such weights."""
    matched = matched_names(part, patterns)
    tensors = part.checkpoint.tensors
    return matched | {each.name for name in matched for each in tensors_beside(name, tensors).values()}


def unmatched_patterns(model: Model, patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(each for each in patterns if not any(matched_names(part, [each]) for part in model.parts))


def choices_to_drop(patterns: set[str]) -> Iterator[set[str]]:
    """Yields none of the patterns, then each alone, and then all, since dropping too much is refused too."""
    yield set()
    if 1 < len(patterns) <= _MAX_TRIED_ALONE:
        yield from ({pattern} for pattern in sorted(patterns))
    if patterns:
        yield patterns


def without_orphans(part: Part, patterns: Sequence[str]) -> Part:
    """Drops the scales and markers that would be left behind when a writer leaves out their weights."""
    if not any(tensors_beside(name, part.checkpoint.tensors) for name in matched_names(part, patterns)):
        return part
    part = replace(part, checkpoint=with_marker_tensors(part.checkpoint))
    return _without(part, excluded_names(part, patterns) - matched_names(part, patterns))


def without_excluded(model: Model, patterns: Sequence[str]) -> Model:
    """Drops the excluded tensors of each primary part, as if the source had never had them."""
    parts = []
    for part in model.parts:
        if part.primary:
            part = without_orphans(part, patterns)
            part = _without(part, matched_names(part, patterns) - _needed_scales(part, patterns))
        parts.append(part)
    return model.with_parts(parts)


def _needed_scales(part: Part, patterns: Sequence[str]) -> set[str]:
    """Names the scales and markers of the weights that stay, which would be misread without them."""
    tensors = part.checkpoint.tensors
    staying = tensors.keys() - matched_names(part, patterns)
    return {each.name for name in staying for each in tensors_beside(name, tensors).values()}


def _without(part: Part, names: set[str]) -> Part:
    if not names:
        return part
    return part.with_tensors(
        {name: each for name, each in part.checkpoint.tensors.items() if name not in names}
    )
