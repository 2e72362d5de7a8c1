"""What every decoder has in common. Subclasses say how theirs differs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from hubconv_core.errors import HubconvError
from hubconv_core.formats.gguf import Value
from hubconv_core.llama_cpp.settings import MAX_LAYERS, Settings, invalid, unsupported
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Tensor

Keys = dict[str, Value]


class Architecture:
    # llama.cpp's name for it.
    name: ClassVar[str]
    # transformers leaves a nested config's defaults out of config.json.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The values that llama.cpp's graph assumes.
    assumes: ClassVar[Mapping[str, object]] = {"hidden_act": "silu", "attention_bias": False}
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")
    # For a block's tensors that gguf's name map lacks, or maps without a suffix.
    renames: ClassVar[Mapping[str, str]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings = settings.over(self.defaults)
        self.notes: list[str] = []
        for key, value in {"is_causal": True, **self.assumes}.items():
            settings.require(key, value)
        self.layers = settings.count("num_hidden_layers", most=MAX_LAYERS)
        self.width = settings.count("hidden_size", most=MAX_ROW_ELEMENTS)
        self.heads = settings.count("num_attention_heads", most=4096)
        self.key_heads = settings.count("num_key_value_heads", self.heads, most=4096)
        self.head_size = settings.count("head_dim", self.width // self.heads, least=2, most=4096)
        if self.head_size % 2:
            raise invalid("head_dim")

    def keys(self) -> Keys:
        """Without the architecture's name in front."""
        settings = self.settings
        return {
            "block_count": self.layers,
            "context_length": settings.count("max_position_embeddings"),
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward_length(),
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": settings.number("rms_norm_eps", 1e-6),
            **self._rope_keys(),
        }

    def feed_forward_length(self) -> int | list[int]:
        return self.settings.count("intermediate_size")

    def adapt(self, tensor: Tensor) -> Tensor:
        """The values and shape that llama.cpp expects of a tensor that has its GGUF name."""
        return tensor

    def extra_tensors(self) -> Iterator[Tensor]:
        yield from ()

    @cached_property
    def rope(self) -> Settings:
        """Of the layers with full attention, from a config of either transformers 4 or 5."""
        given = self.settings.section("rope_scaling").over(self.settings.section("rope_parameters").values)
        given = given.section("full_attention") if "full_attention" in given.values else given
        defaults = {"rope_type": given.values.get("type", "default"), "rope_theta": 1e4}
        outer = self.settings.values.keys() & {"rope_theta", "partial_rotary_factor"}
        return given.over(defaults | {key: self.settings.values[key] for key in outer})

    def _rope_keys(self) -> Keys:
        rope = self.rope
        rope.require("rope_type", *self.rope_types)
        keys: Keys = {"rope.freq_base": rope.number("rope_theta")}
        if (kind := rope.values["rope_type"]) in ("linear", "yarn"):
            keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
        return keys | (self._yarn_keys() if kind == "yarn" else {})

    def _yarn_keys(self) -> Keys:
        rope = self.rope
        for key, value in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            rope.require(key, value)

        def magnitude(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(rope.number("factor"), 1))

        wanted = magnitude(1)
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            wanted = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
        original = rope.count(
            "original_max_position_embeddings", self.settings.count("max_position_embeddings")
        )
        return {
            "rope.scaling.original_context_length": original,
            # llama.cpp applies the usual magnitude by itself.
            "rope.scaling.attn_factor": rope.number("attention_factor", wanted) / magnitude(1),
        }

    def layer_types(self, *known: str, default: Sequence[str] | None = None) -> list[str]:
        types = self.settings.values.get("layer_types", default)
        if not isinstance(types, list) or len(types) != self.layers or any(t not in known for t in types):
            raise invalid("layer_types")
        return types

    def full_attention_period(self, other: str, usual: int) -> int:
        """llama.cpp takes every Nth layer to have full attention, and the rest to be of the other type."""

        def pattern(period: int) -> list[str]:
            return [other if layer % period else "full_attention" for layer in range(1, self.layers + 1)]

        types = self.layer_types(other, "full_attention", default=pattern(usual))
        for period in (usual, *range(1, self.layers + 2)):
            if pattern(period) == types:
                return period
        raise unsupported("layer_types that follow no fixed period")

    def note_ignored_window(self) -> None:
        settings = self.settings
        if "sliding_window" in settings.values and (
            window := settings.count("sliding_window")
        ) < settings.count("max_position_embeddings"):
            self.notes.append(
                f"llama.cpp has no sliding window for this architecture, so beyond {window:,} tokens its "
                "results differ from the original's."
            )

    def expert_keys(self, size_key: str, used_key: str = "num_experts_per_tok") -> Keys:
        settings = self.settings
        count_key = "num_experts" if "num_experts" in settings.values else "num_local_experts"
        return {
            "expert_count": settings.count(count_key),
            "expert_used_count": settings.count(used_key),
            "expert_feed_forward_length": settings.count(size_key),
        }


def role_of(tensor: Tensor) -> str:
    """`attn_q` for `blk.0.attn_q.weight`."""
    return tensor.name.split(".")[2 * tensor.name.startswith("blk.")]


def check_length(tensor: Tensor, axis: int, expected: int) -> None:
    if (
        not tensor.shape
        or tensor.shape[axis] != expected
        or not tensor.count
        or max(tensor.shape[1:], default=0) > MAX_ROW_ELEMENTS
    ):
        raise HubconvError(
            f"{tensor.name} has the shape {list(tensor.shape)}, where config.json implies a side of "
            f"{expected}.",
            "Check that the config belongs to these weights.",
        )
