"""Writes the config that makes MLX build the model that transformers builds, or refuses."""

from collections.abc import Mapping
from typing import Any

from hubconv_core.models.mlx_types import MlxType
from hubconv_core.models.settings import TEXT_CONFIG, TIE_FLAG, evaluate, setting_at, sub_config, with_setting
from hubconv_core.transforms.to_mlx.layer_types import with_layer_types
from hubconv_core.transforms.to_mlx.refusal import unsupported
from hubconv_core.transforms.to_mlx.rope import with_rope

# The first two name code of the repo, which mlx-lm or the tokenizer would ask to run. It does not know the
# new names. The last would make mlx-lm fail.
_LEFT_OUT = ("model_file", "auto_map", "quantize_activations")
_TOWER_CONFIGS = ("vision_config", "audio_config")


def language_settings(config: Mapping[str, Any], rules: MlxType, notes: list[str]) -> dict[str, Any]:
    """Gives the language model's part of the config."""
    settings = dict(sub_config(config, TEXT_CONFIG) or config)
    for key, other in rules.synonyms.items():
        if settings.get(other) is not None:
            settings[key] = settings[other]
    for key, value in rules.defaults.items():
        # A null asks for a derived value, or turns something off.
        if key not in settings or (settings[key] is None and isinstance(value, list | dict | str)):
            settings[key] = value
    for key in rules.null_by_default:
        settings.setdefault(key, None)
    settings = with_rope(settings, rules, notes)
    _derive(settings, rules)
    _check_values(settings, rules)
    return with_layer_types(settings, rules, notes)


def whole_config(
    config: Mapping[str, Any], rules: MlxType, settings: Mapping[str, Any], *, is_tied: bool, has_towers: bool
) -> dict[str, Any]:
    """Puts the language model's settings in their place."""
    own = {**settings, TIE_FLAG: is_tied}
    result = own
    if sub_config(config, TEXT_CONFIG):
        lifted = {key: own[key] for key in (TIE_FLAG, *rules.lifted) if key in own}
        result = {**config, **lifted, TEXT_CONFIG: own}
    for path, defaults in rules.other_defaults.items():
        result = _with_defaults(result, path, defaults)
    result["model_type"] = rules.read_as or config["model_type"]
    # With the config of a tower that is not there, apps would choose mlx-vlm, and that would fail.
    left_out = _LEFT_OUT if has_towers else (*_LEFT_OUT, *_TOWER_CONFIGS)
    return {key: value for key, value in result.items() if key not in left_out}


def _with_defaults(config: Mapping[str, Any], path: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(config)
    for key, value in defaults.items():
        if key not in sub_config(config, path):
            result = with_setting(result, f"{path}.{key}" if path else key, value)
    return result


def _derive(settings: dict[str, Any], rules: MlxType) -> None:
    for key, formula in {**rules.derived, **rules.computed}.items():
        value = settings.get(formula) if formula.isidentifier() else evaluate(formula, settings.get)
        if value is None:
            continue
        if settings.get(key) is None:
            settings[key] = value
        elif key in rules.computed and settings[key] != value:
            raise unsupported(key, settings[key], f"takes {formula}, which is {str(value)[:50]}")


def _check_values(settings: Mapping[str, Any], rules: MlxType) -> None:
    for key, allowed in rules.allowed.items():
        value = settings.get(key)
        items = value if isinstance(value, list) else [value]
        if any(item is not None and item not in allowed for item in items):
            raise unsupported(key, value, "ignores that, and computes something else")
    for key, least in rules.at_least.items():
        if isinstance(settings.get(key), int) and settings[key] < least:
            raise unsupported(key, settings[key], f"computes as transformers does only from {least} on")
    for path in rules.never_null:
        if setting_at(settings, path) is None:
            raise unsupported(path, None, "needs a value")
