"""What mlx-lm and mlx-vlm build for each model type. The data is in the TOML files of `mlx/`.

A table there is named for a `model_type` of transformers, or starts with `_` if it is only extended. An entry
adds to the lists of those that it `extends`, with its own items first, and replaces their other values. Its
tables replace theirs key by key.
"""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from hubconv_core.models.entry import Entry
from hubconv_core.models.settings import setting_at

_FOLDER = Path(__file__).with_name("mlx")
_TYPE_HEADING = re.compile(r"^\[([a-z][\w-]*)\]", re.MULTILINE)

Pairs = tuple[tuple[str, str], ...]


class Experts(Entry):
    """A layer's experts, which MLX stacks to [experts, out, in] for each kind of matrix."""

    # The module that holds them in transformers, and the one in MLX.
    module: str
    stacked_module: str
    # The gate, up and down matrices, in transformers and in MLX. Experts without a gate have "" for it.
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # How transformers saves them. `fused` is [experts, out, in] with the gate first, `transposed` is
    # [experts, in, out], and `interleaved` is transposed with the gate and up in alternate columns.
    saved: Literal["one_by_one", "fused", "transposed", "interleaved"] = "one_by_one"


class Cut(Entry):
    """A Linear layer whose rows MLX holds as several layers."""

    module: str
    pieces: tuple[str, ...]
    # The config's keys for the rows of each piece. Without them, the pieces are equal.
    sizes: tuple[str, ...] = ()
    # The config's key for a number of heads. Each head is cut by itself, and a piece is [heads, rows, in].
    heads: str = ""


class Variant(Entry):
    """Another entry, which applies if the config has this value under this dotted key."""

    key: str
    value: Any
    use: str


class MlxType(Entry):
    """The rules for one type. Those for tensors apply in the order of their fields."""

    extends: tuple[str, ...] = ()
    variants: tuple[Variant, ...] = ()
    # The `model_type` under which MLX knows it, if that is another.
    read_as: str = ""

    # Globs, on the source's names, for tensors that MLX has no place for.
    dropped: tuple[str, ...] = ()
    # Modules that the last `num_kv_shared_layers` layers may have, and do not use.
    dropped_where_kv_is_shared: tuple[str, ...] = ()
    # The start of a name in transformers, and in MLX. The first that matches applies, in either direction.
    prefixes: Pairs = ()
    # Words within a name as transformers also reads them, and as it saves them.
    other_spellings: Pairs = ()
    experts: Experts | None = None
    cuts: tuple[Cut, ...] = ()
    # Words within a name in transformers, and in MLX.
    renames: Pairs = ()

    # All names and globs from here on are MLX's.
    # The order in which MLX takes the axes of transformers' tensor.
    axes: Mapping[str, tuple[int, ...]] = {}
    # Norms that transformers adds 1 to as it computes, and that MLX stores with the 1.
    plus_one: tuple[str, ...] = ()
    embedding: str
    head: str
    # Whether MLX takes the embedding for the head. With `twice` it always does, but reads the head's scales
    # from the file, so a quantized model needs a copy of the embedding as its head.
    ties: Literal["by_config", "always", "twice", "never"] = "by_config"

    # What feeds pictures or sound to the language model. It is never quantized, and only mlx-vlm runs it.
    towers: tuple[str, ...] = ()
    # Matrices that are no layer that MLX can quantize.
    unquantized: tuple[str, ...] = ()
    # The model's `quant_predicate` gives these 8 bits, and its `cast_predicate` leaves those their dtype.
    eight_bits: tuple[str, ...] = ()
    never_cast: tuple[str, ...] = ()

    # The rules from here on are for the language model's config, and apply in the order of their fields.
    # A key, and another under which transformers takes it.
    synonyms: Mapping[str, str] = {}
    # What transformers assumes for an absent key. MLX would fail, or assume something else.
    defaults: Mapping[str, Any] = {}
    null_by_default: tuple[str, ...] = ()
    # Where MLX reads the rotary settings: in `rope_theta` and `rope_scaling`, in `rope_parameters`, or there
    # for each type of layer.
    rope: Literal["flat", "parameters", "by_layer", "none"] = "flat"
    # The kinds of scaling that it applies.
    rope_types: tuple[str, ...] = ()
    # The `rope_scaling` that changes nothing, for a model that cannot do without one.
    neutral_rope_scaling: Mapping[str, Any] = {}
    # The key for the base of the sliding layers, if they can have their own.
    local_theta: str = ""
    # The key for the number of rotated dimensions, if MLX reads that and not the share.
    rotary_dims: str = ""
    # A formula or another key, for a key that is absent or null.
    derived: Mapping[str, str] = {}
    # The same, for a size that MLX works out itself. Another value is refused.
    computed: Mapping[str, str] = {}
    # The values, beside null, with which MLX computes as transformers does. Any other is refused,
    # also as an item of a list.
    allowed: Mapping[str, tuple[Any, ...]] = {}
    # The least value for which it does.
    at_least: Mapping[str, int] = {}
    # Keys that MLX fails without.
    never_null: tuple[str, ...] = ()
    # The key for the distance between layers of full attention, if MLX reads that and not `layer_types`.
    layer_period: str = ""
    # The key for the number of dense layers at the start, if MLX reads that and not `mlp_layer_types`.
    dense_layers: str = ""
    # The `layer_types` of which MLX needs at least one each, and its own words for them.
    needed_layer_types: tuple[str, ...] = ()
    layer_type_names: Mapping[str, str] = {}
    # MLX's keys for the sizes that `per_layer_config` gives the layers of full attention.
    full_attention_keys: Mapping[str, str] = {}
    # Whether transformers applies `sliding_window` and MLX does not.
    ignores_window: bool = False
    # Keys that MLX reads from the top of a config with a `text_config`.
    lifted: tuple[str, ...] = ()
    # The defaults of other parts of the config, by their dotted path. "" is the top.
    other_defaults: Mapping[str, Mapping[str, Any]] = {}

    # The rules from here on are for mlx-vlm. Their keys are dotted paths from the top of the config.
    # Whether it reads the language model's settings from the top, and never from `text_config`.
    is_flat: bool = False
    # What transformers assumes for the rotary frequencies that count time, rows and columns.
    mrope_section: tuple[int, ...] = ()
    # A key, and the one where transformers reads that setting.
    other_sources: Mapping[str, str] = {}
    # Values for keys that are absent or null, and values that replace any other.
    other_fallbacks: Mapping[str, Any] = {}
    other_values: Mapping[str, Any] = {}
    # As `allowed`.
    other_allowed: Mapping[str, tuple[Any, ...]] = {}


@cache
def mlx_model_types() -> tuple[str, ...]:
    """Lists the known types without parsing the files, since every conversion asks."""
    return tuple(sorted(name for text in _texts() for name in _TYPE_HEADING.findall(text)))


def mlx_type_of(config: Mapping[str, Any]) -> MlxType | None:
    """Gives the rules for the model that a config of transformers describes, if they are known."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in mlx_model_types():
        return None
    rules = mlx_type(name)
    for variant in rules.variants:
        if setting_at(config, variant.key) == variant.value:
            return mlx_type(variant.use)
    return rules


@cache
def mlx_type(name: str) -> MlxType:
    return MlxType.model_validate(_with_ancestors(name))


def _with_ancestors(name: str) -> dict[str, Any]:
    own = _tables()[name]
    merged: dict[str, Any] = {}
    for table in (*map(_with_ancestors, own.get("extends", ())), own):
        for key, value in table.items():
            if isinstance(value, list):
                merged[key] = value + [each for each in merged.get(key, []) if each not in value]
            elif isinstance(value, dict):
                merged[key] = merged.get(key, {}) | value
            else:
                merged[key] = value
    return merged


@cache
def _tables() -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, Any]] = {}
    for text in _texts():
        tables |= tomllib.loads(text)
    return tables


def _texts() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.toml"))]
