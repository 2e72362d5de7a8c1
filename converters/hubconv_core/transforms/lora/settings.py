"""An adapter's settings, from adapter_config.json or from its file's metadata."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.source.tree import join
from hubconv_core.source.weight_sets import ADAPTER_CONFIG, WeightSet

MERGE_IT_YOURSELF = "Merge it with the tool that trained it, then convert the result."
# PEFT puts this before the model's own names.
PEFT_PREFIX = "base_model.model."
# With any of these, PEFT computes something that no change of the weights can give, or that hubconv lacks.
_OTHER_METHODS = ("use_qalora", "alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config")
# These change the base's weights as they start, by chance or by data that the adapter does not hold.
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "loftq", "astra", "lora_ga")
_MAX_PATTERNS = 5000


@dataclass(frozen=True)
class AdapterSettings:
    # The adapter's name, for messages.
    name: str
    values: Mapping[str, Any]

    @property
    def method(self) -> str:
        return str(self.values.get("peft_type", "LORA"))[:50]

    def scaling(self, module: str, rank: int) -> float:
        """Gives what multiplies the product of a module's low-rank matrices."""
        divisor = math.sqrt(rank) if self.values.get(f"{self._prefix(module)}use_rslora") else rank
        return self._alpha(module, rank) / divisor

    def stated_rank(self, module: str) -> int:
        """Gives the rank, for the methods whose tensors do not show it."""
        usual = self.values.get("init_r", self.values.get("r"))
        patterns = None if "init_r" in self.values else self.values.get("rank_pattern")
        rank = _by_pattern(self.name, patterns, module.removeprefix(PEFT_PREFIX), usual)
        if type(rank) is not int or not 0 < rank < 1e6:
            raise self.invalid(f"The rank of {module}")
        return rank

    def invalid(self, subject: str) -> HubconvError:
        return HubconvError(f"{subject} in {self.name} is not a number.", f"Correct its {ADAPTER_CONFIG}.")

    def _prefix(self, module: str) -> str:
        """A pipeline's LoRA keeps each component's settings under that component's name."""
        component = module.partition(".")[0]
        return f"{component}." if f"{component}.lora_alpha" in self.values else ""

    def _alpha(self, module: str, rank: int) -> float:
        prefix = self._prefix(module)
        usual = self.values.get(f"{prefix}lora_alpha", self.values.get("alpha", rank))
        path = module.removeprefix(prefix or PEFT_PREFIX)
        alpha: float = _by_pattern(self.name, self.values.get(f"{prefix}alpha_pattern"), path, usual)
        if type(alpha) not in (int, float) or not -1e30 < alpha < 1e30:
            raise self.invalid(f"The alpha of {module}")
        return alpha


def read_settings(weights: WeightSet, name: str) -> AdapterSettings:
    if blob := weights.tree.files.get(join(weights.folder, ADAPTER_CONFIG)):
        values = json_file.read_object(blob)
    else:
        try:
            values = dict(json.loads(weights.checkpoint.metadata.get("lora_adapter_metadata", "{}")))
        except (ValueError, TypeError, RecursionError):
            raise HubconvError(f"{name} has damaged lora_adapter_metadata.", "Save it again.") from None
    for key, value in values.items():
        option = key.rpartition(".")[2]
        has_unrepeatable_start = option == "init_lora_weights" and str(value).startswith(_UNREPEATABLE_STARTS)
        if has_unrepeatable_start or (option in _OTHER_METHODS and value):
            raise HubconvError(
                f"{name} has {option} = {str(value)[:50]}, which hubconv cannot bake.", MERGE_IT_YOURSELF
            )
    return AdapterSettings(name, values)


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
