"""Llama, and the Mistral models that share its layers."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from gguf import MODEL_ARCH, Keys

from hubconv_core.loaders.llama_cpp.architecture import ModelKeys, check_length, role_of
from hubconv_core.loaders.llama_cpp.architectures.llama_like import LlamaLike
from hubconv_core.loaders.llama_cpp.model_config import invalid
from hubconv_core.tensor import Tensor
from hubconv_core.tensor_views import Permutation, constant, reordered


class Llama(LlamaLike):
    kind = MODEL_ARCH.LLAMA
    defaults = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }
    assumes = {"hidden_act": "silu"}
    rope_types = (*LlamaLike.rope_types, "llama3")

    def keys(self) -> ModelKeys:
        self.rope.require("partial_rotary_factor", 1)
        return super().keys() | {Keys.Rope.DIMENSION_COUNT: self.head_size}

    def adapt(self, tensor: Tensor) -> Tensor:
        if not (heads := {"attn_q": self.heads, "attn_k": self.key_heads}.get(role_of(tensor))):
            return tensor
        check_length(tensor, 0, heads * self.head_size)
        return reordered(tensor, math.prod(tensor.shape[1:]), self._pairs)

    @cached_property
    def _pairs(self) -> Permutation:
        """Gives the new order of a head's rows.

        transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
        """
        return np.arange(self.head_size).reshape(2, -1).T.ravel()

    def extra_tensors(self) -> Iterator[Tensor]:
        rope = self.rope
        if rope.values["rope_type"] != "llama3":
            return
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor")
        if high <= low:
            raise invalid("high_freq_factor")
        frequencies = rope.number("rope_theta") ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
        unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
        yield constant(
            "rope_freqs.weight", 1 / (unscaled_share + (1 - unscaled_share) / rope.number("factor"))
        )


class Mistral(Llama):
    defaults = {
        **Llama.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }

    def keys(self) -> ModelKeys:
        self.note_ignored_window()
        return super().keys()


class Mixtral(Mistral):
    defaults = {**Mistral.defaults, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    renames = {"block_sparse_moe.gate.weight": "ffn_gate_inp.weight"}

    @property
    def experts(self) -> int | None:
        return self.stated_experts()

    def keys(self) -> ModelKeys:
        return super().keys() | self.expert_keys("intermediate_size")


class Ministral3(Mistral):
    kind = MODEL_ARCH.MISTRAL3
    rope_types = ("yarn",)

    def keys(self) -> ModelKeys:
        return super().keys() | {Keys.Attention.TEMPERATURE_SCALE: self.rope.number("llama_4_scaling_beta")}
