"""INT8, NVFP4 and MXFP8, judged by comfy-kitchen, transformers and Model-Optimizer."""

import json
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from comfy_kitchen.backends.eager import quantization as eager
from safetensors import safe_open

import hubconv
from tests.support.files import (
    assert_same_tensors,
    llama_folder,
    load_all,
    ltx2,
    randn,
    refused,
    relative_error,
    same_bytes,
    save,
    save_shards,
    write,
)
from tests.support.transformers_models import MIXTURES, RECIPES, build, output_of

BLOCK = "model.diffusion_model.transformer_blocks.0."
ERRORS = {"int8": 0.011, "int8-convrot": 0.011, "nvfp4": 0.085, "mxfp8": 0.03}


def decoded_by_comfy_kitchen(tensors, layer):
    marker = json.loads(bytes(tensors[layer + "comfy_quant"]))
    codes = tensors[layer + "weight"]
    scale = tensors[layer + "weight_scale"]
    if marker["format"] == "nvfp4":
        return comfy_kitchen.dequantize_nvfp4(codes, tensors[layer + "weight_scale_2"], scale, torch.float32)
    if marker["format"] == "mxfp8":
        return comfy_kitchen.dequantize_mxfp8(codes, scale.view(torch.float8_e8m0fnu), torch.float32)
    if marker.get("convrot"):
        return eager.dequantize_int8_convrot_weight(codes, scale, marker["convrot_groupsize"])
    return comfy_kitchen.dequantize_int8_simple(codes, scale)


def awkward(rows, columns, dtype=torch.bfloat16):
    """Rows of very different sizes, with zero blocks."""
    weight = randn(rows, columns, dtype=torch.float32) * torch.logspace(-5, 0, rows)[:, None]
    weight[3] = 0
    weight[-1, :32] = 0
    return weight.to(dtype)


@pytest.mark.parametrize("target", ERRORS)
def test_comfy_kitchen_decodes_what_we_do(target, hub, monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 10_000)
    source = ltx2(256) | {
        f"{BLOCK}padded_scales.weight": awkward(160, 96),
        f"{BLOCK}half.weight": awkward(32, 512, torch.float16),
    }
    hub.add("lab/ltx", save("source/ltx.safetensors", source).parent)
    (output,) = hubconv.convert("lab/ltx", target, output="out").outputs
    assert hubconv.verify("out").problems == []
    hubconv.convert("out", "fp32", output="wide")
    stored = load_all("out")
    ours = load_all("wide")
    layers = [name.removesuffix("comfy_quant") for name in stored if name.endswith("comfy_quant")]
    assert (len(layers), ours.keys()) == (5, source.keys())
    theirs = [decoded_by_comfy_kitchen(stored, layer) for layer in layers]
    for layer, decoded in zip(layers, theirs, strict=True):
        torch.testing.assert_close(
            ours[layer + "weight"], decoded, rtol=0, atol=2e-7 if target == "int8-convrot" else 0
        )
    flat = [
        torch.cat([tensor.flatten().float() for tensor in side])
        for side in (theirs, [source[layer + "weight"] for layer in layers])
    ]
    assert output.error.relative == pytest.approx(relative_error(*flat), rel=2e-3)
    assert output.error.relative < ERRORS[target]


def test_mxfp8_and_int8_have_comfy_kitchens_bytes():
    weight = awkward(160, 512, torch.float32)[4:132].contiguous()
    save("in.safetensors", ltx2() | {f"{BLOCK}x.weight": weight})
    for target, quantize in (("mxfp8", eager.quantize_mxfp8), ("int8", eager.quantize_int8_rowwise)):
        hubconv.convert("in.safetensors", target, output=target)
        for name, expected in zip(("weight", "weight_scale"), quantize(weight), strict=True):
            assert same_bytes(load_all(target)[f"{BLOCK}x.{name}"].view(expected.dtype), expected)


@pytest.mark.slow
def test_without_the_search_nvfp4_is_model_optimizers():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 2) * torch.tensor([[1.0], [-1.0]]) * 448
    weights = {
        "up": awkward(200, 1040),
        "down": torch.cat([ties, ties / 2]),
        "gate": randn(64, 64, dtype=torch.float32),
    }
    llama_folder("source")
    save(
        "source/model.safetensors",
        {f"model.layers.{n}.mlp.{name}_proj.weight": w for n, (name, w) in enumerate(weights.items())},
    )
    plain, searched = (
        hubconv.convert("source", "fp4", scale_search=search, output=str(search)).outputs[0]
        for search in (False, True)
    )
    stored = load_all("False")
    for number, (name, weight) in enumerate(weights.items()):
        codes, scales, overall = NVFP4QTensor.quantize(weight, 16)
        layer = f"model.layers.{number}.mlp.{name}_proj.weight_"
        assert same_bytes(stored[layer + "packed"], codes._quantized_data)
        assert same_bytes(stored[layer + "scale"], scales)
        assert stored[layer + "global_scale"] == 1 / overall
    assert hubconv.verify("False", "source").ok
    assert searched.error.relative < plain.error.relative
    assert "--no-scale-search" in Path("False/README.md").read_text()


def test_layers_that_comfyui_measures_or_that_do_not_divide_are_kept():
    odd = {"attn2.to_k": (64, 64), "narrow": (64, 40), "short": (24, 64)}
    source = ltx2() | {f"{BLOCK}{name}.weight": randn(*shape) for name, shape in odd.items()}
    (output,) = hubconv.convert(save("in.safetensors", source), "nvfp4", output="out").outputs
    stored = load_all("out")
    assert all(same_bytes(stored[f"{BLOCK}{name}.weight"], source[f"{BLOCK}{name}.weight"]) for name in odd)
    assert {"sides not multiples of 16", "ComfyUI detects the model by its width"} <= {
        group.label for group in output.kept
    }


def test_fused_layers_share_a_scale_across_shards_read_once(hub):
    names = [
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.down_proj",
    ]
    tensors = {
        f"model.layers.0.{name}.weight": randn(256, 256, seed=n) * (n + 1) for n, name in enumerate(names)
    }
    llama_folder("source").joinpath("model.safetensors").unlink()
    hub.add("lab/model", save_shards("source", tensors, 3))
    hubconv.convert("lab/model", ["nvfp4", "fp8"], output="out")
    assert hub.bytes_served("GET /cdn/.*safetensors") < 1.1 * 6 * 256 * 256 * 2
    q, k, v, gate, up, down = (
        load_all("out/nvfp4")[f"model.layers.0.{name}.weight_global_scale"].item() for name in names
    )
    assert (
        q
        == k
        == v
        == pytest.approx(1536 / tensors["model.layers.0.self_attn.v_proj.weight"].abs().max().item())
    )
    assert v > gate == up != down
    assert hubconv.verify("out/nvfp4").ok


def error_in_transformers(model_type, target):
    """Against the model that hubconv decodes from the same file, so that no scale can go unapplied."""
    model = build(model_type)
    model.save_pretrained("source")
    # Older repos, such as BERT's, name no dtype.
    write(
        "source/config.json",
        {k: v for k, v in json.loads(Path("source/config.json").read_text()).items() if k != "dtype"},
    )
    hubconv.convert("source", target, output="out")
    assert hubconv.verify("out", "source").problems == []
    hubconv.convert("out", "fp32", output="twin")
    loaded, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert (
        sum(path.stat().st_size for path in Path("out").glob("*.safetensors"))
        < 0.75 * Path("source/model.safetensors").stat().st_size
    )
    assert relative_error(output_of(loaded), output_of(model)) < 6 * ERRORS[target]
    return relative_error(
        output_of(loaded), output_of(type(model).from_pretrained("twin", dtype=loaded.dtype))
    )


@pytest.mark.parametrize("target", ["int8", "nvfp4", "mxfp8"])
@pytest.mark.parametrize(
    "model_type",
    ["llama", "qwen3_5", "gemma3", "lfm2", "mixtral", "qwen3_moe", "deepseek_v3", "bert", "t5", "whisper"],
)
def test_transformers_applies_every_scale_or_is_refused(model_type, target):
    if target == "mxfp8" and model_type in MIXTURES:
        build(
            model_type,
            **{"moe_intermediate_size": 64} if "moe_intermediate_size" in RECIPES[model_type][1] else {},
        ).save_pretrained("source")
        refused("transformers cannot load", to=target)
    else:
        assert error_in_transformers(model_type, target) < (1e-4 if target == "int8" else 0.025)


@pytest.mark.parametrize("target", ERRORS)
def test_verify_finds_wrong_scales_and_codes(target):
    hubconv.convert(save("in.safetensors", ltx2(256)), target, output="out.safetensors")
    intact = load_all(".", "out.safetensors")
    for name in ("weight", "weight_scale"):
        damaged = intact[f"{BLOCK}attn1.to_q.{name}"].clone()
        damaged.view(torch.uint8).view(-1)[2] ^= 0x10
        save("out.safetensors", intact | {f"{BLOCK}attn1.to_q.{name}": damaged})
        assert any(
            "attn1.to_q.weight" in problem
            for problem in hubconv.verify("out.safetensors", "in.safetensors").problems
        )


@pytest.mark.parametrize("target", ERRORS)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_refused(target, value):
    source = ltx2(256)
    source[f"{BLOCK}attn1.to_q.weight"][200, 77] = value
    refused("attn1.to_q.weight holds NaN or infinity", save("in.safetensors", source), target)


def test_markers_in_the_header_and_unknown_formats():
    hubconv.convert(save("in.safetensors", ltx2(256)), "int8-convrot", output="out.safetensors")
    stored = load_all(".", "out.safetensors")
    markers = {
        name.removesuffix(".comfy_quant"): json.loads(bytes(stored.pop(name)))
        for name in list(stored)
        if "comfy_quant" in name
    }
    save("header.safetensors", stored, {"_quantization_metadata": json.dumps({"layers": markers})})
    for name in ("out", "header"):
        hubconv.convert(f"{name}.safetensors", "bf16", output=f"{name}-wide.safetensors")
    assert_same_tensors(load_all(".", "header-wide.safetensors"), load_all(".", "out-wide.safetensors"))
    assert "_quantization_metadata" not in safe_open("header-wide.safetensors", "pt").metadata()
    markers[f"{BLOCK}attn1.to_q"] = {"format": "convrot_w4a4"}
    refused(
        "format convrot_w4a4",
        save("other.safetensors", stored, {"_quantization_metadata": json.dumps({"layers": markers})}),
        "bf16",
    )


def test_pairs_and_options_that_do_not_fit():
    refused("works with --for transformers and --to fp8", llama_folder("source"), "int8-convrot")
    refused("for W4A16, NVFP4", to="int8", scale_search=True, kind=hubconv.UsageError)
    write("source/config.json", {"_class_name": "Unknown"})
    refused("diffusers has no such format", to="nvfp4")
