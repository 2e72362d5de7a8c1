"""A card for Model-Optimizer's layout names vLLM only for the layouts that it was seen to load."""

from pathlib import Path

import pytest

import hubconv
from tests.support.llama_cpp import save_model


@pytest.mark.parametrize(
    ("options", "is_read"),
    [
        ({"format": "fp8"}, True),
        ({"format": "fp4"}, True),
        ({"format": "fp4", "block_size": 32}, False),
        ({"format": "fp8", "keep": "*.k_proj"}, False),
        ({"format": "fp8", "quant_algo": "smoothquant"}, False),
        ({"format": "int8"}, False),
    ],
)
def test_the_card_names_vllm_only_if_it_reads_the_layout(options, is_read):
    save_model("source", "llama")
    hubconv.calibrate("source", model_dtype="Float", calib_size=2, hf_ckpt_dir="out", **options)
    card = Path("out/README.md").read_text().lower()
    assert ("vllm" in card, "sglang" in card) == (is_read, False)
