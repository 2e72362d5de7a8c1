"""Rotary position embeddings: a config's `rope_parameters` as a GGUF's keys and tensors, and back."""

import math
from collections.abc import Iterator

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, invalid, unsupported
from hubconv_core.loaders.llama_cpp.stated import ModelKeys, Settings, StoredModel
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.tensor_views import constant

# llama.cpp's YaRN has these built in.
USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_MAX_FACTORS = 2048
_MAX_LLAMA3_FACTOR = 1024
# llama.cpp's converter copies these from the config.
_YARN_AS_STATED = {
    Keys.Rope.SCALING_YARN_ATTN_FACTOR: "attention_factor",
    Keys.Rope.SCALING_YARN_BETA_FAST: "beta_fast",
    Keys.Rope.SCALING_YARN_BETA_SLOW: "beta_slow",
}


class Rope:
    def __init__(self, parameters: ModelConfig, head_size: int, context: int) -> None:
        self.parameters = parameters
        self.kind = parameters.values["rope_type"]
        self.theta = parameters.number("rope_theta")
        # How many of a head's values are rotated.
        self.size = int(head_size * min(parameters.number("partial_rotary_factor", 1), 1))
        if self.size % 2 or not self.size:
            raise unsupported(f"a rope over {self.size} of a head's values")
        self._context = context

    def keys(self) -> ModelKeys:
        keys: ModelKeys = {Keys.Rope.FREQ_BASE: self.theta}
        if self.kind in ("linear", "yarn"):
            keys[Keys.Rope.SCALING_TYPE] = self.kind
            keys[Keys.Rope.SCALING_FACTOR] = self.parameters.number("factor")
        if self.kind == "yarn":
            keys[Keys.Rope.SCALING_ORIG_CTX_LEN] = self._original_context
            # llama.cpp applies the usual magnitude by itself.
            keys[Keys.Rope.SCALING_ATTN_FACTOR] = self.yarn_magnitude / self.magnitude(1)
        if self.kind == "longrope":
            keys[Keys.Rope.SCALING_TYPE] = self.kind
            keys[Keys.Rope.SCALING_ORIG_CTX_LEN] = self._original_context
            keys[Keys.Rope.SCALING_ATTN_FACTOR] = self._longrope_magnitude()
        return keys

    def tensors(self) -> Iterator[Tensor]:
        """Yields the factors that each frequency is divided by, for the kinds that no key describes."""
        if self.kind == "llama3":
            yield constant("rope_freqs.weight", self.llama3_factors())
        if self.kind == "longrope":
            yield constant("rope_factors_long.weight", self._listed_factors("long_factor"))
            yield constant("rope_factors_short.weight", self._listed_factors("short_factor"))

    def notes(self) -> Iterator[str]:
        if self.kind == "longrope" and self._original_context < self._context:
            yield (
                f"This model's rope changes beyond {self._original_context:,} tokens. llama.cpp goes by the "
                "context that is set, and not by the text's length, so with a larger `-c` its results differ "
                "a little from the original's for short texts."
            )

    def magnitude(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.parameters.number("factor"), 1))

    @property
    def yarn_magnitude(self) -> float:
        """Gives what transformers multiplies the rotated values by."""
        given = self.parameters
        usual = self.magnitude(1)
        if given.values.get("mscale") and given.values.get("mscale_all_dim"):
            usual = self.magnitude(given.number("mscale")) / self.magnitude(given.number("mscale_all_dim"))
        return given.number("attention_factor", usual)

    def llama3_factors(self) -> NDArray[np.float64]:
        given = self.parameters
        low = given.number("low_freq_factor")
        high = given.number("high_freq_factor")
        if high < low:
            raise invalid("high_freq_factor")
        frequencies = self.theta ** -(np.arange(0, self.size, 2) / self.size)
        turns = frequencies * given.count("original_max_position_embeddings") / (2 * math.pi)
        # Llama 4 Scout has the same number for both, and so no frequency in between.
        unscaled_share = np.clip((turns - low) / max(high - low, 1e-30), 0, 1)
        return np.asarray(1 / (unscaled_share + (1 - unscaled_share) / given.number("factor")))

    @property
    def _original_context(self) -> int:
        return self.parameters.count("original_max_position_embeddings", self._context, least=2)

    def _longrope_magnitude(self) -> float:
        factor = max(self.parameters.number("factor", self._context / self._original_context), 1)
        usual = math.sqrt(1 + math.log(factor) / math.log(self._original_context))
        return self.parameters.number("attention_factor", usual)

    def _listed_factors(self, key: str) -> list[float]:
        listed = self.parameters.values.get(key)
        if not isinstance(listed, list) or len(listed) != self.size // 2:
            raise invalid(key)
        return [ModelConfig({key: each}).number(key) for each in listed]


def restored_rope(stored: StoredModel, head_size: int) -> Settings:
    """Gives the `rope_parameters` with which transformers rotates as llama.cpp does."""
    size = stored.get(Keys.Rope.DIMENSION_COUNT, head_size)
    parameters: Settings = {"rope_type": "default", "rope_theta": stored.get(Keys.Rope.FREQ_BASE, 1e4)}
    if size != head_size:
        parameters["partial_rotary_factor"] = size / head_size
    context = stored.get(Keys.LLM.CONTEXT_LENGTH)
    original = {"original_max_position_embeddings": stored.get(Keys.Rope.SCALING_ORIG_CTX_LEN, context)}
    magnitude = stored.get(Keys.Rope.SCALING_ATTN_FACTOR, 1.0)
    if "rope_freqs.weight" in stored.tensors:
        return parameters | _restored_factors(parameters, _factors(stored, "rope_freqs"), head_size, context)
    if "rope_factors_long.weight" in stored.tensors:
        factors = {f"{side}_factor": _factors(stored, f"rope_factors_{side}") for side in ("long", "short")}
        return parameters | {"rope_type": "longrope", "attention_factor": magnitude} | factors | original
    kind = stored.get(Keys.Rope.SCALING_TYPE, "linear")
    factor = stored.get(Keys.Rope.SCALING_FACTOR, 0) or stored.get("{arch}.rope.scale_linear", 0)
    if kind == "none" or factor in (0, 1):
        return parameters
    parameters |= {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return parameters
    parameters |= original
    parameters |= {name: stored.get(key) for key, name in _YARN_AS_STATED.items() if key in stored.keys}
    if magnitude != 1:
        usual = Rope(ModelConfig(parameters), head_size, context).magnitude(1)
        parameters["attention_factor"] = magnitude * usual
    return parameters


def _restored_factors(plain: Settings, factors: list[float], head_size: int, context: int) -> Settings:
    """Finds Llama's own settings if they give these factors. LongRoPE can state any others."""
    factor = min(max(factors), _MAX_LLAMA3_FACTOR)
    for high in (4.0, 1.0):
        scaling = {"rope_type": "llama3", "factor": factor, **_LLAMA3, "high_freq_factor": high}
        expected = Rope(ModelConfig(plain | scaling), head_size, context).llama3_factors()
        if expected.size == len(factors) and np.allclose(expected, factors, rtol=1e-4):
            return scaling
    listed = {"long_factor": factors, "short_factor": factors, "original_max_position_embeddings": context}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, **listed}


def _factors(stored: StoredModel, role: str) -> list[float]:
    tensor = stored.tensors[f"{role}.weight"]
    if tensor.count > _MAX_FACTORS:
        raise ValueError(f"{tensor.name} is longer than any head")
    return [float(factor) for factor in Reader().whole_values(tensor)]
