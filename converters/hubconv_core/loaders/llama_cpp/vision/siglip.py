"""The towers that are a SigLIP encoder and a projector: those of Gemma 3, SmolVLM and LFM2-VL."""

import math
from typing import ClassVar

from hubconv_core.loaders.llama_cpp.model_config import unsupported
from hubconv_core.loaders.llama_cpp.vision.slots import Slot, as_patch_kernel, in_blocks, linear, norm
from hubconv_core.loaders.llama_cpp.vision.tower import GELUS, SCALE_FACTOR, Sizes, TowerKeys, VisionTower
from hubconv_core.tensor_views import mapped

# By Pillow's numbers for them.
_RESIZE_ALGORITHMS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
_MAX_TILES = 256
_MAX_FACTOR = 64


class _Siglip(VisionTower):
    # The encoder is the first.
    modules: ClassVar[tuple[str, ...]] = ("vision_tower", "multi_modal_projector")
    prefixes = {"vision_tower.vision_model.": "vision_tower."}
    defaults = {
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 768,
        "image_size": 224,
        "intermediate_size": 3072,
        "layer_norm_eps": 1e-6,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "patch_size": 16,
    }

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch

    def read_sizes(self) -> Sizes:
        return self.sizes_under_usual_names(self.settings.number("layer_norm_eps"))

    def keys(self) -> TowerKeys:
        self.head_width()
        return super().keys() | self.activation_keys()

    def block(self) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        return [
            *norm("layer_norm1", "ln1", width),
            *linear("self_attn.q_proj", "attn_q", width, width),
            *linear("self_attn.k_proj", "attn_k", width, width),
            *linear("self_attn.v_proj", "attn_v", width, width),
            *linear("self_attn.out_proj", "attn_out", width, width),
            *norm("layer_norm2", "ln2", width),
            *linear("mlp.fc1", "ffn_up", inner, width),
            *linear("mlp.fc2", "ffn_down", width, inner),
        ]

    def patch_kernel(self, source: str) -> Slot:
        return Slot(source, "v.patch_embd.weight", (self.sizes.width, 3, self.patch, self.patch))

    def encoder(self, block: list[Slot]) -> list[Slot]:
        top = self.modules[0]
        width = self.sizes.width
        positions = self.patches_per_side**2
        return [
            self.patch_kernel(f"{top}.embeddings.patch_embedding.weight"),
            Slot(f"{top}.embeddings.patch_embedding.bias", "v.patch_embd.bias", (width,)),
            Slot(f"{top}.embeddings.position_embedding.weight", "v.position_embd.weight", (positions, width)),
            *in_blocks(f"{top}.encoder.layers", "v.blk", self.sizes.layers, block),
            *norm(f"{top}.post_layernorm", "v.post_ln", width),
        ]


class Gemma3(_Siglip):
    projector = "gemma3"

    def keys(self) -> TowerKeys:
        tokens = self.config.count("mm_tokens_per_image", 256)
        pooled = self.patches_per_side // math.isqrt(tokens)
        if tokens * pooled**2 != self.patches_per_side**2:
            raise unsupported(f"mm_tokens_per_image = {tokens}, which does not divide the picture's patches")
        return super().keys() | {SCALE_FACTOR: pooled}

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        return [
            *self.encoder(self.against_swapping(self.block())),
            # Gemma stores a norm's weights less one. SigLIP's own are as usual.
            Slot(
                "multi_modal_projector.mm_soft_emb_norm.weight",
                "mm.soft_emb_norm.weight",
                (width,),
                lambda tensor: mapped(tensor, lambda values: values + 1),
            ),
            Slot(
                "multi_modal_projector.mm_input_projection_weight",
                "mm.input_projection.weight",
                (width, self.text_width),
            ),
        ]


class Idefics3(_Siglip):
    """SmolVLM's is the same."""

    projector = "idefics3"
    modules = ("vision_model", "connector")
    defaults = {**_Siglip.defaults, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}

    def keys(self) -> TowerKeys:
        if self.patches_per_side % self._factor:
            raise unsupported(f"scale_factor = {self._factor}, which does not divide the picture's patches")
        tile = self.preprocessor.longest_edge("max_image_size", self.image_size)
        if tile != self.image_size:
            raise unsupported(f"a max_image_size of {tile} and an image_size of {self.image_size}")
        # A picture is scaled to this length, and then cut into tiles of `image_size`.
        longest_edge = self.image_size
        if self.preprocessor.values.get("do_image_splitting", True):
            longest_edge = self.preprocessor.longest_edge("size", 1456)
        return super().keys() | {SCALE_FACTOR: self._factor, "clip.vision.preproc_image_size": longest_edge}

    def slots(self) -> list[Slot]:
        merged = self.sizes.width * self._factor**2
        return [
            *self.encoder(self.against_swapping(self.block())),
            *linear("connector.modality_projection.proj", "mm.model.fc", self.text_width, merged, bias=False),
        ]

    @property
    def _factor(self) -> int:
        return self.config.count("scale_factor", 2, least=2, most=_MAX_FACTOR)


class Lfm2Vl(_Siglip):
    """It has SigLIP 2, which takes a picture of any size and stretches its position embedding to fit."""

    projector = "lfm2"

    @property
    def image_size(self) -> int:
        return 256

    @property
    def patches_per_side(self) -> int:
        return math.isqrt(self.settings.count("num_patches", 256))

    def keys(self) -> TowerKeys:
        self.config.require("projector_hidden_act", *GELUS)
        if not self.config.values.get("projector_bias", True):
            raise unsupported("a projector that has no biases")
        return super().keys() | {SCALE_FACTOR: self._factor} | self._tiling_keys()

    def patch_kernel(self, source: str) -> Slot:
        width = self.sizes.width
        shape = (width, 3 * self.patch**2)
        return Slot(source, "v.patch_embd.weight", shape, as_patch_kernel(width, self.patch))

    def slots(self) -> list[Slot]:
        merged = self.sizes.width * self._factor**2
        inner = self.config.count("projector_hidden_size", 2560)
        slots = [
            *self.encoder(self.block()),
            *linear("multi_modal_projector.linear_1", "mm.1", inner, merged),
            *linear("multi_modal_projector.linear_2", "mm.2", self.text_width, inner),
        ]
        if self.config.values.get("projector_use_layernorm", True):
            slots += norm("multi_modal_projector.layer_norm", "mm.input_norm", merged)
        return slots

    @property
    def _factor(self) -> int:
        return self.config.count("downsample_factor", 2, least=2, most=_MAX_FACTOR)

    def _tiling_keys(self) -> TowerKeys:
        given = self.preprocessor
        fewest = 1
        most = 1
        if given.values.get("do_image_splitting", True):
            fewest = given.count("min_tiles", 2)
            most = given.count("max_tiles", 10)
        if not fewest <= most <= _MAX_TILES:
            raise given.invalid("max_tiles")
        algorithm = _RESIZE_ALGORITHMS.get(given.count("resample", 2))
        if algorithm is None:
            raise given.invalid("resample")
        return {
            "clip.vision.image_resize_algo": algorithm,
            "clip.vision.preproc_min_tiles": fewest,
            "clip.vision.preproc_max_tiles": most,
            "clip.vision.preproc_tile_size": given.count("tile_size", 512),
            "clip.vision.preproc_max_pixels_tolerance": given.number("max_pixels_tolerance", 2),
        }
