"""Reads a LoRA's keys and settings: kohya, PEFT and diffusers styles."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.blob import Blob
from hubconv_core.dtypes import DECODABLE
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import json_file
from hubconv_core.source.tree import join
from hubconv_core.source.weight_sets import WeightSet
from hubconv_core.tensor import Tensor

_KEY = re.compile(
    r"(?P<module>.+?)(?:"
    r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(?P<side>up|down)\.weight"
    r"|\.lora_(?P<letter>[AB])(?:\.[\w-]+)?\.(?P<kind>weight|bias)"
    r"|\.(?P<extra>alpha|diff|diff_b))"
)
_OTHER_KINDS = {
    "dora_scale": "DoRA",
    "lora_magnitude": "DoRA",
    "hada_": "LoHa",
    "lokr_": "LoKr",
    "oft_": "OFT",
    "lora_mid": "Tucker LoCon",
    "lora_embedding": "embedding LoRA",
}
# With any of these, adding up @ down to the plain base is not what PEFT computes.
_OTHER_SETTINGS = (
    "use_dora",
    "use_qalora",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
)
_REMEDY = "Merge it with the tool that trained it, then convert the result."
_MAX_PATTERNS = 5000
_MAX_KEY_LENGTH = 300


@dataclass(frozen=True)
class Change:
    """What an adapter adds to one module. `tensors` may hold up, down, up_bias, alpha, diff and diff_b."""

    module: str
    tensors: Mapping[str, Tensor]
    # Multiplies up @ down, along with the `alpha` tensor if there is one.
    factor: float
    transposed: bool


@dataclass(frozen=True)
class Adapter:
    name: str
    strength: float
    changes: list[Change]
    notes: list[str]
    side_files: Mapping[str, Blob]


def read_adapter(weights: WeightSet, name: str, strength: float) -> Adapter:
    settings = _settings(weights, name)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unknown = []
    for key, tensor in weights.checkpoint.tensors.items():
        module, role = _parse_key(key)
        if not role or role == "down_bias" or role in modules[module] or tensor.dtype not in DECODABLE:
            unknown.append(key)
        else:
            modules[module][role] = tensor
    if kind := next((kind for part, kind in _OTHER_KINDS.items() for key in unknown if part in key), None):
        raise HubconvError(f"{name} is a {kind} adapter, which hubconv cannot bake.", _REMEDY)
    if unknown or not modules:
        raise HubconvError(
            f"{name} has keys that are no part of one plain LoRA: {some_of(unknown) or 'none at all'}.",
            _REMEDY,
        )
    changes = [_change(name, module, tensors, settings) for module, tensors in modules.items() if tensors]
    notes = []
    if not settings and any(module.startswith("base_model.") for module in modules):
        notes.append(f"{name} has no adapter_config.json, so alpha was taken to equal the rank.")
    return Adapter(name, strength, changes, notes, weights.tree.files)


def _parse_key(key: str) -> tuple[str, str | None]:
    """Gives the module that a key belongs to, and the tensor's role in it."""
    found = _KEY.fullmatch(key) if len(key) <= _MAX_KEY_LENGTH else None
    if not found:
        return "", None
    role = found["side"] or found["extra"] or {"A": "down", "B": "up"}[found["letter"]]
    # Attention processors name a projection through themselves.
    module = found["module"].replace(".processor.to_out", ".to_out.0").replace(".processor.", ".")
    return module, f"{role}_bias" if found["kind"] == "bias" else role


def _settings(weights: WeightSet, name: str) -> dict[str, Any]:
    if blob := weights.tree.files.get(join(weights.folder, "adapter_config.json")):
        settings = json_file.read_object(blob)
    else:
        try:
            settings = dict(json.loads(weights.checkpoint.metadata.get("lora_adapter_metadata", "{}")))
        except (ValueError, TypeError, RecursionError):
            raise HubconvError(f"{name} has damaged lora_adapter_metadata.", "Save it again.") from None
    for key, value in settings.items():
        option = key.rpartition(".")[2]
        if _changes_the_method(option, value):
            raise HubconvError(
                f"{name} has {option} = {str(value)[:50]}, which hubconv cannot bake.", _REMEDY
            )
    return settings


def _changes_the_method(option: str, value: object) -> bool:
    """Tells whether PEFT would compute something other than the base plus up @ down."""
    if option == "init_lora_weights":
        # These alter the base's weights as they start.
        return str(value).startswith(("pissa", "olora", "corda", "loftq"))
    if option == "peft_type":
        return value != "LORA"
    return option in _OTHER_SETTINGS and bool(value)


def _change(name: str, module: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Change:
    up = tensors.get("up")
    down = tensors.get("down")
    alpha = tensors.get("alpha")
    if not up and not down and tensors.keys() <= {"diff", "diff_b"}:
        return Change(module, tensors, factor=1, transposed=False)
    if not up or not down:
        raise HubconvError(f"{name} lacks the up or the down matrix of {module}.", "Save it again.")
    rank = down.shape[0] if len(down.shape) > 1 and down.count else 0
    if not rank or len(up.shape) < 2 or up.count != up.shape[0] * rank or (alpha and alpha.count != 1):
        raise HubconvError(f"The up and down matrices of {module} in {name} do not fit together.", _REMEDY)
    # A pipeline's LoRA keeps each component's settings under that component's name.
    component, _, inner = module.partition(".")
    prefix = f"{component}." if f"{component}.lora_alpha" in settings else ""
    path = inner if prefix else module.removeprefix("base_model.model.")
    stated = _by_pattern(
        name, settings.get(f"{prefix}alpha_pattern"), path, settings.get(f"{prefix}lora_alpha", rank)
    )
    if type(stated) not in (int, float) or not -1e30 < stated < 1e30:
        raise HubconvError(
            f"The alpha of {module} in {name} is not a number.", "Correct its adapter_config.json."
        )
    divisor = math.sqrt(rank) if settings.get(f"{prefix}use_rslora") else rank
    # An alpha tensor takes the place of the stated one, and is applied when it is read.
    factor = (1 if alpha else stated) / divisor
    return Change(module, tensors, factor=factor, transposed=bool(settings.get("fan_in_fan_out")))


def _by_pattern(name: str, patterns: object, path: str, default: Any) -> Any:
    """Gives the value of the first expression that matches the end of the module's path, as PEFT does."""
    if not isinstance(patterns, dict):
        return default
    for pattern, value in patterns.items():
        if re.fullmatch(r"[\w.]+", pattern) and len(patterns) <= _MAX_PATTERNS:
            if f".{path}".endswith(f".{pattern}"):
                return value
            continue
        # A stranger's expression must not be able to run for hours.
        repeats = len(re.findall(r"[*+{]", pattern))
        risky = repeats > 2 or len(re.findall(r"[?|]", pattern)) > 10 or re.search(r"\)[*+{]", pattern)
        try:
            if risky or len(pattern) > 200 or len(patterns) > _MAX_PATTERNS:
                raise re.error("too complex")
            if re.match(rf"(.*\.)?({pattern})$", path):
                return value
        except re.error as error:
            raise HubconvError(
                f"The alpha_pattern {pattern[:60]!r} of {name} is unusable ({error.msg}).", "Simplify it."
            ) from None
    return default
