"""Layers for multi-token prediction, which transformers does not build, so that the tests add them."""

import pytest

import hubconv
from tests.support.language_models import CASES, error_in_llama_cpp
from tests.support.llama_cpp import fields_of, save_model
from tests.support.prediction_layers import add_prediction_layer


def converted():
    (output,) = hubconv.convert("source", "gguf:f32", output="out.gguf").outputs
    return " ".join(output.notes)


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_5_moe", "glm4_moe", "glm_moe_dsa"])
def test_llama_cpp_loads_the_layer_and_computes_as_before(case):
    model = save_model("source", CASES[case][0], **CASES[case][1])
    add_prediction_layer("source")
    assert "multi-token" not in converted()
    fields = {key.partition(".")[2]: value for key, value in fields_of("out.gguf").items()}
    assert (fields["block_count"], fields["nextn_predict_layers"]) == (3, 1)
    assert error_in_llama_cpp("out.gguf", model) < 2e-3
    assert hubconv.verify("out.gguf", "source").problems == []
