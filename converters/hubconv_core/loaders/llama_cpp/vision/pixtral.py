"""Mistral 3's tower, Pixtral, which takes a picture of any size and ends each row with a token."""

from dataclasses import replace

from hubconv_core.errors import HubconvError
from hubconv_core.formats import json_file
from hubconv_core.loaders.llama_cpp.vision.preprocessor import PREPROCESSOR_FILES
from hubconv_core.loaders.llama_cpp.vision.slots import Slot, in_blocks, linear, norm, permute, under
from hubconv_core.loaders.llama_cpp.vision.tower import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    GELUS,
    SPATIAL_MERGE_SIZE,
    Sizes,
    TowerKeys,
    VisionTower,
)
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import some_rows

_END_OF_ROW = "[IMG_BREAK]"
_TOKENIZER = "tokenizer.json"
_MAX_TOKENIZER_VALUES = 4_000_000
_EPSILON = 1e-5


class Pixtral(VisionTower):
    projector = "pixtral"
    modules = ("vision_tower", "multi_modal_projector")
    reads = (*PREPROCESSOR_FILES, _TOKENIZER)
    usual_mean = CLIP_MEAN
    usual_deviation = CLIP_DEVIATION
    defaults = {
        "hidden_act": "gelu",
        "hidden_size": 1024,
        "image_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_hidden_layers": 24,
        "patch_size": 16,
    }

    def read_sizes(self) -> Sizes:
        return self.sizes_under_usual_names(_EPSILON)

    def keys(self) -> TowerKeys:
        self.require_rope(10_000)
        self.config.require("projector_hidden_act", *GELUS)
        self.config.require("vision_feature_layer", -1, [-1])
        # The projector's norm has the language model's epsilon, and in llama.cpp the tower's.
        self.config.section("text_config").require("rms_norm_eps", _EPSILON, 1e-6)
        return super().keys() | self.activation_keys() | {SPATIAL_MERGE_SIZE: self._merge}

    def slots(self) -> list[Slot]:
        width = self.sizes.width
        inner = self.sizes.feed_forward
        # transformers rotates a head's two halves against each other, and llama.cpp its neighbouring pairs.
        halves = (self.sizes.heads, 2, self.head_width() // 2, width)
        in_pairs = permute(halves, (0, 2, 1, 3), (width, width))
        block = [
            *norm("attention_norm", "ln1", width, bias=False),
            Slot("attention.q_proj.weight", "attn_q.weight", (width, width), in_pairs),
            Slot("attention.k_proj.weight", "attn_k.weight", (width, width), in_pairs),
            *linear("attention.v_proj", "attn_v", width, width, bias=False),
            *linear("attention.o_proj", "attn_out", width, width, bias=False),
            *norm("ffn_norm", "ln2", width, bias=False),
            *linear("feed_forward.gate_proj", "ffn_gate", inner, width, bias=False),
            *linear("feed_forward.up_proj", "ffn_up", inner, width, bias=False),
            *linear("feed_forward.down_proj", "ffn_down", width, inner, bias=False),
        ]
        has_bias = bool(self.config.values.get("multimodal_projector_bias"))
        projector = [
            *norm("norm", "input_norm", width, bias=False),
            *linear("patch_merger.merging_layer", "patch_merger", width, width * self._merge**2, bias=False),
            *linear("linear_1", "1", self.text_width, width, bias=has_bias),
            *linear("linear_2", "2", self.text_width, self.text_width, bias=has_bias),
        ]
        return [
            Slot("vision_tower.patch_conv.weight", "v.patch_embd.weight", (width, 3, self.patch, self.patch)),
            *norm("vision_tower.ln_pre", "v.pre_ln", width, bias=False),
            *in_blocks("vision_tower.transformer.layers", "v.blk", self.sizes.layers, block),
            *under("multi_modal_projector", "mm", projector),
        ]

    def extra_tensors(self) -> list[Tensor]:
        token = self._end_of_row_token()
        row = some_rows("v.token_embd.img_break", self.embedding, range(token, token + 1))
        return [replace(row, shape=(self.text_width,))]

    @property
    def _merge(self) -> int:
        return self.config.count("spatial_merge_size", 2)

    def _end_of_row_token(self) -> int:
        added = None
        if blob := self.files.get(_TOKENIZER):
            added = json_file.read_object(blob, MAX_TOKENIZER_BYTES, _MAX_TOKENIZER_VALUES).get(
                "added_tokens"
            )
        for token in added if isinstance(added, list) else ():
            if isinstance(token, dict) and token.get("content") == _END_OF_ROW:
                number = token.get("id")
                if type(number) is int and 0 <= number < self.embedding.shape[0]:
                    return number
        raise HubconvError(
            f"The source has no {_TOKENIZER} with the token {_END_OF_ROW}, which ends each row of a picture.",
            "Restore the model's own tokenizer.",
        )
