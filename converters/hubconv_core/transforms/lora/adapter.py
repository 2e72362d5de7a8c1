"""Reads an adapter's keys: a LoRA in kohya's, PEFT's or diffusers' style, and PEFT's other methods."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from hubconv_core.blob import Blob
from hubconv_core.dtypes import DECODABLE
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Tensor
from hubconv_core.transforms.lora.settings import (
    MERGE_IT_YOURSELF,
    PEFT_PREFIX,
    AdapterSettings,
    read_settings,
)

_KEY = re.compile(
    r"(?P<module>.+?)(?:"
    r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(?P<side>up|down)\.weight"
    r"|\.lora_(?P<letter>[AB])(?:\.[\w-]+)?\.(?P<kind>weight|bias)"
    r"|\.(?P<extra>alpha|diff|diff_b))"
)
_TOKENS = {"token_adapter.trainable_tokens_delta": "tokens", "trainable_tokens_delta": "tokens"}
# For each `peft_type`: how its further keys end, and the role of each.
_PEFT_ENDINGS: dict[str, dict[str, str]] = {
    "LORA": {
        "lora_embedding_A": "embedding_down",
        "lora_embedding_B": "embedding_up",
        "lora_magnitude_vector": "magnitude",
        "lora_magnitude_vector.weight": "magnitude",
        **_TOKENS,
    },
    "ADALORA": {"lora_A": "down", "lora_B": "up", "lora_E": "weights_of_ranks"},
    "IA3": {"ia3_l": "multipliers"},
    "LOHA": {name: name for name in ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")},
    "LOKR": {f"lokr_w{side}{part}": f"lokr_w{side}{part}" for side in "12" for part in ("", "_a", "_b")},
    "LN_TUNING": {},
    "TRAINABLE_TOKENS": _TOKENS,
}
# PEFT's wrappers around a module that is saved whole.
_AROUND_SAVED = re.compile(r"\.(token_adapter|base_layer|ln_tuning_layers|modules_to_save)(\.default)?(?=\.)")
_OTHER_KINDS = {
    "dora_scale": "DoRA",
    "lora_magnitude": "DoRA",
    "hada_": "LoHa",
    "lokr_": "LoKr",
    "oft_": "OFT",
    "lora_mid": "Tucker LoCon",
    "lora_embedding": "embedding LoRA",
}
_MAX_KEY_LENGTH = 300


@dataclass(frozen=True)
class Change:
    """What an adapter does to one module. A plain LoRA has up, down, up_bias, alpha, diff and diff_b."""

    module: str
    tensors: Mapping[str, Tensor]
    # The checkpoint's name for the module, where a blueprint tells it.
    saved_as: str | None = None

    @property
    def rank(self) -> int:
        return self.tensors["down"].shape[0]


@dataclass(frozen=True)
class Adapter:
    name: str
    strength: float
    settings: AdapterSettings
    changes: list[Change]
    # Tensors that replace the model's or are new, by their names in the loaded model.
    saved: Mapping[str, Tensor]
    notes: list[str]
    side_files: Mapping[str, Blob]
    # Where PEFT saved it among those files. It is None for any other LoRA.
    peft_folder: str | None


def read_adapter(weights: WeightSet, name: str, strength: float) -> Adapter:
    settings = read_settings(weights, name)
    if settings.method not in _PEFT_ENDINGS:
        raise HubconvError(
            f"{name} has peft_type = {settings.method}, which hubconv cannot bake.", MERGE_IT_YOURSELF
        )
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    saved = {}
    unknown = []
    for key, tensor in weights.checkpoint.tensors.items():
        module, role = _parse_key(key, settings)
        # peft may save a module of the base's beside the copy that replaced it.
        if ".original_module." in key and weights.is_adapter:
            continue
        if not role and weights.is_adapter and _is_saved_whole(key):
            saved[_AROUND_SAVED.sub("", key).removeprefix(PEFT_PREFIX)] = tensor
        elif not role or role == "down_bias" or role in modules[module] or tensor.dtype not in DECODABLE:
            unknown.append(key)
        else:
            modules[module][role] = tensor
    if unknown or not (modules or saved):
        raise _unknown_keys(name, unknown, settings)
    changes = [_checked(name, Change(module, tensors)) for module, tensors in modules.items() if tensors]
    notes = []
    if not settings.values and any(module.startswith("base_model.") for module in modules):
        notes.append(f"{name} has no adapter_config.json, so alpha was taken to equal the rank.")
    return Adapter(
        name=name,
        strength=strength,
        settings=settings,
        # AdaLoRA prunes some modules to nothing.
        changes=[change for change in changes if not _is_pruned(change)],
        saved=saved,
        notes=notes,
        side_files=weights.tree.files,
        peft_folder=weights.folder if weights.is_adapter else None,
    )


def _parse_key(key: str, settings: AdapterSettings) -> tuple[str, str | None]:
    """Gives the module that a key belongs to, and the tensor's role in it."""
    if len(key) > _MAX_KEY_LENGTH:
        return "", None
    for ending, role in _PEFT_ENDINGS[settings.method].items() if settings.values else ():
        if key.endswith(f".{ending}"):
            return key.removesuffix(f".{ending}"), role
    found = _KEY.fullmatch(key) if settings.method == "LORA" else None
    if not found:
        return "", None
    role = found["side"] or found["extra"] or {"A": "down", "B": "up"}[found["letter"]]
    # Attention processors name a projection through themselves.
    module = found["module"].replace(".processor.to_out", ".to_out.0").replace(".processor.", ".")
    return module, f"{role}_bias" if found["kind"] == "bias" else role


def _is_saved_whole(key: str) -> bool:
    belongs_to_a_method = "lora_" in key or any(part in key for part in _OTHER_KINDS)
    return key.startswith(PEFT_PREFIX) and len(key) <= _MAX_KEY_LENGTH and not belongs_to_a_method


def _unknown_keys(name: str, unknown: list[str], settings: AdapterSettings) -> HubconvError:
    listed = some_of(unknown) or "none at all"
    kind = next((kind for part, kind in _OTHER_KINDS.items() for key in unknown if part in key), None)
    if settings.method != "LORA":
        cause = (
            f"{name} has peft_type = {settings.method}, and keys that hubconv cannot bake with it: {listed}."
        )
    elif kind:
        cause = f"{name} is a {kind} adapter, which hubconv cannot bake unless PEFT saved it."
    else:
        cause = f"{name} has keys that are no part of one plain LoRA: {listed}."
    return HubconvError(cause, MERGE_IT_YOURSELF)


def _is_pruned(change: Change) -> bool:
    return "weights_of_ranks" in change.tensors and not change.tensors["weights_of_ranks"].count


def _checked(name: str, change: Change) -> Change:
    """Checks a module's low-rank pair, if it has one."""
    tensors = dict(change.tensors)
    for side in ("up", "down"):
        if f"embedding_{side}" in tensors:
            tensors[side] = tensors[f"embedding_{side}"]
    needs_a_pair = tensors.keys() & {"up", "down", "up_bias", "alpha", "magnitude", "weights_of_ranks"}
    if not needs_a_pair or _is_pruned(change):
        return change
    up = tensors.get("up")
    down = tensors.get("down")
    alpha = tensors.get("alpha")
    if not up or not down:
        raise HubconvError(f"{name} lacks the up or the down matrix of {change.module}.", "Save it again.")
    rank = down.shape[0] if len(down.shape) > 1 and down.count else 0
    if not rank or len(up.shape) < 2 or up.count != up.shape[0] * rank or (alpha and alpha.count != 1):
        raise HubconvError(
            f"The up and down matrices of {change.module} in {name} do not fit together.", MERGE_IT_YOURSELF
        )
    return Change(change.module, tensors)
