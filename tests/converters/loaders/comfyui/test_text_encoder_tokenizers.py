"""The tokenizers that ComfyUI reads from a tensor, judged by sentencepiece and transformers."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor
from transformers.integrations.mistral import MistralConverter

import hubconv
from hubconv_core.formats import sentencepiece
from tests.support.files import assert_same_tensors, refused, write
from tests.support.llama_cpp import MIXED_TEXT, PROSE, byte_level_tokenizer
from tests.support.text_encoders import random_model, save_as_component, sentencepiece_model, single_file

GEMMA = {"model_type": "bpe", "normalization_rule_name": "identity", "add_dummy_prefix": False}
GEMMA |= {"remove_extra_whitespaces": False, "bos_piece": "<bos>", "eos_piece": "<eos>"}
GEMMA |= {"user_defined_symbols": "<start_of_turn>"}
TEXT = f"{PROSE.read_text(encoding='utf-8')[:2000]} <start_of_turn>{MIXED_TEXT}\uff21\uff0c"
WANS_NAMES = {
    "shared.": "token_embedding.",
    "encoder.final_layer_norm.": "norm.",
    "encoder.block.": "blocks.",
    "layer.0.SelfAttention.relative_attention_bias.": "pos_embedding.embedding.",
    "layer.0.SelfAttention.": "attn.",
    "layer.0.layer_norm.": "norm1.",
    "layer.1.layer_norm.": "norm2.",
    "layer.1.DenseReluDense.wi_0.": "ffn.gate.0.",
    "layer.1.DenseReluDense.wi_1.": "ffn.fc1.",
    "layer.1.DenseReluDense.wo.": "ffn.fc2.",
}


def embedded(name):
    hubconv.convert("source", "comfy", component="text_encoder", output="out.safetensors")
    return bytes(load_file("out.safetensors")[name].numpy())


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "file_name", "settings"),
    [
        ("gemma3_text", hf.GemmaTokenizer, "tokenizer.model", GEMMA),
        ("umt5", hf.T5Tokenizer, "spiece.model", {}),
    ],
)
def test_a_sentencepiece_model_is_made_again_from_tokenizer_json(
    model_type, tokenizer_class, file_name, settings
):
    save_as_component(random_model(model_type))
    write(f"original/{file_name}", sentencepiece_model(**settings))
    saved = tokenizer_class.from_pretrained("original", extra_ids=0).backend_tokenizer.to_str()
    write("source/tokenizer/tokenizer.json", saved)
    ends = {"add_bos": True, "add_eos": True}
    found = SentencePieceProcessor(model_proto=embedded("spiece_model"), **ends)
    expected = SentencePieceProcessor(model_proto=sentencepiece_model(**settings), **ends)
    assert found.encode(TEXT) == expected.encode(TEXT)


def test_tekken_is_made_from_tokenizer_json():
    save_as_component(random_model("ministral3"))
    original = byte_level_tokenizer()
    write("source/tokenizer/tokenizer.json", original.to_str())
    tekken = json.loads(embedded("tekken_model"))
    # ComfyUI has Mistral's pattern in its code.
    tekken["config"]["pattern"] = r"\s+"
    found = MistralConverter(str(write("tekken.json", tekken))).converted()
    assert found.get_vocab() == original.get_vocab()


def test_a_tokenizer_of_another_kind_is_refused():
    save_as_component(random_model("gemma2"))
    write("source/tokenizer/tokenizer.json", byte_level_tokenizer().to_str())
    refused("not the kind of tokenizer", loader="comfyui", component="text_encoder")


def test_wans_own_pickle_gets_transformers_names_and_the_tokenizer_that_fits():
    expected = single_file("umt5", vocab_size=416)
    del expected["encoder.embed_tokens.weight"]
    tensors = expected
    for usual, own in WANS_NAMES.items():
        tensors = {name.replace(usual, own): tensor for name, tensor in tensors.items()}
    write("source/a/spiece.model", b"not a model")
    torch.save(tensors, "source/models_t5.pth")
    refused("has no spiece.model", to="comfy", file="models_t5.pth")
    write("source/google/umt5-xxl/spiece.model", sentencepiece_model())
    hubconv.convert("source", "comfy", file="models_t5.pth", output="out.safetensors")
    found = load_file("out.safetensors")
    assert bytes(found.pop("spiece_model").numpy()) == sentencepiece_model()
    assert_same_tensors(found, expected)


@pytest.mark.parametrize("content", [b"", b"pieces", b"\n\xff", b"\n\x02\x18\x09", b"\x08" + b"\xff" * 20])
def test_other_bytes_are_no_sentencepiece_model(content):
    assert sentencepiece.parse(content) is None
