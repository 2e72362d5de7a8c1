"""A config.json with one setting changed, added or left out at a time."""

import re
from collections.abc import Iterator
from typing import Any

_IRRELEVANT = re.compile(
    r"token_id|drop|initializer|use_cache|transformers_version|dtype|architectures|model_type|vocab_size$"
    r"|router_aux|output_router|jitter|summary_|_config$|^_|bidirectional"
)
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
# People paste these into any config, whether or not its model reads them.
_ADDED = (
    ("head_dim", 32),
    ("sliding_window", 4),
    ("partial_rotary_factor", 0.5),
    ("rope_scaling", {"type": "linear", "factor": 4.0}),
    ("rope_scaling", _YARN),
    ("attention_bias", True),
)


def changed_configs(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each config with a description of its change. Of a multimodal model, only the text's changes."""
    is_nested = "text_config" in config
    for change, settings in _changed(config["text_config"] if is_nested else config):
        yield change, config | {"text_config": settings} if is_nested else settings


def _changed(settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in settings.items():
        if _IRRELEVANT.search(key):
            continue
        yield f"no {key}", {name: each for name, each in settings.items() if name != key}
        for other in _other_values(key, value):
            yield f"{key} = {other}", settings | {key: other}
    for key, value in _ADDED:
        if key not in settings:
            yield f"{key} = {value}", settings | {key: value}


def _other_values(key: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if value is None:
        return [4, True]
    if isinstance(value, int):
        return [2 * value if value < 2000 else 8]
    if isinstance(value, float):
        return [0.001 if "eps" in key else value / 3, None]
    if isinstance(value, str):
        return ["relu"] if "act" in key else []
    if isinstance(value, list):
        return [value[::-1], value[-1:] * len(value), value[:1] * len(value)] if value else [[0]]
    return [value | {inner: other} for inner, each in value.items() for other in _other_values(inner, each)]
