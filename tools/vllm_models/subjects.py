"""Chooses the classes of which a tiny model is loaded into vLLM, and saves those models."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.census.tiny_configs import classes_of, model_types, new_model, proportionate_config
from tools.vllm_models.published_settings import as_published
from tools.vllm_models.reading import listed_classes
from tools.vllm_models.without_gpu import weights_in

# Published CLIP and SigLIP towers have this level in their names, and a newly built one is saved without it.
_BARE_TOWER = re.compile(r"(?<=vision_tower\.)(?=embeddings|encoder|head|p\w+norm)")
# Their published experts are [experts, in, out], and a newly built model's are saved the other way round.
_PUBLISHED_TRANSPOSED = ("qwen3_vl_moe",)


def subjects() -> Iterator[tuple[str, str]]:
    """Yields a model type and a class, once for each of vLLM's modules that serves the type.

    The other language models follow, since vLLM's backend for transformers may take them.
    """
    pairs = list(_all_pairs())
    for model_type, name in pairs:
        # Some types borrow a class and save under other names, as EXAONE 3 does with Llama's.
        own_type = getattr(transformers, name).config_class.model_type
        if model_type == own_type or (own_type, name) not in pairs:
            yield model_type, name


def _all_pairs() -> Iterator[tuple[str, str]]:
    listed = listed_classes()
    unlisted = []
    for model_type in model_types():
        by_module: dict[str, str] = {}
        for name in filter(listed.__contains__, classes_of(model_type)):
            by_module.setdefault(listed[name], name)
        yield from ((model_type, name) for name in by_module.values())
        if not by_module and model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            unlisted.append((model_type, classes_of(model_type)[0]))
    yield from (each for each in unlisted if each[1].endswith(("ForCausalLM", "LMHeadModel")))


def base_prefix_of(class_name: str) -> str:
    return str(getattr(transformers, class_name).base_model_prefix)


def save_tiny(model_type: str, class_name: str, folder: Path) -> None:
    config = proportionate_config(model_type)
    if config is None:
        raise ValueError("It does not build at a tiny size.")
    torch.manual_seed(0)
    model = new_model(class_name, as_published(config), "cpu")
    with torch.no_grad():
        # Equal scales for the parts of a fused layer would hide a mix-up of them.
        for number, weight in enumerate(model.parameters()):
            if weight.is_floating_point():
                weight.normal_(std=0.02 * (1 + number % 5))
    model.to(torch.bfloat16).save_pretrained(folder)
    if model_type in _PUBLISHED_TRANSPOSED:
        weights = {name: each.mT if ".experts." in name else each for name, each in weights_in(folder)}
        _save(weights, folder)


def name_tower_as_published(folder: Path) -> None:
    _save({_BARE_TOWER.sub("vision_model.", name): each for name, each in weights_in(folder)}, folder)


def _save(weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in weights.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
