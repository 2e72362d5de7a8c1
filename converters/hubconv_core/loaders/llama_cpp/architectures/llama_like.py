"""What most decoders share with Llama: its names, grouped attention with rope, and perhaps experts.

The keys and tensor changes in this package follow conversion/ and src/models/ of llama.cpp at f5e6915.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np
from gguf import Keys

from hubconv_core.loaders.llama_cpp.architecture import (
    Architecture,
    Assumptions,
    Changes,
    OwnNames,
    periodic_layers,
)
from hubconv_core.loaders.llama_cpp.architectures import names
from hubconv_core.loaders.llama_cpp.changes import Cut, RowOrder
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig, invalid, unsupported
from hubconv_core.loaders.llama_cpp.name_table import Names
from hubconv_core.loaders.llama_cpp.rope import USUAL_YARN, Rope, restored_rope
from hubconv_core.loaders.llama_cpp.stated import Count, ModelKeys, Number, Setting, Settings, StoredModel
from hubconv_core.tensor import Tensor

RMS_NORM: Mapping[str, Setting] = {Keys.Attention.LAYERNORM_RMS_EPS: Number("rms_norm_eps")}
LAYER_NORM: Mapping[str, Setting] = {Keys.Attention.LAYERNORM_EPS: Number("layer_norm_eps")}
EXPERT_COUNTS: Mapping[str, Setting] = {
    Keys.LLM.EXPERT_COUNT: Count("num_experts"),
    Keys.LLM.EXPERT_USED_COUNT: Count("num_experts_per_tok"),
}
EXPERTS = {**EXPERT_COUNTS, Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: Count("moe_intermediate_size")}
# For the models that have no dense feed-forward, and so one size.
EXPERTS_OF_USUAL_SIZE = {**EXPERT_COUNTS, Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: Count("intermediate_size")}
LOCAL_EXPERTS: OwnNames = {"num_experts": ("num_local_experts", "num_experts")}
SLIDING = "sliding_attention"


class LlamaLike(Architecture):
    outer_names: ClassVar[Names] = names.EMBEDDING_AND_NORM
    block_names: ClassVar[Names] = names.NORMS | names.ATTENTION | names.FEED_FORWARD
    head_names: ClassVar[Names] = names.LM_HEAD
    other_block_names: ClassVar[Names] = names.EXPERTS_AS_ALSO_SAVED
    own_setting_names: ClassVar[OwnNames] = {"num_experts": ("num_experts", "num_local_experts")}
    assumes: ClassVar[Assumptions] = {"hidden_act": "silu", "attention_bias": False}
    # The epsilon of its norms.
    norm: ClassVar[Mapping[str, Setting]] = RMS_NORM
    # Whether llama.cpp reads the head size, and does not derive it from the width.
    has_free_head_size: ClassVar[bool] = True

    # With none, it has no rope.
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")
    # The values of YaRN's settings that llama.cpp computes as transformers does.
    yarn_assumes: ClassVar[Assumptions] = USUAL_YARN
    # Whether `partial_rotary_factor` may leave a part of each head unrotated.
    rotates_part: ClassVar[bool] = False
    # Whether llama.cpp rotates neighbours where transformers rotates a head's halves against each other.
    rotates_neighbours: ClassVar[bool] = False

    # Unless a key says otherwise, llama.cpp gives every Nth layer full attention and the others a window.
    window_period: ClassVar[int | None] = None
    # Whether transformers has a window for it that llama.cpp lacks.
    has_ignored_window: ClassVar[bool] = False

    def __init__(self, settings: ModelConfig) -> None:
        super().__init__(settings)
        self.settings = settings = self.settings.over({"rms_norm_eps": 1e-6, "layer_norm_eps": 1e-5})
        self.key_heads = settings.count("num_key_value_heads", self.heads, most=4096)
        self.head_size = settings.count("head_dim", self.width // self.heads, least=2, most=4096)
        if self.head_size % 2:
            raise invalid("head_dim")
        if self.head_size * self.heads != self.width and not self.has_free_head_size:
            raise unsupported(f"head_dim = {self.head_size}")
        if self.has_ignored_window:
            self._note_ignored_window()

    def attention_keys(self) -> ModelKeys:
        keys: ModelKeys = {
            Keys.Attention.HEAD_COUNT_KV: self.key_heads,
            Keys.Attention.KEY_LENGTH: self.head_size,
            Keys.Attention.VALUE_LENGTH: self.head_size,
            **{key: setting.read(self.settings) for key, setting in self.norm.items()},
        }
        if self.rope_types:
            keys |= self.rope.keys()
        if self.rope_types and (self.rotates_part or self.rotates_neighbours):
            keys[Keys.Rope.DIMENSION_COUNT] = self.rope.size
        return keys | self.window_keys()

    def window_keys(self) -> ModelKeys:
        if self.window_period is None:
            return {}
        usual = self.settings.count("sliding_window_pattern", self.window_period)
        return {
            Keys.Attention.SLIDING_WINDOW: self.settings.count("sliding_window"),
            Keys.Attention.SLIDING_WINDOW_PATTERN: self.full_attention_period(SLIDING, usual),
        }

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored) | stored.settings(cls.norm)
        heads = settings["num_attention_heads"]
        head_size = stored.get(Keys.Attention.KEY_LENGTH, settings["hidden_size"] // heads)
        settings["num_key_value_heads"] = stored.largest(Keys.Attention.HEAD_COUNT_KV, heads)
        settings["head_dim"] = head_size
        if cls.rope_types:
            settings["rope_parameters"] = restored_rope(stored, head_size)
        if cls.has_ignored_window:
            settings["sliding_window"] = stored.get(Keys.Attention.SLIDING_WINDOW, 0) or None
        if cls.window_period:
            layers = settings["num_hidden_layers"]
            pattern = stored.get(Keys.Attention.SLIDING_WINDOW_PATTERN, cls.window_period)
            settings["sliding_window"] = stored.get(Keys.Attention.SLIDING_WINDOW)
            settings["layer_types"] = restored_layer_types(pattern, layers)
        return settings

    def required_tensors(self) -> Iterable[str]:
        keys = self.keys()
        for layer in range(self.layers):
            yield f"blk.{layer}.ffn_down{'_exps' if self.has_experts(layer, keys) else ''}.weight"

    def has_experts(self, layer: int, keys: ModelKeys) -> bool:
        dense_layers = keys.get(Keys.LLM.LEADING_DENSE_BLOCK_COUNT, 0)
        return (
            bool(keys.get(Keys.LLM.EXPERT_COUNT)) and isinstance(dense_layers, int) and layer >= dense_layers
        )

    def changes(self) -> Changes:
        if not self.rotates_neighbours:
            return {}
        pairs = np.arange(self.head_size).reshape(2, -1).T.ravel()
        return {"attn_q": [RowOrder(pairs, self.heads)], "attn_k": [RowOrder(pairs, self.key_heads)]}

    def cuts(self) -> dict[str, Cut]:
        return {"ffn_gate_up_exps": Cut({"ffn_gate_exps": 1, "ffn_up_exps": 1}, axis=1)}

    def extra_tensors(self) -> Iterator[Tensor]:
        if self.rope_types:
            yield from self.rope.tensors()

    @cached_property
    def rope(self) -> Rope:
        """Gives the rope of the layers with full attention, from a config of transformers 4 or 5."""
        given = self.stated_rope()
        stated = self.settings.values
        defaults = {"rope_type": given.values.get("type", "default"), "rope_theta": 1e4}
        defaults |= {key: stated[key] for key in stated.keys() & {"rope_theta", "partial_rotary_factor"}}
        # This one alone wins over the rope's own.
        overriding = {key: stated[key] for key in stated.keys() & {"original_max_position_embeddings"}}
        parameters = ModelConfig({**defaults, **given.values, **overriding})
        parameters.require("rope_type", *self.rope_types)
        if not self.rotates_part:
            parameters.require("partial_rotary_factor", 1)
        if parameters.values["rope_type"] == "yarn":
            for key, value in self.yarn_assumes.items():
                parameters.require(key, value)
        rope = Rope(parameters, self.head_size, self.context_length())
        self.notes += rope.notes()
        return rope

    def stated_rope(self) -> ModelConfig:
        """Gives the block that transformers reads. The older `rope_scaling` replaces all of the newer one."""
        older = self.settings.section("rope_scaling")
        newer = self.settings.section("rope_parameters")
        theta = older.values.get("rope_theta", self.settings.values.get("rope_theta", 1e4))
        if older.values and newer.values.get("rope_theta", theta) != theta:
            self.notes.append(
                "config.json has a rope_scaling, so transformers ignores its rope_parameters and the "
                "rope_theta in them. So does this file. To keep that theta, move the scaling into "
                "rope_parameters."
            )
        given = older if older.values else newer
        return given.section("full_attention") if "full_attention" in given.values else given

    def _note_ignored_window(self) -> None:
        settings = self.settings
        if not settings.values.get("sliding_window") or not settings.values.get("use_sliding_window", True):
            return
        window = settings.count("sliding_window")
        if window < self.context_length():
            self.notes.append(
                f"llama.cpp has no sliding window for this architecture, so beyond {window:,} tokens its "
                "results differ from the original's."
            )


class WithTwoRopes(LlamaLike):
    """A model whose layers with a window have a plain rope of their own."""

    def stated_rope(self) -> ModelConfig:
        """Lays `rope_scaling` over the settings for full attention, as these models' configs do."""
        newer = self.settings.section("rope_parameters").section("full_attention")
        return self.settings.section("rope_scaling").over(newer.values or {"rope_type": "default"})

    def window_keys(self) -> ModelKeys:
        return super().window_keys() | {Keys.Rope.FREQ_BASE_SWA: self.local_theta()}

    def local_theta(self) -> float:
        local = self.settings.section("rope_parameters").section(SLIDING)
        local.require("rope_type", "default")
        return local.number("rope_theta", self.settings.values.get("rope_local_base_freq"))

    @classmethod
    def restored_settings(cls, stored: StoredModel) -> Settings:
        settings = super().restored_settings(stored)
        full = settings["rope_parameters"]
        usual = cls.defaults.get("rope_local_base_freq", full["rope_theta"])
        local = {"rope_type": "default", "rope_theta": stored.get(Keys.Rope.FREQ_BASE_SWA, usual)}
        return settings | {"rope_parameters": {"full_attention": full, SLIDING: local}}


def restored_layer_types(pattern: int | list[bool], layers: int, *, is_full_first: bool = False) -> list[str]:
    """Gives the `layer_types` for a period, or for a list of which layers have a window."""
    if isinstance(pattern, list):
        return [SLIDING if has_window else "full_attention" for has_window in pattern]
    return periodic_layers(layers, pattern, SLIDING, is_full_first=is_full_first)
