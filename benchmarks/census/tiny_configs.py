"""Shrinks the default config of any transformers model type, and keeps every kind of layer that it has."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.census.special_configs import ARGUMENTS, SETTINGS
from hubconv_core.models.blueprint import numbers_in

Config = dict[str, Any]

MAX_PARAMETERS = 40_000_000
VOCABULARY = 160
# The first of these tasks that a type has gives the class that stands for it.
_MAIN_TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "TEXT_TO_WAVEFORM",
)
DEPTH = re.compile(r"(?!.*(feat_extract|shared|window))(\w*_)?(n_|num_)?(hidden_)?(layers?|depth|blocks)")
# The first expression that matches a key gives the most that its value may be.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r".*(per_tok(en)?|top_?k|moe_k|n_shared_experts|topk_group|n_group)": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r".*(experts|expert_num)": 4,
    r"qk_head_dim": 32,
    r".*(head_dim|d_head|dim_head|d_kv|head_size|kv_channels|rotary_dim)": 16,
    r".*(key_value|kv|key)_heads": 2,
    r".*(heads?|attention_num_groups)": 4,
    r".*(intermediate|ffn|d_ff|mlp_dim|inner|linear_units|feed_?forward|ff_dim).*": 128,
    r".*lora_rank": 32,
    r".*(hidden|embed|emb_|width|channels|d_model|n_embd|_dim|proj|filters).*|dim": 64,
    r".*(codebook_size|output_size).*": 64,
}
_WIDTHS = re.compile("hidden_sizes|conv_dim|tdnn_dim")
_TOKEN_ID = re.compile(r".*(token|pad|mask|eos|bos|unk|blank).*_(id|index)")


def classes_of(model_type: str) -> list[str]:
    """Lists the classes that the auto classes load the type with, the most typical first."""
    tasks = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _MAIN_TASKS]
    tasks += ["MODEL_MAPPING_NAMES", *_auto_mappings()]
    names: list[str] = []
    for task in tasks:
        found = getattr(modeling_auto, task).get(model_type, ())
        names += [found] if isinstance(found, str) else found
    return list(dict.fromkeys(names))


def model_types() -> list[str]:
    return sorted({name for task in _auto_mappings() for name in getattr(modeling_auto, task)})


def _auto_mappings() -> list[str]:
    return [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]


def default_config(model_type: str) -> Config:
    return _with_settings(_librarys_config(model_type))


def full_size_configs(model_type: str) -> list[Config]:
    """Gives the default config with few experts, and the library's own if the default differs from it."""
    configs = [narrowed(default_config(model_type), only="experts")]
    own = _librarys_config(model_type)
    has_experts = "experts" in str(own)
    return configs if has_experts or own == default_config(model_type) else [*configs, own]


def _librarys_config(model_type: str) -> Config:
    arguments = copy.deepcopy(ARGUMENTS.get(model_type, {}))
    return transformers.AutoConfig.for_model(model_type, **arguments).to_dict()


def _with_settings(config: Config) -> Config:
    result = {
        key: _with_settings(value) if isinstance(value, dict) else value for key, value in config.items()
    }
    return result | SETTINGS.get(config.get("model_type", ""), {})


def new_model(class_name: str, config: Config, device: str = "meta") -> transformers.PreTrainedModel:
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    with torch.device(device):
        return getattr(transformers, class_name)._from_config(settings).eval()


def tiny_configs(model_type: str) -> Iterator[Config]:
    """Yields the configs that build a small model, the smallest first."""
    class_name = classes_of(model_type)[0]
    default = default_config(model_type)
    for narrow in (narrowed(default), narrowed(default, only="vocab|experts|intermediate"), default):
        deep = _built(class_name, narrow)
        for depth in (2, 4, 8):
            config = shallower(narrow, depth)
            model = _built(class_name, config)
            if model and (not deep or _kinds_of_tensor(model) >= _kinds_of_tensor(deep)):
                if _is_small(model):
                    yield config
                break
        if deep and _is_small(deep):
            yield narrow


def proportionate_config(model_type: str) -> Config | None:
    """Gives the smallest config, or a wider one if shrinking has left little but convolutions."""
    smallest = next(tiny_configs(model_type), None)
    class_name = classes_of(model_type)[0]
    if smallest is None or not _is_convolutional(new_model(class_name, smallest)):
        return smallest
    default = default_config(model_type)
    full_size = _built(class_name, default)
    if full_size is None or _is_convolutional(full_size):
        return smallest
    for times in (4, 8):
        config = shallower(narrowed(default, times=times), 4)
        model = _built(class_name, config)
        if model and _is_small(model) and not _is_convolutional(model):
            return config
    return smallest


def wide_config(model_type: str) -> Config | None:
    """Gives a small config whose Linear layers are 256 wide or more, if such a model builds."""
    class_name = classes_of(model_type)[0]
    wide = narrowed(default_config(model_type), times=4)
    for depth in (2, 4, 8):
        config = shallower(wide, depth)
        model = _built(class_name, config)
        if model and _is_small(model):
            return config
    return None


def _is_convolutional(model: transformers.PreTrainedModel) -> bool:
    tensors = {name: each for name, each in model.state_dict().items() if "embed" not in name}
    matrices = sum(each.numel() for name, each in tensors.items() if each.ndim == 2 and numbers_in(name))
    return (
        sum(each.numel() for name, each in tensors.items() if each.ndim > 2 and "expert" not in name)
        > 8 * matrices
    )


def narrowed(config: Config, only: str = "", times: int = 1) -> Config:
    """Lowers each width, or those whose keys match `only`. Widths that were equal stay equal.

    `times` leaves the widths of Linear layers that much larger.
    """
    result = {}
    for key, value in config.items():
        if isinstance(value, dict):
            result[key] = narrowed(value, only, times)
        elif type(value) is int and _TOKEN_ID.fullmatch(str(key)):
            result[key] = value if value < VOCABULARY else 100 + value % 59
        elif type(value) is int and re.search(only, str(key)) and not DEPTH.fullmatch(str(key)):
            limits = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(key)))
            limit = next(limits, value)
            is_linear_width = limit >= 16 and not re.search("vocab|channels|filters|codebook", str(key))
            result[key] = min(value, limit * times if is_linear_width else limit)
        elif _is_list(value) and _WIDTHS.fullmatch(str(key)) and max(value, default=0) > 256 and not only:
            result[key] = [max(width // 4, 1) for width in value]
        elif str(key).endswith("token_id") and isinstance(value, list):
            result[key] = [2]
        else:
            result[key] = value
    if "num_attention_heads" in config and config.get("num_key_value_heads") == config["num_attention_heads"]:
        result["num_key_value_heads"] = result["num_attention_heads"]
    if "mrope_section" in result and not only:
        result["mrope_section"] = [2 * times, 3 * times, 3 * times]
    return result | SETTINGS.get(config.get("model_type", ""), {})


def shallower(config: Config, depth: int) -> Config:
    result = {
        key: shallower(value, depth) if isinstance(value, dict) else value for key, value in config.items()
    }
    for key, value in config.items():
        if DEPTH.fullmatch(str(key)) and type(value) is int and value > depth:
            result = with_depth(result, key, depth)
        elif key == "depths" and isinstance(value, list):
            result[key] = [min(each, depth) for each in value]
    return result


def with_depth(config: Config, key: str, depth: int) -> Config:
    """Changes a number of layers, along with the lists that have an entry for each layer or name some."""
    before = config[key]
    per_layer = [name for name, value in config.items() if _is_list(value) and len(value) == before > 1]
    per_layer = [name for name in per_layer if re.search("layer|type|pattern|window", name)]
    first_of_kind: dict[str, int] = {}
    for layer in range(before if per_layer else 0):
        kinds = [config[name][layer] for name in per_layer if isinstance(config[name][layer], str)]
        first_of_kind.setdefault(repr(kinds), layer)
    layers = [*first_of_kind.values(), *[before - 1] * depth][:depth]
    result = {**config, key: depth}
    for name, value in config.items():
        if name == "kv_source_layers":
            del result[name]
        elif name in per_layer:
            result[name] = [value[layer] for layer in layers]
        elif name == "per_layer_config" and value and per_layer:
            settings = {int(layer): own for layer, own in value.items()}
            result[name] = {str(new): settings[old] for new, old in enumerate(layers) if old in settings}
        elif name == "stage_names" and len(value or ()) == before + 1:
            del result[name]
            result.pop("out_features", None)
        elif _names_layers(name, value) and depth < before:
            result[name] = [
                index if index < 0 else max((index + 1) * depth // before - 1, 0) for index in value
            ]
            result[name] = sorted(set(result[name]))
    return result


def _names_layers(key: str, value: Any) -> bool:
    is_named_so = re.search(r"(indexes|indices|idxs?|_layers|layer_ids)$", key)
    return bool(is_named_so) and _is_list(value) and all(type(each) is int for each in value)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _built(class_name: str, config: Config) -> transformers.PreTrainedModel | None:
    try:
        return new_model(class_name, config)
    except Exception:
        return None


def _is_small(model: transformers.PreTrainedModel) -> bool:
    return sum(tensor.numel() for tensor in model.state_dict().values()) <= MAX_PARAMETERS


def _kinds_of_tensor(model: transformers.PreTrainedModel) -> set[str]:
    return {re.sub(r"\.\d+(?=\.)", "", name) for name in model.state_dict()}
