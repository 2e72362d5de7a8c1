"""Outputs for vLLM, held to what vLLM 0.36 was seen to do. vLLM itself is not needed."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.utils import match_name

import hubconv
from hubconv_core.models.vllm_models import entries, vllm_class
from tests.support import mlx_vision_models
from tests.support.files import llama_folder, load_all, refused, relative_error, save, write
from tests.support.transformers_models import build

WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}


def saved(model_type, *, fused=False, **settings):
    """Gives each matrix its own magnitude, so that a scale in the wrong place shows."""
    model = build(model_type, **settings)
    with torch.no_grad():
        for number, weight in enumerate(model.parameters()):
            weight.normal_(std=0.02 * (1 + number % 5))
    model.to(torch.bfloat16).save_pretrained("source", save_original_format=not fused)
    return load_all("source")


def convert(target, loader="vllm", **options):
    (output,) = hubconv.convert(
        "source", target, loader=loader, output="out", overwrite=True, **options
    ).outputs
    assert hubconv.verify("out", "source").problems == []
    return output


def settings():
    return json.loads(Path("out/config.json").read_text())["quantization_config"]


def is_ignored(module):
    return any(match_name(module, entry) for entry in settings()["ignore"])


def names_vllm():
    return "vllm serve" in Path("out/README.md").read_text()


def decoded_nvfp4(stored, module, overall_scale):
    packed = stored[f"{module}.weight_packed"]
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return values * stored[f"{module}.weight_scale"].float().repeat_interleave(16, 1) / overall_scale


@pytest.mark.parametrize(
    ("model_type", "parent", "parts"),
    [
        ("bert", "bert.encoder.layer.1.attention.self", ("query", "key", "value")),
        ("llama", "model.layers.1.self_attn", ("q_proj", "k_proj", "v_proj")),
        ("deepseek_v3", "model.layers.1.self_attn", ("q_a_proj", "kv_a_proj_with_mqa")),
        ("qwen3_5_text", "model.layers.0.linear_attn", ("in_proj_qkv", "in_proj_z")),
        ("qwen3_moe", "model.layers.1.mlp.experts.2", ("gate_proj", "up_proj")),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2", ("w1", "w3")),
    ],
)
def test_a_fused_layer_is_right_under_the_one_overall_scale_that_vllm_keeps(model_type, parent, parts):
    source = saved(model_type)
    convert("nvfp4")
    stored = load_all("out")
    kept = max(stored[f"{parent}.{part}.weight_global_scale"] for part in parts)
    for part in parts:
        module = f"{parent}.{part}"
        assert relative_error(decoded_nvfp4(stored, module, kept), source[f"{module}.weight"].float()) < 0.11


def test_nvfp4_experts_differ_for_the_two_loaders_and_each_card_names_only_its_own():
    saved("qwen3_moe")
    scales = "model.layers.0.mlp.experts.1.down_proj.weight_scale"
    convert("nvfp4")
    # In fp16, vLLM takes a block scale under 2 ** -6 for zero.
    assert load_all("out")[scales].float().min() > 2**-6
    assert names_vllm() and "from_pretrained" not in Path("out/README.md").read_text()
    convert("nvfp4", "transformers")
    assert load_all("out")[scales.replace("_scale", "_global_scale")] == 1
    assert not names_vllm()


@pytest.mark.parametrize("target", ["fp8", "fp8-block", "w8a8", "w4a16", "int8", "mxfp8"])
def test_experts_are_stored_as_vllms_methods_name_them(target):
    saved("qwen3_moe", fused=True, **WIDE)
    convert(target)
    is_packed = target in ("w4a16", "int8")
    codes = "model.layers.1.mlp.experts.3.up_proj." + ("weight_packed" if is_packed else "weight")
    assert load_all("out")[codes].element_size() == (4 if is_packed else 1)
    inputs = settings()["config_groups"]["group_0"]["input_activations"]
    assert bool(inputs and inputs["dynamic"]) == (target in ("fp8", "fp8-block", "w8a8"))
    assert not is_ignored("model.layers.1.mlp.experts.0.gate_proj")


def test_experts_that_only_vllm_reads_with_scales_are_split_for_it():
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    source = saved("gemma4_text", **experts)
    convert("fp8")
    stored = load_all("out")
    name = "model.layers.1.experts.3.up_proj.weight"
    expected = source["model.layers.1.experts.gate_up_proj"][3, 64:].float()
    assert relative_error(stored[name].float() * stored[f"{name}_scale"], expected) < 0.04
    assert names_vllm() and "from_pretrained" not in Path("out/README.md").read_text()


@pytest.mark.parametrize("is_transposed", [True, False])
def test_qwen3_vl_experts_are_split_whichever_way_round_they_are_stored(is_transposed):
    mlx_vision_models.build("qwen3_vl_moe").to(torch.bfloat16).save_pretrained("source")
    source = load_all("source")
    fused = source["model.language_model.layers.1.mlp.experts.gate_up_proj"]
    assert fused.shape == (4, 64, 64)
    if is_transposed:
        turned = {name: each.mT.contiguous() for name, each in source.items() if ".experts." in name}
        save("source/model.safetensors", source | turned)
    convert("fp8")
    stored = load_all("out")
    name = "model.language_model.layers.1.mlp.experts.3.up_proj.weight"
    assert relative_error(stored[name].float() * stored[f"{name}_scale"], fused[3, 32:].float()) < 0.04
    refused("this one's is 64. Use --to fp8 or w4a16.$", to="int8", loader="vllm", overwrite=True)


def test_experts_that_vllm_has_no_method_for_are_refused():
    saved("qwen3_moe")
    refused("unless their inputs are quantized too.*--weights-only", loader="vllm", weights_only=True)
    refused("width 128 divides, and this one's is 64", to="int8", loader="vllm")
    convert("fp8", "transformers", weights_only=True)
    assert not names_vllm()
    convert("fp8", weights_only=True, keep="*.experts")
    assert names_vllm()


@pytest.mark.parametrize("loader", ["vllm", "transformers"])
@pytest.mark.parametrize(
    ("model_type", "keep", "asked"),
    [
        ("qwen3_moe", "*.0.mlp.experts", "model.layers.{}.mlp.experts.0.gate_proj"),
        ("mixtral", "*.0.mlp.experts", "model.layers.{}.block_sparse_moe.experts.0.w1"),
        ("bert", "*.0.attention.self", "bert.encoder.layer.{}.attention.output.qkv_proj"),
        ("whisper", "*decoder.layers.0", "model.decoder.layers.{}.layers.mlp.fc1"),
    ],
)
def test_kept_layers_are_ignored_under_the_names_that_vllm_asks_about(model_type, keep, asked, loader):
    saved(model_type, fused=True)
    convert("fp8", loader, keep=keep)
    assert (is_ignored(asked.format(0)), is_ignored(asked.format(1))) == (True, False)
    assert names_vllm()


@pytest.mark.parametrize(
    ("model_type", "keep"),
    [("llama", "*.0.*.k_proj"), ("bert", "*.1.*.value"), ("qwen3_moe", "*.experts.1.down_proj")],
)
def test_a_partly_kept_fused_layer_is_refused(model_type, keep):
    saved(model_type)
    refused("vLLM cannot load this: it fuses .*--keep", loader="vllm", keep=keep)


def test_a_partly_kept_fused_layer_is_written_for_transformers_alone():
    saved("bert")
    output = convert("fp8", "transformers", keep="*.1.*.value")
    assert any("vLLM cannot load this" in note for note in output.notes)
    assert not names_vllm()


@pytest.mark.parametrize(
    ("model_type", "layer"), [("llama", "self_attn.v_proj"), ("phi3", "self_attn.qkv_proj")]
)
def test_blocks_of_scales_never_span_two_parts_of_a_fused_layer(model_type, layer):
    scale = f"model.layers.0.{layer}.weight_scale"
    saved(model_type, **WIDE | {"intermediate_size": 512, "num_key_value_heads": 1})
    output = convert("fp8-block")
    assert scale not in load_all("out") and is_ignored(scale.removesuffix(".weight_scale"))
    assert any("heights 128 does not divide" in note for note in output.notes)
    convert("fp8-block", "transformers")
    assert scale in load_all("out") and not names_vllm()
    saved(model_type, **WIDE)
    convert("fp8-block")
    assert scale in load_all("out")


@pytest.mark.parametrize("target", ["fp8", "bf16"])
def test_a_class_that_vllm_lacks_is_refused(target):
    saved("t5")
    refused("has no model for T5ForConditionalGeneration.*--for transformers", to=target, loader="sglang")
    output = convert(target, "transformers")
    assert "vllm" not in (Path("out/README.md").read_text() + str(output.notes)).lower()


@pytest.mark.parametrize(
    "architectures", [None, [], "LlamaForCausalLM", [7, "LlamaForSequenceClassification"]]
)
def test_the_class_is_found_as_vllm_finds_it(architectures):
    write(llama_folder("source") / "config.json", {"model_type": "llama", "architectures": architectures})
    convert("fp8")
    assert names_vllm()


def test_notes_say_what_sglang_does_not_load():
    saved("qwen3_moe")
    for target, differs in {"w8a8": True, "mxfp8": True, "fp8": False}.items():
        assert any("SGLang does not load" in note for note in convert(target).notes) == differs


def test_the_data_holds_what_vllm_was_seen_to_do():
    assert sum(entry.was_loaded for entry in entries().values()) > 150
    router = vllm_class("MixtralForCausalLM").layers["layers.#.block_sparse_moe.gate"]
    assert not router.takes_scales
    assert not vllm_class("DeepseekV32ForCausalLM").layers["layers.#.self_attn.indexer.wk"].takes_scales
    assert "w4a16" in vllm_class("BloomForCausalLM").failing_targets
    assert vllm_class("RobertaForCausalLM") is None
