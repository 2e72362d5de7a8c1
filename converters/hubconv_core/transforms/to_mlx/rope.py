"""Writes the rotary settings where mlx-lm reads them. It takes a default for any that it does not find.

The rules follow modeling_rope_utils.py of transformers 5.27, and models/rope_utils.py of mlx-lm 0.32.2.
"""

import math
from collections.abc import Mapping
from typing import Any

from hubconv_core.models.mlx_types import MlxType
from hubconv_core.models.settings import sub_config
from hubconv_core.transforms.to_mlx.refusal import unsupported

_PARAMETERS = "rope_parameters"
_SCALING = "rope_scaling"
_THETA = "rope_theta"
_SHARE = "partial_rotary_factor"
_FIRST_LENGTH = "original_max_position_embeddings"
_UNSCALED = "default"
_LAYER_TYPES = ("full_attention", "sliding_attention")
_NEEDED = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "alpha": ("factor",),
    "llama3": ("factor",),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
}


def with_rope(settings: Mapping[str, Any], rules: MlxType, notes: list[str]) -> dict[str, Any]:
    result = dict(settings)
    if rules.rope == "none":
        return result
    if rules.rope == "by_layer":
        for layer_type in _LAYER_TYPES:
            _check_scaling(
                _complete(sub_config(settings, f"{_PARAMETERS}.{layer_type}"), settings),
                rules,
                settings,
                notes,
            )
        return result
    rope = _complete(_stated(settings), settings)
    _check_scaling(rope, rules, settings, notes)
    result[_THETA] = rope[_THETA]
    scaling = {key: value for key, value in rope.items() if key not in (_THETA, _SHARE)}
    says_nothing = rope["type"] == _UNSCALED and not any(key.startswith("mrope") for key in scaling)
    result[_SCALING] = (dict(rules.neutral_rope_scaling) or None) if says_nothing else scaling
    result |= _rotated_share(rope, rules, settings)
    if _is_by_layer(settings):
        result |= _sliding_theta(settings, rules, rope[_THETA])
    elif rules.rope == "parameters" or _PARAMETERS in settings:
        result[_PARAMETERS] = rope
    return result


def _is_by_layer(settings: Mapping[str, Any]) -> bool:
    return any(layer_type in sub_config(settings, _PARAMETERS) for layer_type in _LAYER_TYPES)


def _stated(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives the settings of the layers of full attention, from the older key or the newer."""
    if _is_by_layer(settings):
        return {**sub_config(settings, f"{_PARAMETERS}.full_attention"), **sub_config(settings, _SCALING)}
    return sub_config(settings, _SCALING) or sub_config(settings, _PARAMETERS)


def _complete(stated: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds what transformers takes from the rest of the config."""
    rope = {key: value for key, value in stated.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", _UNSCALED))
    # Phi-3's first configs have another word for it.
    kind = "longrope" if kind == "su" else kind
    # transformers looks at one of these keys first, and mlx-lm at the other.
    rope["rope_type"] = rope["type"] = kind
    rope.setdefault(_THETA, settings.get(_THETA))
    if settings.get(_SHARE) is not None:
        rope.setdefault(_SHARE, settings[_SHARE])
    if kind in ("llama3", "yarn", "longrope"):
        length = settings.get(_FIRST_LENGTH) or rope.get(_FIRST_LENGTH)
        rope[_FIRST_LENGTH] = length or settings.get("max_position_embeddings")
    for key in (_THETA, _SHARE, _FIRST_LENGTH, "factor", "attention_factor"):
        if key in rope and not _is_positive(rope[key]):
            raise unsupported(key, rope[key], "needs a positive number")
    return rope


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < 1e30


def _check_scaling(
    rope: Mapping[str, Any], rules: MlxType, settings: Mapping[str, Any], notes: list[str]
) -> None:
    # Hunyuan calls it dynamic when it raises the base once, by `alpha`.
    kind = "alpha" if rope["type"] == "dynamic" and rope.get("alpha") else rope["type"]
    if kind == _UNSCALED:
        return
    if kind not in rules.rope_types:
        known = (
            f"applies only {', '.join(rules.rope_types)}" if rules.rope_types else "applies no RoPE scaling"
        )
        raise unsupported("rope_type", kind, known)
    for key in _NEEDED.get(kind, ()):
        if key not in rope:
            raise unsupported("rope_type", kind, f"needs a {key} with it")
    if kind == "yarn":
        _check_attention_factor(rope, *_yarn_factors(rope))
        if rope.get("truncate") is False:
            notes.append("MLX rounds the ends of YaRN's ramp, so a few rotary frequencies differ a little.")
    if kind == "longrope":
        first_length = rope[_FIRST_LENGTH]
        length = settings.get("max_position_embeddings")
        ratio = length / first_length if length and _is_positive(length) else 1
        factors = (_longrope_factor(each, first_length) for each in (rope.get("factor", ratio), ratio))
        _check_attention_factor(rope, *factors)
        if rope["short_factor"] != rope["long_factor"]:
            notes.append(
                f"MLX applies LongRoPE's long factors at every length, and transformers only beyond "
                f"{first_length:,} tokens. Shorter texts get other logits."
            )


def _yarn_factors(rope: Mapping[str, Any]) -> tuple[float, float]:
    """Gives what transformers multiplies the queries and keys by unless it is stated, and what MLX does."""

    def magnitude(weight: object) -> float:
        if not isinstance(weight, int | float) or not 0 <= weight < 1e30:
            raise unsupported("mscale", weight, "needs a number that is not negative")
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    in_mlx = magnitude(rope.get("mscale", 1)) / magnitude(rope.get("mscale_all_dim", 0))
    return (in_mlx if rope.get("mscale") and rope.get("mscale_all_dim") else magnitude(1)), in_mlx


def _longrope_factor(ratio: float, first_length: float) -> float:
    return math.sqrt(1 + math.log(max(ratio, 1)) / math.log(max(first_length, 2)))


def _check_attention_factor(rope: Mapping[str, Any], implied: float, in_mlx: float) -> None:
    factor = rope.get("attention_factor", implied)
    if not math.isclose(factor, in_mlx, rel_tol=1e-3):
        raise unsupported("attention_factor", factor, f"takes {in_mlx:.4g}")


def _rotated_share(rope: Mapping[str, Any], rules: MlxType, settings: Mapping[str, Any]) -> dict[str, Any]:
    share = rope.get(_SHARE, 1.0)
    if rules.rotary_dims:
        head_dim = settings.get("head_dim")
        if (_SHARE not in rope and settings.get(rules.rotary_dims)) or not isinstance(head_dim, int):
            return {}
        return {rules.rotary_dims: int(head_dim * share)}
    if _SHARE in rules.defaults:
        return {_SHARE: share}
    if share != 1:
        raise unsupported(_SHARE, share, "rotates every dimension")
    return {}


def _sliding_theta(settings: Mapping[str, Any], rules: MlxType, full_theta: float) -> dict[str, Any]:
    stated = sub_config(settings, f"{_PARAMETERS}.sliding_attention")
    rope = _complete(stated, {**settings, _THETA: settings.get(rules.local_theta or _THETA)})
    if rope["type"] != _UNSCALED:
        raise unsupported("rope_type", rope["type"], "scales only the layers of full attention")
    if rules.local_theta:
        return {rules.local_theta: rope[_THETA]}
    if rope[_THETA] != full_theta:
        raise unsupported(f"the sliding layers' {_THETA}", rope[_THETA], "has one base for all layers")
    return {}
