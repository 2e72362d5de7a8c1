"""Finishes the config for mlx-vlm, which reads several settings in other places than transformers does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hubconv_core.models.mlx_types import MlxType
from hubconv_core.models.settings import TEXT_CONFIG, setting_at, sub_config, with_setting
from hubconv_core.source.model import Model
from hubconv_core.transforms.to_mlx import rules_for
from hubconv_core.transforms.to_mlx.refusal import unsupported

_SECTION = "mrope_section"
# Of a `text_config`, these describe only the language model, and the top has its own.
_NOT_LIFTED = ("model_type", "architectures", "dtype", "torch_dtype", "_name_or_path")


def for_mlx_vlm(model: Model) -> Model:
    """Follows `for_mlx`, whose rules for the language model's config it relies on."""
    part, *others = model.parts
    rules = rules_for(part)
    if not rules.towers:
        return model
    config = _flattened(part.config) if rules.is_flat else dict(part.config)
    if rules.mrope_section:
        config = _with_mrope_section(config, rules)
    for path, source in rules.other_sources.items():
        if (value := setting_at(config, source)) is not None:
            config = with_setting(config, path, value)
    for path, value in rules.other_fallbacks.items():
        if setting_at(config, path) is None:
            config = with_setting(config, path, value)
    for path, value in rules.other_values.items():
        config = with_setting(config, path, value)
    for path, allowed in rules.other_allowed.items():
        if (value := setting_at(config, path)) not in (None, *allowed):
            raise unsupported(path, value, "ignores that, and computes something else")
    return model.with_parts([replace(part, config=config), *others])


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the language model's settings to the top, as versions of transformers before 4.52 had them."""
    lifted = {key: value for key, value in sub_config(config, TEXT_CONFIG).items() if key not in _NOT_LIFTED}
    return {key: value for key, value in config.items() if key != TEXT_CONFIG} | lifted


def _with_mrope_section(config: dict[str, Any], rules: MlxType) -> dict[str, Any]:
    """Says which rotary frequencies count time, rows and columns, since mlx-vlm fails without that."""
    key = "rope_parameters" if rules.rope == "parameters" else "rope_scaling"
    path = f"{TEXT_CONFIG}.{key}" if TEXT_CONFIG in config else key
    usual = {"type": "default", "rope_type": "default", _SECTION: list(rules.mrope_section)}
    return with_setting(config, path, usual | dict(sub_config(config, path)))
