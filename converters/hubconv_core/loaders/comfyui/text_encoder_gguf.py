"""A text encoder as GGUF, by what `gguf_clip_loader` in loader.py of city96/ComfyUI-GGUF (795e451) reads.

That function turns llama.cpp's words into ComfyUI's, and hands on every other name unchanged. So one file
can also hold what llama.cpp has no words for: a vision tower, Gemma's further norms, and the tokenizer.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from gguf import Keys

from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.errors import HubconvError, UsageError
from hubconv_core.formats import gguf, sentencepiece
from hubconv_core.loaders.comfyui.text_encoder_sizes import EMBEDDINGS, LAYER, Measurements
from hubconv_core.loaders.comfyui.text_encoder_tokenizers import SENTENCEPIECE_TENSOR
from hubconv_core.models.all_in_one import TOKENIZER_TENSORS
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Item
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES
from hubconv_core.tables.containers import Container
from hubconv_core.tables.mixes import Mix
from hubconv_core.tables.schemes import Scheme
from hubconv_core.tensor import Checkpoint, Reader, Tensor
from hubconv_core.tensor_views import by_new_name
from hubconv_core.writers.base import Candidate
from hubconv_core.writers.gguf import GgufWriter
from hubconv_core.writers.gguf_denoiser import check_torch_unpacks
from hubconv_core.writers.gguf_language_model import LanguageModelRules
from hubconv_core.writers.gguf_types import LayerRules, Narrowest
from hubconv_core.writers.linear import check_coverage

MAX_NAME_BYTES = 127
_T5 = "t5encoder"
_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"
# For an embedding of this shape, ComfyUI-GGUF rebuilds the tokenizer from the file's keys.
_UMT5_XXL_EMBEDDING = (256384, 4096)
_OUTSIDE_LAYERS = {
    **dict.fromkeys(EMBEDDINGS, _EMBEDDING),
    "encoder.final_layer_norm.weight": "enc.output_norm.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": _HEAD,
    "model.lm_head.weight": _HEAD,
}
_LAYER_LISTS = {"encoder.block": "enc.blk", "model.layers": "blk"}
_GGUF_LAYER = re.compile(r"(?:blk|enc\.blk|model\.language_model\.layers)\.(\d{1,6})\.")
_INSIDE_LAYERS = {
    "layer.0.SelfAttention.q": "attn_q",
    "layer.0.SelfAttention.k": "attn_k",
    "layer.0.SelfAttention.v": "attn_v",
    "layer.0.SelfAttention.o": "attn_o",
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi_1": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
    "layer.1.layer_norm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "attn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "post_attention_layernorm": "ffn_norm",
}
# The Linear layers of the blocks: under llama.cpp's words, and then those of T5 1.0, Qwen 3.5 and CLIP.
_LINEAR = re.compile(
    r"(\.(attn_([qkvo]|output)|ffn_(gate|up|down)|DenseReluDense\.wi|linear_attn\.(in_proj_(qkv|z)|out_proj))"
    r"|^text_model\.encoder\.layers\.\d+\.(self_attn\.\w+_proj|mlp\.fc[12]))\.weight$"
)
_SMALL_ELEMENTS = 1024
_NOT_IN_A_BLOCK = "tower, table or gate"
_READ_DIRECTLY = "ComfyUI reads it without unpacking"
_MMPROJ_NOTE = (
    "The vision tower is in this file. ComfyUI-GGUF's log will say that it finds no mmproj, and needs none."
)


def as_text_encoder_gguf(model: Model) -> Model:
    """Gives the text encoders, which have ComfyUI's names, the tensors and keys of their GGUF files."""
    notes: list[str] = []
    parts = []
    for part in model.parts:
        if part.match.is_text_encoder:
            part = replace(part, checkpoint=_gguf_checkpoint(part, notes))
        parts.append(part)
    return model.with_parts(parts, *notes)


def _gguf_checkpoint(part: Part, notes: list[str]) -> Checkpoint:
    names = part.family.comfyui_text_encoder
    if names is None or part.weights.container is Container.GGUF:
        return replace(part.checkpoint, fields=part.weights.checkpoint.fields)
    source = dict(part.checkpoint.tensors)
    if "encoder.embed_tokens.weight" in source:
        source.setdefault("shared.weight", source["encoder.embed_tokens.weight"])
    used = {name: tensor for name, tensor in source.items() if not name.startswith(names.unused)}
    tensors = by_new_name((_gguf_name(name), _as_gguf_holds_it(tensor)) for name, tensor in used.items())
    label = str(names.gguf_architecture)
    keys: dict[str, gguf.Value] = {
        Keys.General.ARCHITECTURE: label,
        Keys.LLM.BLOCK_COUNT.format(arch=label): Measurements.of(used).layers,
    }
    if label == _T5:
        keys |= _t5_tokenizer_keys(part, tensors, notes)
    if label == "qwen2vl" and any(name.startswith("visual.") for name in tensors):
        notes.append(_MMPROJ_NOTE)
    return Checkpoint(tensors, {}, gguf.fields_of(keys))


def _gguf_name(name: str) -> str:
    layer = LAYER.match(name)
    if layer is None:
        return _OUTSIDE_LAYERS.get(name, name)
    layer_list = name[: layer.start(1) - 1]
    module, dot, kind = name[layer.end() :].rpartition(".")
    layer_list = _LAYER_LISTS.get(layer_list, layer_list)
    return f"{layer_list}.{layer[1]}.{_INSIDE_LAYERS.get(module, module)}{dot}{kind}"


def _as_gguf_holds_it(tensor: Tensor) -> Tensor:
    """Stores a tokenizer's bytes in a signed type, since GGUF has no other."""
    if tensor.name not in TOKENIZER_TENSORS or tensor.dtype != "U8":
        return tensor
    if tensor.name != "tokenizer_json":
        return replace(tensor, dtype="I8")
    # ComfyUI reads this one number by number, so none may come out negative.
    widened = np.frombuffer(_content_of(tensor), np.uint8).astype("<i2").tobytes()
    blob = MemoryBlob("~tokenizer_json", memoryview(widened))
    return Tensor(tensor.name, "I16", tensor.shape, Extent(blob, 0, blob.size))


def _content_of(tokenizer: Tensor) -> bytes:
    if tokenizer.size > MAX_TOKENIZER_BYTES:
        raise HubconvError(
            f"{tokenizer.name} is over {MAX_TOKENIZER_BYTES:,} bytes.", "Check that it is a tokenizer."
        )
    return Reader().whole(tokenizer).tobytes()


def _t5_tokenizer_keys(part: Part, tensors: Mapping[str, Tensor], notes: list[str]) -> dict[str, gguf.Value]:
    is_rebuilt = _EMBEDDING in tensors and tensors[_EMBEDDING].shape == _UMT5_XXL_EMBEDDING
    tokenizer = tensors.get(SENTENCEPIECE_TENSOR)
    model = sentencepiece.parse(_content_of(tokenizer)) if tokenizer else None
    if model is None and is_rebuilt:
        raise HubconvError(
            f"ComfyUI-GGUF reads UMT5's tokenizer from the GGUF, and {part.weights.label} has no valid one.",
            "Copy spiece.model from the original model beside the weights, and convert their folder.",
        )
    if model is None:
        return {}
    if is_rebuilt and model.character_map:
        notes.append(
            "ComfyUI-GGUF rebuilds this tokenizer without its rules for normalizing text, so characters such "
            "as full-width commas may become other tokens."
        )
    roles = {Keys.Tokenizer.EOS_ID: "end", Keys.Tokenizer.PAD_ID: "padding", Keys.Tokenizer.UNK_ID: "unknown"}
    return {
        Keys.Tokenizer.MODEL: "t5",
        Keys.Tokenizer.LIST: [piece.text for piece in model.pieces],
        Keys.Tokenizer.SCORES: [piece.score for piece in model.pieces],
        Keys.Tokenizer.TOKEN_TYPE: [int(piece.type) for piece in model.pieces],
        Keys.Tokenizer.ADD_PREFIX: model.adds_space_in_front,
        Keys.Tokenizer.REMOVE_EXTRA_WS: model.merges_spaces,
        **{key: number for key, role in roles.items() if (number := model.id_of(role)) is not None},
    }


class _TextEncoderRules(LanguageModelRules):
    """Gives the blocks the types that llama-quantize would, and leaves the rest in floats."""

    def __init__(self, part: Part, mix: Mix, *, has_importance: bool) -> None:
        super().__init__(part, mix, has_importance=has_importance)
        names = part.family.comfyui_text_encoder
        self._reads_head_directly = names is not None and names.reads_head_directly

    def obstacle(self, matrix: Tensor) -> str | None:
        if matrix.name == _HEAD and self._reads_head_directly:
            return _READ_DIRECTLY
        is_unpacked = matrix.name in (_EMBEDDING, _HEAD) or _LINEAR.search(matrix.name)
        return None if is_unpacked and len(matrix.shape) == 2 else _NOT_IN_A_BLOCK

    def narrowest(self, tensor: Tensor, obstacle: str) -> Narrowest:
        is_large_weight = tensor.name.endswith(".weight") and tensor.count > _SMALL_ELEMENTS
        # T5 adds its position biases to the attention scores, where they need their precision.
        if is_large_weight and len(tensor.shape) == 2 and "attn_rel_b" not in tensor.name:
            return Narrowest.F16
        return Narrowest.F32

    def check_scheme(self, scheme: Scheme) -> None:
        check_torch_unpacks(scheme)

    def layer_of(self, name: str) -> int:
        return int(found[1]) if (found := _GGUF_LAYER.match(name)) else -1

    def scheme_for(self, matrix: Tensor) -> Scheme:
        # Every hidden state starts from the embedding, so it gets the head's finer type.
        return super().scheme_for(replace(matrix, name=_HEAD) if matrix.name == _EMBEDDING else matrix)


class TextEncoderGgufWriter(GgufWriter):
    max_name_bytes = MAX_NAME_BYTES
    reads_shards = False

    def rules_for(self, part: Part) -> LayerRules:
        return _TextEncoderRules(part, self.mix, has_importance=self.imatrix_for(part) is not None)

    def architecture_label(self, part: Part) -> str:
        label = gguf.text_of(part.checkpoint.fields[Keys.General.ARCHITECTURE])
        if self.order.recipe.arch not in (None, label):
            raise UsageError(
                Phrase("--arch labels a denoiser, and this text encoder loads only as {}.", label),
                "Leave it out.",
            )
        return label

    def assign(self, part: Part, candidates: Iterable[Candidate]) -> list[Item]:
        items = super().assign(part, candidates)
        check_coverage(self.order, part, items)
        return items
