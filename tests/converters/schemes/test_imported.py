"""Sources that other tools quantized, judged by their library or packed here by their published layout."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hubconv
from hubconv_core import tensor
from tests.support.files import load_all, refused, relative_error, save, write
from tests.support.quantized_sources import awq, four_bits, gptq, quantized_source
from tests.support.transformers_models import build, output_of


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """Each matrix is then read in several runs of rows, which do not end where its packed words do."""
    monkeypatch.setattr(tensor, "CHUNK_ELEMENTS", 700)


def assert_decodes(expected, hub):
    """It is read from the Hub, where every read must have been planned."""
    hub.add("lab/quantized", Path("source"))
    (output,) = hubconv.convert("lab/quantized", "fp32", output="out").outputs
    found = load_all("out")
    assert found.keys() == expected.keys()
    assert all(torch.allclose(found[name], expected[name].float(), atol=1e-6) for name in expected)
    assert "The source was quantized" in " ".join(output.notes)
    _, report = hf.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()), report


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "group_size": 32},
        {"num_bits": 4, "group_size": 16, "symmetric": False},
        {"num_bits": 4, "strategy": "channel"},
        {"num_bits": 3, "group_size": 32, "symmetric": False},
        {"num_bits": 8, "group_size": 32, "symmetric": False},
    ],
    ids=str,
)
def test_compressed_tensors_gives_the_same_weights(weights, hub):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))

    def quantize(weight):
        grid = (len(weight), weight.shape[1] // weights.get("group_size", weight.shape[1]))
        state = {"weight": weight, "weight_scale": (1 + torch.rand(grid)) * 0.2 / 2 ** weights["num_bits"]}
        if not scheme.weights.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 3, grid, dtype=torch.int8)
        stored = PackedQuantizationCompressor.compress(state, scheme)
        return stored, PackedQuantizationCompressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    assert_decodes(quantized_source(quantize, settings), hub)


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [
        (gptq(4), {"bits": 4}),
        (gptq(4, is_reordered=True), {"bits": 4, "desc_act": True}),
        (gptq(4, zero_offset=0), {"bits": 4, "checkpoint_format": "gptq_v2"}),
        (gptq(3), {"bits": 3}),
        (gptq(8), {"bits": 8}),
    ],
    ids=["4", "act order", "v2", "3", "8"],
)
def test_gptq(quantize, settings, hub):
    assert_decodes(quantized_source(quantize, {"quant_method": "gptq", "group_size": 32, **settings}), hub)


def test_gptq_as_autogptq_first_saved_it(hub):
    expected = quantized_source(gptq(4), None)
    write("source/quantize_config.json", {"bits": 4, "group_size": 32})
    Path("source/model.safetensors").rename("source/gptq_model-4bit-32g.safetensors")
    assert_decodes(expected, hub)
    assert not Path("out/quantize_config.json").exists()


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_awq(model_type, hub):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    sizes = {"moe_intermediate_size": 32} if "moe" in model_type else {}
    assert_decodes(quantized_source(awq, settings, model_type, **sizes), hub)


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [
        (awq, {"quant_method": "awq", "version": "gemv_fast"}),
        (gptq(4), {"quant_method": "gptq", "checkpoint_format": "marlin"}),
        (gptq(4), {"quant_method": "auto-round"}),
    ],
)
def test_another_layout_under_the_same_names_is_not_guessed(quantize, settings):
    quantized_source(quantize, settings)
    refused(f"already quantized .*by {settings['quant_method']}")


@pytest.mark.parametrize(
    "options",
    [
        {"quant_type": "nf4"},
        {"quant_type": "nf4", "compress_statistics": True},
        {"quant_type": "fp4", "blocksize": 128, "quant_storage": torch.bfloat16},
    ],
    ids=str,
)
def test_bitsandbytes_gives_the_same_weights(options, hub):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert_decodes(quantized_source(four_bits(**options), settings, intermediate_size=352), hub)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_transformers_saved_with_bitsandbytes_computes_the_same(bits):
    build("llama", intermediate_size=128).save_pretrained("plain")
    settings = hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained("plain", quantization_config=settings)
    model.save_pretrained("source")
    hubconv.convert("source", "fp32", output="out")
    found = output_of(hf.AutoModelForCausalLM.from_pretrained("out"))
    # bitsandbytes' own layers round their inputs too.
    assert relative_error(found, output_of(model)) < 0.03


def test_damaged_bitsandbytes_settings_are_refused():
    quantized_source(four_bits(quant_type="nf4"), {"quant_method": "bitsandbytes"})
    tensors = load_all("source")
    name = next(name for name in tensors if name.endswith("absmax"))
    save("source/model.safetensors", {**tensors, name: tensors[name][1:].clone()})
    refused("does not fit the scales")


def test_gpt_oss_experts_are_what_transformers_expands_them_to(hub):
    def quantize(weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(117, 123, blocks.shape[:3], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    settings = {"quant_method": "mxfp4"}
    assert_decodes(quantized_source(quantize, settings, "gpt_oss", "_proj", num_local_experts=4), hub)
    hubconv.convert("lab/quantized", "fp8", output="small")
    assert hubconv.verify("small").problems == []


def test_fp8_beside_a_tensor_that_could_be_its_scale_is_not_read_as_unscaled():
    quantized_source(lambda w: ({"weight": w.to(torch.float8_e4m3fn), "gain": torch.ones(1)}, w), None)
    refused("already quantized", to="bf16")
