"""What a PEFT adapter changes besides low-rank updates: saved modules, tokens, ties, heads and layers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from hubconv_core.dtypes import FULL_PRECISION, Floats
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.blueprint import Role, numbers_in, pattern_of, with_numbers
from hubconv_core.models.placement import Place
from hubconv_core.models.settings import TIE_FLAG, sub_config
from hubconv_core.source.model import Part
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import edited, stored_as
from hubconv_core.transforms.lora.adapter import Adapter, Change
from hubconv_core.transforms.lora.loaded_names import LoadedNames
from hubconv_core.transforms.lora.settings import MERGE_IT_YOURSELF, PEFT_PREFIX

# How the name of the class for each of PEFT's `task_type`s ends.
_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_MAX_LAYERS = 4096


def with_text_settings(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes the language model's settings, at the top of the config too if they are repeated there."""
    text_config = sub_config(config, "text_config")
    if not text_config:
        return {**config, **changes}
    repeated = {key: value for key, value in changes.items() if key in config}
    return {**config, **repeated, "text_config": {**text_config, **changes}}


def with_replicated_layers(part: Part, adapter: Adapter) -> Part:
    ranges = adapter.settings.values.get("layer_replication")
    if not ranges:
        return part
    count = part.config.get("num_hidden_layers")
    layers = _repeated_layers(ranges, count)
    if not 0 < len(layers) <= _MAX_LAYERS:
        raise HubconvError(
            f"The layer_replication of {adapter.name} does not fit this model.", MERGE_IT_YOURSELF
        )
    new_numbers = defaultdict(list)
    for new, old in enumerate(layers):
        new_numbers[old].append(new)
    tensors = {}
    for name, tensor in part.checkpoint.tensors.items():
        numbers = numbers_in(name)
        if not numbers:
            tensors[name] = tensor
            continue
        for new in new_numbers[numbers[0]]:
            copy = with_numbers(pattern_of(name), (new, *numbers[1:]))
            tensors[copy] = replace(tensor, name=copy)
    config = {**part.config, "num_hidden_layers": len(layers)}
    for key, value in part.config.items():
        if "layer" in key and isinstance(value, list) and len(value) == count:
            config[key] = [value[layer] for layer in layers]
    return replace(part.with_tensors(tensors), config=config)


def _repeated_layers(ranges: Any, count: Any) -> list[int]:
    """Lists the base's layer for each new one. It is empty if either setting is malformed."""
    try:
        base = range(min(count, _MAX_LAYERS))
        layers = (layer for start, stop in ranges for layer in base[start:stop])
        return list(islice(layers, _MAX_LAYERS + 1))
    except (TypeError, ValueError):
        return []


def as_trained_class(part: Part, adapter: Adapter) -> Part:
    """Gives the model the task head that the adapter was trained with, in place of the base's."""
    if not part.placement:
        return part
    values = adapter.settings.values
    stated_class = sub_config(values, "auto_mapping").get("base_model_class")
    ending = str(_CLASS_ENDINGS.get(str(values.get("task_type")), stated_class))
    with_heads = [name for name, kind in part.placement.blueprint.classes.items() if kind.base_prefix]
    name = next((name for name in with_heads if name.endswith(ending)), None)
    if name in (None, part.placement.class_name) or not adapter.saved:
        return part
    trained = replace(part, config={**part.config, "architectures": [name]})
    assert trained.placement is not None
    spare = [each for each in trained.placement.sections if each.section.is_head and not each.is_expected]
    dropped = {name for placed in spare for names in placed.names.values() for name in names}
    return trained.with_tensors(
        {name: each for name, each in part.checkpoint.tensors.items() if name not in dropped}
    )


def with_whole_modules(part: Part, adapter: Adapter) -> tuple[Part, list[Change]]:
    """Puts in what the adapter saved whole, and gives back its changes that are still to be made.

    The order is peft's. Saved embeddings and trained tokens change a tied head too. A LoRA or a module in
    `modules_to_save` changes only one of the two, so the head first gets weights of its own.
    """
    copies = {name: each for name, each in adapter.saved.items() if _is_own_copy(name, adapter)}
    shared = {name: each for name, each in adapter.saved.items() if name not in copies}
    changes = [change for change in adapter.changes if "tokens" not in change.tensors]
    part = _with_saved(part, _without_tied_head(part, shared), adapter)
    part = _with_trained_tokens(part, adapter)
    if adapter.settings.values.get("ensure_weight_tying"):
        copies = _without_tied_head(part, copies)
        changes = [change for change in changes if not _is_tied_head(part, f"{change.module}.weight")]
    elif any(_is_tied(part, name) for name in (*copies, *(f"{each.module}.weight" for each in changes))):
        part = _untied(part)
    return _with_sizes(_with_saved(part, copies, adapter), adapter), changes


def _is_own_copy(name: str, adapter: Adapter) -> bool:
    """Tells whether peft trained a copy of the module, and did not load this into the base's own."""
    listed = adapter.settings.values.get("modules_to_save")
    return isinstance(listed, list) and any(f"{each}." in name for each in listed)


def _place(part: Part, name: str) -> Place | None:
    return part.placement.place_for(name.removeprefix(PEFT_PREFIX)) if part.placement else None


def _is_tied(part: Part, name: str) -> bool:
    place = _place(part, name)
    return bool(place and place.slot.is_tied)


def _is_tied_head(part: Part, name: str) -> bool:
    """Tells whether it is a matrix that the checkpoint lacks, because the loader ties it to the embedding."""
    return _is_tied(part, name) and name.endswith(".weight") and not LoadedNames(part).tensor_for(name)


def _without_tied_head(part: Part, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tied = [name for name in saved if _is_tied_head(part, name)]
    kept = {name: tensor for name, tensor in saved.items() if name not in tied}
    # T5 and BART hold their embedding under a third name.
    if tied and (embedding := _tied_embedding(part)):
        kept.setdefault(embedding.name, saved[tied[0]])
    return kept


def _tied_embedding(part: Part) -> Tensor | None:
    tensors = part.checkpoint.tensors.values()
    found = (each for each in tensors if part.role_of(each) is Role.EMBEDDING and _is_tied(part, each.name))
    return next(found, None)


def _untied(part: Part) -> Part:
    embedding = _tied_embedding(part)
    if not embedding or not part.placement:
        return part
    names = LoadedNames(part)
    lacking = {
        (placed.prefix if placed.names else min(placed.prefixes, key=len)) + pattern: slot.role
        for placed in part.placement.sections
        for pattern, slot in placed.section.slots.items()
        if placed.is_expected and slot.is_tied and pattern.endswith(".weight") and "#" not in pattern
        if not slot.loads_as
    }
    added = {name: replace(embedding, name=name) for name in lacking if not names.tensor_for(name)}
    untied = part.with_tensors({**part.checkpoint.tensors, **added})
    # In an encoder-decoder the flag does more than tie the head, and transformers ties nothing that differs.
    if list(map(lacking.get, added)) != [Role.LINEAR] or part.config.get("is_encoder_decoder"):
        return untied
    return replace(untied, config={**with_text_settings(part.config, {TIE_FLAG: False}), TIE_FLAG: False})


def _with_saved(part: Part, saved: Mapping[str, Tensor], adapter: Adapter) -> Part:
    if not saved:
        return part
    names = LoadedNames(part)
    tensors = dict(part.checkpoint.tensors)
    usual_dtype = max(tensors.values(), key=lambda each: each.count).dtype
    unknown = []
    for name, tensor in saved.items():
        old = names.tensor_for(name)
        if not old and (names.sources_of(name) or not _place(part, name)):
            unknown.append(name)
            continue
        new = replace(tensor, name=old.name if old else name)
        dtype = old.dtype if old else usual_dtype
        is_recast = dtype != new.dtype and {dtype, new.dtype} <= FULL_PRECISION - {"F64"}
        tensors[new.name] = stored_as(new, dtype) if is_recast else new
    if unknown:
        raise HubconvError(
            f"{adapter.name} saved {some_of(unknown)}, for which {part.weights.label} has no place.",
            "Check that it is for this model.",
            MERGE_IT_YOURSELF,
        )
    return part.with_tensors(tensors)


def _with_trained_tokens(part: Part, adapter: Adapter) -> Part:
    for change in adapter.changes:
        name = f"{change.module}.weight"
        if "tokens" not in change.tensors:
            continue
        # The embedding's own change reaches a tied head.
        if _is_tied_head(part, name) and _place_role(part, name) is Role.LINEAR:
            continue
        table = LoadedNames(part).tensor_for(name)
        if not table and _is_tied(part, name):
            table = _tied_embedding(part)
        tokens = _token_indices(adapter, change.module)
        trained = change.tensors["tokens"]
        fits = table and len(table.shape) == 2 and trained.shape == (len(tokens), table.shape[1])
        if not table or not fits or not all(0 <= token < table.shape[0] for token in tokens):
            raise HubconvError(
                f"The trained tokens of {change.module} in {adapter.name} do not fit the model's embedding.",
                "If tokens were added, save the adapter with `save_embedding_layers=True`.",
            )
        part = part.with_tensors({**part.checkpoint.tensors, table.name: _with_rows(table, tokens, trained)})
    return part


def _place_role(part: Part, name: str) -> Role | None:
    place = _place(part, name)
    return place.slot.role if place else None


def _token_indices(adapter: Adapter, module: str) -> list[int]:
    values = adapter.settings.values
    stated = values.get("trainable_token_indices") or values.get("token_indices")
    if isinstance(stated, dict):
        stated = next((each for ending, each in stated.items() if module.endswith(ending)), None)
    return stated if isinstance(stated, list) and all(type(each) is int for each in stated) else []


def _with_rows(table: Tensor, tokens: list[int], trained: Tensor) -> Tensor:
    numbers = np.array(tokens)

    def replaced(values: Floats, rows: slice, new_rows: Floats) -> Floats:
        is_here = (rows.start <= numbers) & (numbers < rows.stop)
        values[numbers[is_here] - rows.start] = new_rows[is_here]
        return values

    return edited(table, ("tokens", tokens), [trained], replaced)


def _with_sizes(part: Part, adapter: Adapter) -> Part:
    """States in the config the number of tokens or labels that the saved modules have."""
    config = part.config
    for name, tensor in adapter.saved.items():
        place = _place(part, name)
        if not place or not place.slot.shape or not tensor.shape:
            continue
        formula = place.slot.shape[0]
        if place.placed.settings.size(formula) == tensor.shape[0]:
            continue
        key = str(formula).rpartition(".")[2]
        if key == "vocab_size":
            config = with_text_settings(config, {key: tensor.shape[0]})
        elif key == "num_labels":
            labels = [f"LABEL_{number}" for number in range(min(tensor.shape[0], 100_000))]
            config = {name: value for name, value in config.items() if name != key}
            config["id2label"] = {str(number): label for number, label in enumerate(labels)}
            config["label2id"] = {label: number for number, label in enumerate(labels)}
    return part if config is part.config else replace(part, config=config)
