"""Configs with old and new spellings, and models with further layers, judged by llama.cpp."""

import json
from pathlib import Path

import pytest
import transformers as hf
from sentence_transformers import SentenceTransformer

import hubconv
from tests.support.files import refused, relative_error, write
from tests.support.language_models import GEMMA3, TEXT, error_in_llama_cpp
from tests.support.llama_cpp import embeddings_of, save_model

YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
THETA = {"rope_type": "default", "rope_theta": 50.0}


def converted():
    (output,) = hubconv.convert("source", "gguf:f32", output="out.gguf").outputs
    return " ".join(output.notes)


def pasted(**settings):
    """Lays settings over the saved config. Gives the model that transformers makes of the result."""
    write("source/config.json", {**json.loads(Path("source/config.json").read_text()), **settings})
    return hf.AutoModelForCausalLM.from_pretrained("source")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"rope_scaling": {"type": "yarn", **YARN}}),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", **YARN}, "rope_theta": 200.0}),
        ("qwen3", {"rope_scaling": None, "rope_parameters": THETA, "rope_theta": 200.0}),
        ("qwen3", {"rope_parameters": {"type": "yarn", **YARN}, "original_max_position_embeddings": 64}),
        ("mixtral", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_parameters": THETA}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
    ],
    ids=range(7),
)
def test_a_rope_that_is_stated_twice_is_read_as_transformers_reads_it(model_type, settings):
    save_model("source", model_type, **GEMMA3 if "gemma" in model_type else {})
    model = pasted(**settings)
    notes = converted()
    assert error_in_llama_cpp("out.gguf", model) < 2e-3
    assert ("ignores its rope_parameters" in notes) == (
        model_type == "mixtral" or bool(settings.get("rope_scaling") and settings.get("rope_theta"))
    )


def test_biases_that_the_config_turns_off_are_not_added():
    save_model("source", "llama", attention_bias=True)
    model = pasted(attention_bias=False)
    assert "does not use" in converted()
    assert error_in_llama_cpp("out.gguf", model) < 2e-3


def save_embedder(pooling, *further):
    save_model("whole", "qwen3").model.save_pretrained("source")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path("whole", name).rename(Path("source", name))
    write(
        "source/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    )
    folders = {"Transformer": "", "Pooling": "1_Pooling", **{kind: f"2_{kind}" for kind in further}}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(folders.items())
    ]
    write("source/modules.json", modules)
    write("source/1_Pooling/config.json", {"word_embedding_dimension": 64, **pooling})


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode": "lasttoken"},
        {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False},
        {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
    ],
    ids=str,
)
def test_an_embedding_model_pools_as_sentence_transformers_does(pooling):
    save_embedder(pooling, "Normalize")
    converted()
    found = embeddings_of("out.gguf", [TEXT])
    assert relative_error(found, SentenceTransformer("source").encode([TEXT], convert_to_tensor=True)) < 5e-3


def test_layers_after_the_model_that_a_gguf_would_lose_are_refused():
    save_embedder({"pooling_mode": "mean"}, "Dense")
    refused("runs Dense after the model", to="gguf")
    write("source/modules.json", json.loads(Path("source/modules.json").read_text())[:2])
    write("source/1_Pooling/config.json", {"pooling_mode": "weightedmean"})
    refused("pools its tokens by weightedmean", to="gguf")
