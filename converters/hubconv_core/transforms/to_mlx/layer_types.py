"""Says which layers have which attention, in the keys that mlx-lm reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubconv_core.models.mlx_types import MlxType
from hubconv_core.models.settings import sub_config
from hubconv_core.transforms.to_mlx.refusal import unsupported

_LIST = "layer_types"
_MLP_LIST = "mlp_layer_types"
_FULL = "full_attention"
_SLIDING = "sliding_attention"
# An ordinary chat outgrows a shorter window at once. Mistral's, Gemma 2's and Phi-3's have 2,047 or more.
_SHORTEST_IGNORED_WINDOW = 1024


def with_layer_types(settings: Mapping[str, Any], rules: MlxType, notes: list[str]) -> dict[str, Any]:
    result = dict(settings)
    listed = settings.get(_LIST)
    if listed is None:
        listed = []
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise unsupported(_LIST, listed, "needs a list of names")
    result |= _full_attention_sizes(settings, rules, listed)
    if rules.ignores_window and not (rules.needed_layer_types and _FULL in listed):
        _check_window(settings, listed, notes)
        if rules.needed_layer_types:
            # MLX fails on a list that has no layer of full attention.
            result.pop(_LIST, None)
    elif listed and (lacking := [each for each in rules.needed_layer_types if each not in listed]):
        raise unsupported(_LIST, listed, f"needs a layer of {lacking[0]}")
    if rules.layer_period:
        result[rules.layer_period] = _period(settings, rules.layer_period, listed)
    if rules.dense_layers and isinstance(settings.get(_MLP_LIST), list):
        result[rules.dense_layers] = _leading_dense_layers(settings[_MLP_LIST])
    if listed and rules.layer_type_names:
        result[_LIST] = [rules.layer_type_names.get(each, each) for each in listed]
    return result


def _check_window(settings: Mapping[str, Any], listed: Sequence[str], notes: list[str]) -> None:
    window = settings.get("sliding_window")
    slides = _SLIDING in listed if listed else settings.get("use_sliding_window", True)
    length = settings.get("max_position_embeddings")
    if not slides or not window or not isinstance(window, int):
        return
    if isinstance(length, int) and window >= length:
        return
    if window < _SHORTEST_IGNORED_WINDOW:
        raise unsupported("sliding_window", window, "attends to all earlier tokens")
    notes.append(
        f"MLX does not apply this model's sliding window, so it computes as transformers does only up to "
        f"{window:,} tokens."
    )


def _period(settings: Mapping[str, Any], key: str, listed: Sequence[str]) -> int:
    """Gives the distance between layers of full attention. MLX fails if there is none."""
    if not listed:
        period = settings.get(key)
        count = settings.get("num_hidden_layers")
        if not isinstance(period, int) or period < 1 or (isinstance(count, int) and period > count):
            raise unsupported(key, period, f"needs a layer of {_FULL}")
        return period
    if _FULL not in listed:
        raise unsupported(_LIST, listed, f"needs a layer of {_FULL}")
    period = listed.index(_FULL) + 1
    if any((kind == _FULL) != (number % period == 0) for number, kind in enumerate(listed, 1)):
        raise unsupported(_LIST, listed, f"has {_FULL} at equal distances")
    return period


def _leading_dense_layers(listed: Sequence[object]) -> int:
    count = listed.count("dense")
    if "dense" in listed[count:]:
        raise unsupported(_MLP_LIST, listed, "has dense layers only at the start")
    return count


def _full_attention_sizes(
    settings: Mapping[str, Any], rules: MlxType, listed: Sequence[str]
) -> dict[str, Any]:
    """Reads `per_layer_config`, which transformers 5 saves in place of keys such as `global_head_dim`."""
    if settings.get("per_layer_config") is None:
        return {}
    stated = sub_config(settings, "per_layer_config")
    # The numbers may be padded with zeros.
    by_layer = {number.lstrip("0") or "0": sub_config(stated, number) for number in stated}
    full = [by_layer.pop(str(number), {}) for number, kind in enumerate(listed) if kind == _FULL]
    own = full[0] if full else {}
    if any(by_layer.values()) or any(each != own for each in full) or own.keys() - rules.full_attention_keys:
        raise unsupported("per_layer_config", stated, "cannot give layers such settings of their own")
    return {name: own.get(key, settings.get(key)) for key, name in rules.full_attention_keys.items()}
