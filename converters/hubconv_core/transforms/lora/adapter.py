"""Reads an adapter's header: what it changes in each module, and by which method."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from hubconv_core.blob import Blob
from hubconv_core.dtypes import DECODABLE
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.models.noise_levels import NoiseLevel, noise_level_in
from hubconv_core.phrases import Phrase
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.lora.keys import (
    ENDINGS,
    LOHA_ROLES,
    LOKR_ROLES,
    MAX_KEY_LENGTH,
    is_bfl_control,
    parse_key,
)
from hubconv_core.transforms.lora.settings import (
    MERGE_IT_YOURSELF,
    PEFT_PREFIX,
    AdapterSettings,
    read_settings,
)
from hubconv_core.transforms.lora.tucker import with_core

# PEFT's wrappers around a module that is saved whole.
_AROUND_SAVED = re.compile(r"\.(token_adapter|base_layer|ln_tuning_layers|modules_to_save)(\.default)?(?=\.)")
_OTHER_METHODS = {"OFT": re.compile(r"[._]b?oft_"), "GLoRA": re.compile(r"\.[ab][12]\.weight$")}
_OF_A_METHOD = re.compile(r"lora_|dora_scale|hada_|lokr_|oft_")
_PAIR_ROLES = {"up", "down", "mid", "up_bias", "magnitude", "weights_of_ranks", "reshape_weight"}
_KEYS_TO_JUDGE_BY = 200


@dataclass(frozen=True)
class Usage:
    """How the user wants an adapter baked."""

    strength: float = 1
    # The part of the model that it is for.
    component: str | None = None
    # Whether an output was already made so. hubconv 0.1 took a `transformer.` key for that folder's alone.
    was_accepted: bool = False


@dataclass(frozen=True)
class Change:
    """What an adapter does to one module: its tensors, by the roles that keys.py gives them."""

    module: str
    tensors: Mapping[str, Tensor]
    # The checkpoint's name for the module, where a blueprint tells it.
    saved_as: str | None = None

    @property
    def rank(self) -> int:
        return self.tensors["down"].shape[0]


@dataclass(frozen=True)
class Adapter:
    # What messages call it, and the name of the repo, folder or file that it is from.
    name: str
    source_name: str
    usage: Usage
    skips_unmatched: bool
    settings: AdapterSettings
    changes: list[Change]
    # Tensors that replace the model's or are new, by their names in the loaded model.
    saved: Mapping[str, Tensor]
    # Keys that change no layer, such as those of a bundled embedding. They are skipped.
    stray_keys: list[str]
    notes: list[str]
    side_files: Mapping[str, Blob]
    # Where PEFT saved it among those files. It is None for any other LoRA.
    peft_folder: str | None
    # The expert of Wan 2.2 that its file is named for.
    noise_level: NoiseLevel | None

    @property
    def strength(self) -> float:
        return self.usage.strength


def is_lora(weights: WeightSet) -> bool:
    """Tells whether these weights are changes to another model: PEFT saved them, or most keys say so."""
    if weights.is_adapter:
        return True
    roles = [parse_key(key, "LORA")[1] for key in islice(weights.checkpoint.tensors, _KEYS_TO_JUDGE_BY)]
    return roles.count(None) < len(roles) / 2


def told_apart(adapters: Sequence[Adapter], files: Sequence[WeightSet]) -> list[Adapter]:
    """Names the file too, for LoRAs that are different files of one repo."""
    paths = defaultdict(set)
    for adapter, weights in zip(adapters, files, strict=True):
        paths[adapter.name].add(weights.label)
    return [
        replace(adapter, name=f"{adapter.name}/{weights.label}") if len(paths[adapter.name]) > 1 else adapter
        for adapter, weights in zip(adapters, files, strict=True)
    ]


def read_adapter(weights: WeightSet, name: str, usage: Usage, *, skip_unmatched: bool = False) -> Adapter:
    settings = read_settings(weights, name)
    if settings.method not in ENDINGS:
        raise HubconvError(
            f"{name} has peft_type = {settings.method}, which hubconv cannot bake.", MERGE_IT_YOURSELF
        )
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    saved = {}
    unknown = []
    is_bfl = is_bfl_control(weights.checkpoint.tensors)
    for key, tensor in weights.checkpoint.tensors.items():
        module, role = parse_key(key, settings.method, is_bfl=is_bfl)
        # peft may save a module of the base's beside the copy that replaced it.
        if ".original_module." in key and weights.is_adapter:
            continue
        if not role and weights.is_adapter and _is_saved_whole(key):
            saved[_AROUND_SAVED.sub("", key).removeprefix(PEFT_PREFIX)] = tensor
        elif not role or role == "down_bias" or role in modules[module] or tensor.dtype not in DECODABLE:
            unknown.append(key)
        else:
            modules[module][role] = tensor
    are_strays = bool(modules) and settings.method == "LORA" and _are_strays(unknown, modules)
    if (unknown and not (are_strays and skip_unmatched)) or not (modules or saved):
        raise _unknown_keys(name, unknown, settings, can_skip=are_strays)
    if is_bfl:
        # Its input layer is wider than the base's, since it also takes the control image.
        modules["img_in"]["reshape_weight"] = modules["img_in"]["down"]
    changes = [_checked(name, Change(module, tensors)) for module, tensors in modules.items() if tensors]
    notes = []
    if not settings.values and any(_lacks_pefts_alpha(change) for change in changes):
        notes.append(f"{name} has no adapter_config.json, so alpha was taken to equal the rank.")
    return Adapter(
        name=name,
        source_name=name,
        usage=usage,
        skips_unmatched=skip_unmatched,
        settings=settings,
        # AdaLoRA prunes some modules to nothing.
        changes=[change for change in changes if not _is_pruned(change)],
        saved=saved,
        stray_keys=unknown,
        notes=notes,
        side_files=weights.tree.files,
        noise_level=noise_level_in(weights.label) or noise_level_in(name),
        peft_folder=weights.folder if weights.is_adapter else None,
    )


def _is_saved_whole(key: str) -> bool:
    return key.startswith(PEFT_PREFIX) and len(key) <= MAX_KEY_LENGTH and not _OF_A_METHOD.search(key)


def _lacks_pefts_alpha(change: Change) -> bool:
    return change.module.startswith("base_model.") and "alpha" not in change.tensors


def _are_strays(keys: list[str], modules: Collection[str]) -> bool:
    """Tells whether the layers stay right without these keys, because none is a part of a layer's change."""
    for key in keys:
        if len(key) > MAX_KEY_LENGTH or _other_method([key]) or _OF_A_METHOD.search(key.partition(".")[2]):
            return False
        if any(key[: dot.start()] in modules for dot in re.finditer(r"\.", key)):
            return False
    return True


def _other_method(keys: list[str]) -> str | None:
    return next((method for method, sign in _OTHER_METHODS.items() if any(map(sign.search, keys))), None)


def _unknown_keys(
    name: str, unknown: list[str], settings: AdapterSettings, *, can_skip: bool
) -> HubconvError:
    listed = some_of(unknown) or "none at all"
    if settings.method != "LORA":
        cause = (
            f"{name} has peft_type = {settings.method}, and keys that hubconv cannot bake with it: {listed}."
        )
    elif method := _other_method(unknown):
        cause = f"{name} uses {method}, which hubconv cannot bake."
    else:
        cause = f"{name} has keys that are no part of one plain LoRA: {listed}."
    remedy = Phrase("Add --skip-unmatched to bake the rest.") if can_skip else MERGE_IT_YOURSELF
    return HubconvError(cause, remedy)


def _is_pruned(change: Change) -> bool:
    return "weights_of_ranks" in change.tensors and not change.tensors["weights_of_ranks"].count


def _checked(name: str, change: Change) -> Change:
    """Checks that a module has one method, and all that the method needs."""
    roles = change.tensors.keys()
    is_loha = not roles.isdisjoint(LOHA_ROLES)
    is_lokr = not roles.isdisjoint(LOKR_ROLES)
    is_pair = not roles.isdisjoint({*_PAIR_ROLES, "embedding_up", "embedding_down"})
    if sum((is_loha, is_lokr, is_pair, "set_weight" in roles)) > 1:
        raise HubconvError(f"{name} changes {change.module} by several methods at once.", MERGE_IT_YOURSELF)
    if "alpha" in roles and change.tensors["alpha"].count != 1:
        raise HubconvError(f"The alpha of {change.module} in {name} is not one number.", MERGE_IT_YOURSELF)
    if is_loha and (missing := [role for role in LOHA_ROLES[:4] if role not in roles]):
        raise HubconvError(
            f"{name} is a LoHa adapter that lacks {some_of(missing)} of {change.module}.", "Save it again."
        )
    if is_loha or is_lokr or _is_pruned(change):
        return change
    needs_a_pair = is_pair or "dora_scale" in roles or roles == {"alpha"}
    return _with_checked_pair(name, change) if needs_a_pair else change


def _with_checked_pair(name: str, change: Change) -> Change:
    tensors = dict(change.tensors)
    for side in ("up", "down"):
        if f"embedding_{side}" in tensors:
            tensors[side] = tensors[f"embedding_{side}"]
    up = tensors.get("up")
    down = tensors.get("down")
    if not up or not down:
        raise HubconvError(f"{name} lacks the up or the down matrix of {change.module}.", "Save it again.")
    # A LoCon may keep its kernel in a third tensor, between the other two.
    if "mid" in tensors:
        down = with_core(tensors.pop("mid"), down)
    rank = down.shape[0] if down and len(down.shape) > 1 and down.count else 0
    if not down or not rank or len(up.shape) < 2 or up.count != up.shape[0] * rank:
        raise HubconvError(
            f"The up and down matrices of {change.module} in {name} do not fit together.", MERGE_IT_YOURSELF
        )
    return Change(change.module, {**tensors, "down": down})
