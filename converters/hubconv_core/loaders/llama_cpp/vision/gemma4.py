"""Gemma 4's towers for pictures: an encoder, or in the unified model only an embedder."""

from dataclasses import replace
from typing import ClassVar

from hubconv_core.loaders.llama_cpp.vision.slots import (
    Slot,
    as_patch_kernel,
    in_blocks,
    linear,
    norm,
    permute,
    reshape,
    under,
)
from hubconv_core.loaders.llama_cpp.vision.tower import (
    GELUS,
    SCALE_FACTOR,
    Sizes,
    Tower,
    TowerKeys,
    VisionTower,
)

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def clippable(tower: Tower, source: str, name: str, rows: int, columns: int) -> list[Slot]:
    """Gives a Linear layer of Gemma 4, with the bounds on its inputs and outputs if the tower has them."""
    slots = [Slot("linear.weight", "weight", (rows, columns))]
    if tower.settings.values.get("use_clipped_linears"):
        slots += [Slot(bound, bound, (), reshape(1)) for bound in _BOUNDS]
    return under(source, name, slots)


class _Gemma4Tower(VisionTower):
    shares_file = True
    normalizes = False
    usual_mean = (0.0, 0.0, 0.0)
    usual_deviation = (1.0, 1.0, 1.0)

    @property
    def image_size(self) -> int:
        return 224

    @property
    def pooled(self) -> int:
        """Gives the number of patches along each side of a token."""
        return self.settings.count("pooling_kernel_size")

    def keys(self) -> TowerKeys:
        return super().keys() | {"clip.use_gelu": True, SCALE_FACTOR: self.pooled}

    def projection(self) -> list[Slot]:
        source = "embed_vision.embedding_projection"
        return linear(source, "mm.input_projection", self.text_width, self.sizes.width, bias=False)


class Gemma4(_Gemma4Tower):
    projector = "gemma4v"
    modules = ("vision_tower", "embed_vision")
    defaults = {
        "head_dim": 64,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 16,
        "num_key_value_heads": 12,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10_240,
        "rms_norm_eps": 1e-6,
    }

    def read_sizes(self) -> Sizes:
        return self.sizes_under_usual_names(self.settings.number("rms_norm_eps"))

    def keys(self) -> TowerKeys:
        self.require_rope(100)
        self.settings.require("hidden_activation", *GELUS)
        self.settings.require("head_dim", self.head_width())
        self.settings.require("num_key_value_heads", self.sizes.heads)
        return super().keys()

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        block = [
            *norm("input_layernorm", "ln1", width, bias=False),
            *clippable(self, "self_attn.q_proj", "attn_q", width, width),
            *clippable(self, "self_attn.k_proj", "attn_k", width, width),
            *clippable(self, "self_attn.v_proj", "attn_v", width, width),
            *clippable(self, "self_attn.o_proj", "attn_out", width, width),
            *norm("self_attn.q_norm", "attn_q_norm", self.head_width(), bias=False),
            *norm("self_attn.k_norm", "attn_k_norm", self.head_width(), bias=False),
            *norm("post_attention_layernorm", "attn_post_norm", width, bias=False),
            *norm("pre_feedforward_layernorm", "ln2", width, bias=False),
            *clippable(self, "mlp.gate_proj", "ffn_gate", inner, width),
            *clippable(self, "mlp.up_proj", "ffn_up", inner, width),
            *clippable(self, "mlp.down_proj", "ffn_down", width, inner),
            *norm("post_feedforward_layernorm", "ffn_post_norm", width, bias=False),
        ]
        positions = self.settings.count("position_embedding_size")
        kernel = as_patch_kernel(width, self.patch)
        encoder = [
            Slot("patch_embedder.input_proj.weight", "patch_embd.weight", (width, 3 * self.patch**2), kernel),
            Slot("patch_embedder.position_embedding_table", "position_embd.weight", (2, positions, width)),
            *in_blocks("encoder.layers", "blk", self.sizes.layers, block),
        ]
        if self.settings.values.get("standardize"):
            encoder += [Slot(name, name, (width,)) for name in ("std_bias", "std_scale")]
        return under("vision_tower", "v", encoder) + self.projection()


class Gemma4Unified(_Gemma4Tower):
    projector = "gemma4uv"
    modules: ClassVar[tuple[str, ...]] = ("vision_embedder", "embed_vision")
    prefixes = {"vision_embedder.": "embed_vision.", "embed_vision.multimodal_embedder.": "embed_vision."}
    defaults = {
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "rms_norm_eps": 1e-6,
    }

    def read_sizes(self) -> Sizes:
        width = self.settings.count("mm_embed_dim")
        epsilon = self.settings.number("rms_norm_eps")
        return Sizes(width=width, feed_forward=0, layers=0, heads=0, epsilon=epsilon)

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        pixels = (self.patch * self.pooled) ** 2
        values = 3 * pixels
        positions = self.settings.count("mm_posemb_size")
        # transformers lists a patch's values pixel by pixel, and llama.cpp channel by channel.
        vector_by_channel = permute((pixels, 3), (1, 0), (values,))
        rows_by_channel = permute((width, pixels, 3), (0, 2, 1), (width, values))
        by_axis = permute((positions, 2, width), (1, 0, 2), (2, positions, width))
        embedder = [
            *(replace(slot, change=vector_by_channel) for slot in norm("patch_ln1", "patch_norm.1", values)),
            Slot("patch_dense.weight", "patch_embd.weight", (width, values), rows_by_channel),
            Slot("patch_dense.bias", "patch_embd.bias", (width,)),
            *norm("patch_ln2", "patch_norm.2", width),
            Slot("pos_embedding", "position_embd.weight", (positions, 2, width), by_axis),
            *norm("pos_norm", "patch_norm.3", width),
        ]
        return under("embed_vision", "v", embedder) + self.projection()
