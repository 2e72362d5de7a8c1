"""Makes an MLX source's config.json say to transformers what it says to MLX."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hubconv_core.globs import Globs
from hubconv_core.models.catalogue import catalogued
from hubconv_core.models.mlx_types import MlxType, mlx_model_types, mlx_type
from hubconv_core.models.placement import class_in
from hubconv_core.models.settings import TEXT_CONFIG, TIE_FLAG, sub_config, with_setting
from hubconv_core.source.model import Part


def with_own_type(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Restores a `model_type` that MLX knows under another name. The class tells which it was."""
    if sub_config(config, TEXT_CONFIG):
        return config
    for name in mlx_model_types():
        blueprint = catalogued(name) if mlx_type(name).read_as == config["model_type"] else None
        if blueprint and class_in(config) in blueprint.classes:
            return {**config, "model_type": name}
    return config


def without_dropped_modules(part: Part, rules: MlxType) -> Part:
    """Turns off each optional module that MLX has no place for, such as SigLIP's pooling head."""
    dropped = Globs(rules.dropped)
    missing = set(filter(dropped.match, part.differences.missing))
    if not missing or not part.placement:
        return part
    config = part.config
    for placed in part.placement.sections:
        for group in placed.section.groups:
            is_optional = placed.blueprint.defaults.get(str(group.when)) is True
            if is_optional and missing.issuperset(placed.prefix + name for name in group.names):
                config = with_setting(config, str(group.when), value=False)
    return replace(part, config=config)


def with_tied_head(part: Part, rules: MlxType) -> Part:
    """Says that the head is the embedding, if MLX saved none and transformers would look for one."""
    stated = (sub_config(part.config, TEXT_CONFIG) or part.config).get(TIE_FLAG)
    is_untied_in_mlx = rules.ties == "never" or (rules.ties == "by_config" and stated is False)
    if is_untied_in_mlx or not part.differences.missing:
        return part
    config = {**part.config, TIE_FLAG: True}
    if sub_config(config, TEXT_CONFIG):
        config = with_setting(config, f"{TEXT_CONFIG}.{TIE_FLAG}", value=True)
    tied = replace(part, config=config)
    return tied if len(tied.differences.missing) < len(part.differences.missing) else part
