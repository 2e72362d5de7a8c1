"""The Mamba-2 layer, which Granite 4 and Nemotron-H have between their attention layers."""

import math
from collections.abc import Mapping, Sequence

from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import (
    Architecture,
    Changes,
)
from hubconv_core.loaders.llama_cpp.changes import (
    NegatedExponential,
    Reshaped,
)
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.name_table import weights, with_biases
from hubconv_core.loaders.llama_cpp.stated import (
    Count,
    Setting,
)

MAMBA = "linear_attention"
MAMBA_NAMES = {
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    **with_biases({"conv1d": "ssm_conv1d"}),
    **weights({"in_proj": "ssm_in", "norm": "ssm_norm", "out_proj": "ssm_out"}),
}
MAMBA_SIZES: Mapping[str, Setting] = {
    Keys.SSM.CONV_KERNEL: Count("mamba_d_conv"),
    Keys.SSM.STATE_SIZE: Count("mamba_d_state"),
    Keys.SSM.GROUP_COUNT: Count("mamba_n_groups"),
    Keys.SSM.TIME_STEP_RANK: Count("mamba_n_heads"),
}
_OLDER_LAYER_TYPES = {"mamba": MAMBA, "attention": "full_attention"}


def mamba_changes(settings: ModelConfig) -> Changes:
    kernel = settings.count("mamba_d_conv")
    as_column = Reshaped(saved=(-1,), in_gguf=(-1, 1))
    return {
        "ssm_a": [NegatedExponential(), as_column],
        "ssm_d": [as_column],
        "ssm_conv1d.weight": [Reshaped(saved=(-1, 1, kernel), in_gguf=(-1, kernel))],
        "ssm_norm": [Reshaped(saved=(-1,), in_gguf=(settings.count("mamba_n_groups"), -1))],
    }


def hybrid_layer_types(model: Architecture, *further: str, default: Sequence[str] | None = None) -> list[str]:
    types = model.layer_types(MAMBA, "full_attention", *_OLDER_LAYER_TYPES, *further, default=default)
    return [_OLDER_LAYER_TYPES.get(kind, kind) for kind in types]


def require_unlimited_time_step(settings: ModelConfig) -> None:
    # JSON has no infinity, so transformers has saved it in two ways.
    settings.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
