"""Qwen's towers, which take a picture of any size as two equal frames and merge each 2 x 2 patches."""

import math
from dataclasses import replace
from functools import partial

from hubconv_core.loaders.llama_cpp.model_config import MAX_LAYERS, invalid, unsupported
from hubconv_core.loaders.llama_cpp.vision.slots import Slot, in_blocks, linear, norm, permute, under
from hubconv_core.loaders.llama_cpp.vision.tower import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    MAX_IMAGE_SIZE,
    SPATIAL_MERGE_SIZE,
    Sizes,
    TowerKeys,
    VisionTower,
)
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import some_rows

_FRAMES = 2
_MERGE = 2
_WINDOW = 112
_EPSILON = 1e-6


def _frame(number: int, kernel: Tensor) -> Tensor:
    """Takes one frame's 2-D kernel out of the 3-D one."""
    width, channels, frames, rows, columns = kernel.shape
    by_frame = permute(kernel.shape, (2, 0, 1, 3, 4), (frames * width, channels, rows, columns))(kernel)
    return some_rows(kernel.name, by_frame, range(number * width, (number + 1) * width))


def _third(number: int, fused: Tensor) -> Tensor:
    rows = fused.shape[0] // 3
    return some_rows(fused.name, fused, range(number * rows, (number + 1) * rows))


class _QwenTower(VisionTower):
    modules = ("visual",)
    assumes = {"spatial_merge_size": _MERGE, "temporal_patch_size": _FRAMES}
    usual_mean = CLIP_MEAN
    usual_deviation = CLIP_DEVIATION

    @property
    def image_size(self) -> int:
        return 560

    @property
    def merged_width(self) -> int:
        return self.sizes.width * _MERGE**2

    def read_sizes(self) -> Sizes:
        return self.sizes_with(self.settings.count("hidden_size"), self.settings.count("intermediate_size"))

    def sizes_with(self, width: int, feed_forward: int) -> Sizes:
        layers = self.settings.count("depth", most=MAX_LAYERS)
        heads = self.settings.count("num_heads")
        return Sizes(width=width, feed_forward=feed_forward, layers=layers, heads=heads, epsilon=_EPSILON)

    def keys(self) -> TowerKeys:
        self.require_rope(10_000)
        return super().keys() | self.activation_keys()

    def patch_kernels(self) -> list[Slot]:
        shape = (self.sizes.width, 3, _FRAMES, self.patch, self.patch)
        return [
            Slot("visual.patch_embed.proj.weight", name, shape, partial(_frame, number))
            for number, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1"))
        ]

    def attention_in_thirds(self) -> list[Slot]:
        width = self.sizes.width
        slots = [
            replace(slot, change=partial(_third, number))
            for number, name in enumerate(("attn_q", "attn_k", "attn_v"))
            for slot in linear("attn.qkv", name, 3 * width, width)
        ]
        return slots + linear("attn.proj", "attn_out", width, width)

    def merger(self, first: str, second: str) -> list[Slot]:
        return [
            *linear(f"visual.merger.{first}", "mm.0", self.merged_width, self.merged_width),
            *linear(f"visual.merger.{second}", "mm.2", self.text_width, self.merged_width),
        ]


class Qwen2Vl(_QwenTower):
    projector = "qwen2vl_merger"
    defaults = {
        "depth": 32,
        "embed_dim": 1280,
        "hidden_act": "quick_gelu",
        "mlp_ratio": 4,
        "num_heads": 16,
        "patch_size": 14,
    }

    def read_sizes(self) -> Sizes:
        # Its `hidden_size` is the language model's.
        width = self.settings.count("embed_dim")
        return self.sizes_with(width, int(width * self.settings.number("mlp_ratio")))

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        block = [
            *norm("norm1", "ln1", width),
            *self.attention_in_thirds(),
            *norm("norm2", "ln2", width),
            *linear("mlp.fc1", "ffn_up", inner, width),
            *linear("mlp.fc2", "ffn_down", width, inner),
        ]
        return [
            *self.patch_kernels(),
            *in_blocks("visual.blocks", "v.blk", self.sizes.layers, self.against_swapping(block)),
            *norm("visual.merger.ln_q", "v.post_ln", width),
            *self.merger("mlp.0", "mlp.2"),
        ]


class Qwen25Vl(_QwenTower):
    projector = "qwen2.5vl_merger"
    assumes = {**_QwenTower.assumes, "window_size": _WINDOW}
    defaults = {
        "depth": 32,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "hidden_act": "silu",
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "num_heads": 16,
        "patch_size": 14,
    }

    @property
    def patch(self) -> int:
        return self.settings.count("patch_size", most=_WINDOW // _MERGE)

    def keys(self) -> TowerKeys:
        return super().keys() | {"clip.vision.n_wa_pattern": self._period_of_full_attention()}

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        block = [
            *norm("norm1", "ln1", width, bias=False),
            *self.attention_in_thirds(),
            *norm("norm2", "ln2", width, bias=False),
            *linear("mlp.gate_proj", "ffn_gate", inner, width),
            *linear("mlp.up_proj", "ffn_up", inner, width),
            *linear("mlp.down_proj", "ffn_down", width, inner),
        ]
        return [
            *self.patch_kernels(),
            *in_blocks("visual.blocks", "v.blk", self.sizes.layers, self.against_swapping(block)),
            *norm("visual.merger.ln_q", "v.post_ln", width, bias=False),
            *self.merger("mlp.0", "mlp.2"),
        ]

    def _period_of_full_attention(self) -> int:
        """Gives n, where every nth block attends to the whole picture and the others to a window."""
        layers = self.sizes.layers
        numbers = sorted({each for each in self.settings.counts("fullatt_block_indexes") if each < layers})
        period = min(numbers, default=layers) + 1
        if numbers != list(range(period - 1, layers, period)):
            raise unsupported(f"fullatt_block_indexes = {numbers}, which are not evenly spaced")
        return period


class Qwen35(_QwenTower):
    projector = "qwen3vl_merger"
    defaults = {
        "depth": 27,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "patch_size": 16,
    }

    @property
    def image_size(self) -> int:
        return min(self._positions_per_side * self.patch, MAX_IMAGE_SIZE)

    def keys(self) -> TowerKeys:
        return super().keys() | {SPATIAL_MERGE_SIZE: _MERGE}

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        block = [
            *norm("norm1", "ln1", width),
            *linear("attn.qkv", "attn_qkv", 3 * width, width),
            *linear("attn.proj", "attn_out", width, width),
            *norm("norm2", "ln2", width),
            *linear("mlp.linear_fc1", "ffn_up", inner, width),
            *linear("mlp.linear_fc2", "ffn_down", width, inner),
        ]
        return [
            *self.patch_kernels(),
            Slot("visual.patch_embed.proj.bias", "v.patch_embd.bias", (width,)),
            Slot("visual.pos_embed.weight", "v.position_embd.weight", (self._positions_per_side**2, width)),
            *in_blocks("visual.blocks", "v.blk", self.sizes.layers, block),
            *norm("visual.merger.norm", "v.post_ln", width),
            *self.merger("linear_fc1", "linear_fc2"),
        ]

    @property
    def _positions_per_side(self) -> int:
        return math.isqrt(self.settings.count("num_position_embeddings"))


class Qwen3Vl(Qwen35):
    """It also feeds the outputs of a few blocks to the language model's first layers, as its "deep stack"."""

    defaults = {**Qwen35.defaults, "deepstack_visual_indexes": [8, 16, 24]}

    def keys(self) -> TowerKeys:
        tapped = self._tapped_blocks()
        flags = [number in tapped for number in range(self.sizes.layers)]
        return super().keys() | {"clip.vision.is_deepstack_layers": flags}

    def slots(self) -> list[Slot]:
        merger = [
            *norm("norm", "norm", self.merged_width),
            *linear("linear_fc1", "fc1", self.merged_width, self.merged_width),
            *linear("linear_fc2", "fc2", self.text_width, self.merged_width),
        ]
        slots = super().slots()
        for place, block in enumerate(self._tapped_blocks()):
            slots += under(f"visual.deepstack_merger_list.{place}", f"v.deepstack.{block}", merger)
        return slots

    def _tapped_blocks(self) -> list[int]:
        numbers = self.settings.counts("deepstack_visual_indexes")
        if len(set(numbers)) < len(numbers) or max(numbers, default=0) >= self.sizes.layers:
            raise invalid("deepstack_visual_indexes")
        return numbers
