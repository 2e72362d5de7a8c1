"""Watches vLLM load a tiny model, to learn where each saved matrix goes and what `ignore` must call it."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from hubconv_core.loaders.compressed_tensors.ignored_layers import ending_with, endings_in
from hubconv_core.models.blueprint import EXPERT_PIECES, numbers_in, pattern_of
from hubconv_core.models.vllm_models import EXPERT_NAMES, Cut, Layer, VllmModel
from hubconv_core.transforms.experts import are_transposed
from tools.vllm_models.without_gpu import built, config_of, load, weights_in

_NOTHING_QUANTIZED = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
_IN_A_BLOCK = re.compile(r"\.\d+\.")
# Each matrix is filled with a bf16 number of its own, whose bits count up from these.
_FIRST_MARK = 0x4100


@dataclass(frozen=True)
class Question:
    """A layer's look into the quantization config, and how the model had prepared that config by then."""

    name: str
    mappers: tuple[Any, ...]
    fused: Mapping[str, Sequence[str]]

    def is_answered_by(self, endings: Sequence[str]) -> bool:
        """Tells whether entries of `ignore` for these endings make vLLM leave the layer unquantized."""
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, utils

        config = compressed_tensors.CompressedTensorsConfig({}, list(map(ending_with, endings)), "dense")
        for mapper in self.mappers:
            config.apply_vllm_mapper(mapper)
        try:
            return bool(utils.should_ignore_layer(self.name, config.ignore, self.fused))
        except ValueError:
            return False


@contextmanager
def unquantized(folder: Path) -> Iterator[tuple[torch.nn.Module, dict[torch.nn.Module, list[Question]]]]:
    """Builds the model for a quantized checkpoint that keeps every layer, and lists what each one asked."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod

    config_class = compressed_tensors.CompressedTensorsConfig
    apply_mapper = config_class.apply_vllm_mapper
    mappers: list[Any] = []
    questions: dict[torch.nn.Module, list[Question]] = defaultdict(list)

    def note_mapper(config: Any, mapper: Any) -> None:
        mappers.append(mapper)
        apply_mapper(config, mapper)

    def note_question(config: Any, layer: torch.nn.Module, layer_name: str | None = None) -> None:
        fused = copy.deepcopy(config.packed_modules_mapping)
        questions[layer].append(Question(layer_name or "", tuple(mappers), fused))

    def forget_questions(layer: torch.nn.Module) -> bool:
        # vLLM expands such a layer's FP8 weights as it loads them, and drops the scales of any other format.
        questions.pop(layer, None)
        return False

    config = config_of(folder, quantization_config=dict(_NOTHING_QUANTIZED))
    with (
        patch.multiple(config_class, apply_vllm_mapper=note_mapper, get_scheme_dict=note_question),
        patch.object(DequantLinearMethod, "wrap", forget_questions),
        built(config) as model,
    ):
        yield model, questions


def trace(folder: Path, entry: VllmModel) -> VllmModel:
    """Adds to a class's entry what vLLM does with the tiny model in `folder`."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    weights = dict(weights_in(folder))
    matrices = [name for name, tensor in weights.items() if tensor.ndim > 1 and tensor.is_floating_point()]
    for number, name in enumerate(matrices):
        weights[name] = torch.full(weights[name].shape, _FIRST_MARK + number).short().view(torch.bfloat16)
    with unquantized(folder) as (model, questions):
        load(model, weights.items())
    found: dict[str, list[Layer]] = defaultdict(list)
    experts: dict[str, tuple[str, ...]] = {}
    for module in model.modules():
        if not isinstance(module, LinearBase | RoutedExperts):
            continue
        sources = _sources_of(module, matrices)
        if isinstance(module, RoutedExperts) and sources and module in questions:
            experts |= dict.fromkeys(sources, _expert_endings(questions[module], sources[0], entry))
        elif isinstance(module, LinearBase):
            for name, layer in _layers_of(module, questions.get(module, ()), sources, entry):
                found[name].append(layer)
    layers = {entry.key_of(name): Layer(is_experts=True) for name in experts if ".experts." not in name}
    for name in matrices:
        if name in experts or not (numbers_in(name) or any(each.ignored_as for each in found[name])):
            continue
        # A matrix that vLLM drops, or copies into several layers, had better have no scale.
        for layer in found[name] or [Layer(takes_scales=False)]:
            own = layer if len(found[name]) < 2 else replace(layer, takes_scales=False)
            key = entry.key_of(name)
            layers[key] = _merged(layers.get(key, own), own)
    return replace(
        entry,
        layers=layers,
        reads_split_experts=_reads_split_experts(folder),
        experts_ignored_as={entry.block_key_of(name): endings for name, endings in experts.items()},
    )


def _reads_split_experts(folder: Path) -> bool:
    """Tells whether experts that are saved in 3-D tensors load the same if they are given one by one."""
    fused = dict(weights_in(folder))
    split: dict[str, torch.Tensor] = {}
    for name, tensor in fused.items():
        split.update(_pieces_of(name, tensor, is_transposed=are_transposed(name, fused)))
    if split.keys() == fused.keys():
        return False
    try:
        return all(map(torch.equal, _parameters(folder, fused), _parameters(folder, split)))
    except Exception:
        return False


def _pieces_of(name: str, tensor: torch.Tensor, *, is_transposed: bool) -> Iterator[tuple[str, torch.Tensor]]:
    module, _, kind = name.rpartition(".")
    if tensor.ndim != 3 or kind not in EXPERT_PIECES:
        yield name, tensor
        return
    positions = EXPERT_PIECES[kind]
    for number, expert in enumerate(tensor.mT if is_transposed else tensor):
        for position, piece in zip(positions, expert.chunk(len(positions)), strict=True):
            yield f"{module}.{number}.{EXPERT_NAMES[position]}.weight", piece


def _parameters(folder: Path, weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    with unquantized(folder) as (model, _):
        load(model, weights.items())
    return list(model.parameters())


def _sources_of(module: torch.nn.Module, matrices: Sequence[str]) -> list[str]:
    """Names the saved matrices whose marks are in the module, in the order of its rows."""
    marks = []
    for parameter in module.parameters(recurse=False):
        if parameter.ndim > 1 and parameter.is_floating_point():
            marks += parameter.data.bfloat16().view(torch.int16).flatten().unique_consecutive().tolist()
    numbers = [mark - _FIRST_MARK for mark in dict.fromkeys(marks)]
    return [matrices[number] for number in numbers if 0 <= number < len(matrices)]


def _layers_of(
    module: Any, questions: Sequence[Question], sources: Sequence[str], entry: VllmModel
) -> Iterator[tuple[str, Layer]]:
    # A layer that does not say which block it is in is caught by the entry for all that is outside blocks.
    if not questions or not _IN_A_BLOCK.search(questions[0].name):
        yield from ((name, Layer(takes_scales=False)) for name in sources)
        return
    question = questions[0]
    is_found = question.is_answered_by([_without_wrappers(name) for name in sources])
    for position, name in enumerate(sources):
        layer = Layer(ignored_as=() if is_found else (_ending_for(question, name, entry),))
        if len(sources) > 1:
            yield name, replace(layer, fused_with=entry.key_of(sources[0]), position=position)
        else:
            yield name, replace(layer, cut=_cut_of(module))


def _without_wrappers(name: str) -> str:
    return re.sub(r"^((model|language_model)\.)+", "", name.removesuffix(".weight"))


def _cut_of(module: Any) -> Cut | None:
    sizes = getattr(module, "output_partition_sizes", ())
    if len(sizes) == 3 and hasattr(module, "total_num_kv_heads"):
        return Cut.QUERY_KEY_VALUE
    return Cut.HALVES if len(sizes) == 2 and sizes[0] == sizes[1] else None


def _expert_endings(questions: Sequence[Question], source: str, entry: VllmModel) -> tuple[str, ...]:
    """Gives the endings for the first expert's matrices, which vLLM asks about for all the experts."""
    block = ".".join(source.split(".")[: pattern_of(source).split(".").index("#") + 1])
    endings = (_ending_for(each, block, entry) for each in questions if each.name.split(".")[-2] == "0")
    return tuple(dict.fromkeys(endings))


def _ending_for(question: Question, source: str, entry: VllmModel) -> str:
    """Gives the longest ending that the model's renaming leaves intact, with `#` for the source's numbers."""
    endings = endings_in(_without_wrappers(question.name.lstrip(".").removeprefix(f"{entry.base_prefix}.")))
    ending = next(each for each in endings if question.is_answered_by([each]))
    numbers = list(map(str, numbers_in(source)))
    words = ending.split(".")
    for position, word in enumerate(words):
        if numbers and word == numbers[0]:
            words[position] = "#"
            del numbers[0]
    if numbers and "#" not in words:
        # It numbers the layer otherwise than the block, so only those of all blocks can be named.
        return re.sub(r".*\b\d+\.", "", ending)
    return ".".join(words)


def _merged(first: Layer, second: Layer) -> Layer:
    """Joins what was seen in two blocks. Some blocks may fuse a layer that others do not."""
    return replace(
        first if first.fused_with else second,
        takes_scales=first.takes_scales and second.takes_scales,
        ignored_as=tuple(dict.fromkeys((*first.ignored_as, *second.ignored_as))),
    )
