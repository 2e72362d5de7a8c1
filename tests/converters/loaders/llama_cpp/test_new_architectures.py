"""The base class assumes nothing of Llama: two architectures that hubconv lacks, judged by llama.cpp."""

from pathlib import Path

import numpy as np
import pytest
from gguf import MODEL_ARCH, Keys

import hubconv
from hubconv_core.loaders.llama_cpp.architecture import Architecture, role_of
from hubconv_core.loaders.llama_cpp.architectures import ARCHITECTURES
from hubconv_core.loaders.llama_cpp.architectures.llama import Llama
from hubconv_core.tensor_views import joined, reordered
from tests.support.files import load_all, refused, save
from tests.support.language_models import error_in_llama_cpp
from tests.support.llama_cpp import save_model, tensors_of


class NeoX(Architecture):
    """Other names for its body, embedding, blocks and head, layer norms, and a feed-forward with no gate."""

    kind = MODEL_ARCH.GPTNEOX
    body = "gpt_neox"
    embedding = "embed_in"
    blocks = "layers"
    head = "embed_out"

    @property
    def layers(self):
        return self.settings.count("num_hidden_layers")

    @property
    def head_size(self):
        return self.settings.count("hidden_size") // self.settings.count("num_attention_heads")

    def block_tensors(self):
        return ["attn_qkv.weight", "ffn_up.weight", "ffn_down.weight"]

    def keys(self):
        settings = self.settings
        rotated_share = settings.section("rope_parameters").number("partial_rotary_factor")
        return {
            Keys.LLM.BLOCK_COUNT: self.layers,
            Keys.LLM.CONTEXT_LENGTH: settings.count("max_position_embeddings"),
            Keys.LLM.EMBEDDING_LENGTH: settings.count("hidden_size"),
            Keys.LLM.FEED_FORWARD_LENGTH: settings.count("intermediate_size"),
            Keys.LLM.USE_PARALLEL_RESIDUAL: settings.values["use_parallel_residual"],
            Keys.Attention.HEAD_COUNT: settings.count("num_attention_heads"),
            Keys.Attention.LAYERNORM_EPS: settings.number("layer_norm_eps"),
            Keys.Rope.DIMENSION_COUNT: int(self.head_size * rotated_share),
        }

    def adapt(self, tensor):
        if role_of(tensor) != "attn_qkv":
            return tensor
        # transformers has each head's q, k and v together, and llama.cpp all the queries first.
        order = np.arange(tensor.shape[0]).reshape(-1, 3, self.head_size).swapaxes(0, 1).ravel()
        return reordered(tensor, tensor.count // tensor.shape[0], order)


class Phi3AsLlama(Llama):
    """Phi-3 is Llama with q, k and v in one tensor, and gate and up in another."""

    def split(self, name, tensor):
        queries = self.heads * self.head_size
        keys = self.key_heads * self.head_size
        inner = self.feed_forward_length()
        module, fused, _ = name.rsplit(".", 2) if name.count(".") > 1 else ("", "", "")
        pieces = {
            "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            "gate_up_proj": {"gate_proj": inner, "up_proj": inner},
        }
        if fused not in pieces:
            yield name, tensor
            return
        start = 0
        for piece, rows in pieces[fused].items():
            run = range(start, start + rows * self.width)
            yield f"{module}.{piece}.weight", joined(name, (rows, self.width), [(tensor, run)])
            start = run.stop


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "gpt_neox", NeoX)
    monkeypatch.setitem(ARCHITECTURES, "phi3", Phi3AsLlama)


@pytest.mark.parametrize("model_type", ["gpt_neox", "phi3"])
def test_llama_cpp_computes_what_transformers_does(model_type, hub):
    model = save_model("source", model_type)
    hub.add("lab/model", Path("source"))
    hubconv.convert("lab/model", "gguf:f32", output="out.gguf")
    assert error_in_llama_cpp("out.gguf", model) < 2e-3
    assert "blk.0.ffn_up.weight" in tensors_of("out.gguf")
    assert hubconv.verify("out.gguf").problems == []


def test_an_architecture_says_which_tensors_it_needs():
    save_model("source", "gpt_neox")
    tensors = load_all("source")
    del tensors["gpt_neox.layers.1.mlp.dense_h_to_4h.weight"]
    save("source/model.safetensors", tensors)
    # A chosen family turns off the check against the catalogue, which would come first.
    refused("nothing for blk.1.ffn_up.weight", to="gguf", family="generic")
