"""W4A8, judged by comfy-kitchen's decoder, its linear layer and its own quantizer."""

import json

import pytest
import torch
from comfy_kitchen.backends.eager import w4a8_int8 as kitchen
from safetensors.torch import load_file

import hubconv
from tests.support.files import ltx2, randn, refused, relative_error, same_bytes, save

BLOCK = "model.diffusion_model.transformer_blocks.0."
QUERY = f"{BLOCK}attn1.to_q."


def converted(**weights):
    source = ltx2(256) | {f"{BLOCK}{name}.weight": weight for name, weight in weights.items()}
    path = save("in.safetensors", source)
    (output,) = hubconv.convert(path, "w4a8", output="out.safetensors", overwrite=True).outputs
    assert hubconv.verify("out.safetensors", path).problems == []
    return source, load_file("out.safetensors"), output


def operands(stored, layer):
    return [stored[f"{layer}weight{ending}"] for ending in ("", "_s_rel", "_s_channel", "_codebook")]


def decoded(stored, layer):
    return kitchen.dequantize_w4a8_int8_weight(*operands(stored, layer), output_dtype=torch.float32)


def marker(stored, layer):
    return json.loads(bytes(stored[f"{layer}comfy_quant"]))


def uneven():
    """Rows and groups of very different sizes, with zeros among them."""
    weight = randn(37, 768, dtype=torch.float32) * torch.logspace(-20, 3, 37)[:, None]
    weight[:, 256:512] *= torch.logspace(-7, 0, 37)[:, None]
    weight[3] = 0
    weight[-1, :256] = 0
    weight[-2] = 5
    weight[-3, 1:] = 0
    return weight


def test_comfy_kitchen_decodes_and_multiplies_what_we_write(monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 10_000)
    source, stored, output = converted(uneven=uneven(), half=randn(5, 512, dtype=torch.float16))
    hubconv.convert("out.safetensors", "fp32", output="wide.safetensors")
    ours = load_file("wide.safetensors")
    layers = [name.removesuffix("comfy_quant") for name in stored if name.endswith("comfy_quant")]
    assert (len(layers), ours.keys()) == (5, source.keys())
    for layer in layers:
        assert marker(stored, layer) == {
            "format": "asym_w4a8_int8",
            "group_size": 16,
            "convrot_groupsize": 256,
        }
        assert relative_error(ours[f"{layer}weight"], decoded(stored, layer)) < 1e-6
    theirs = torch.cat([decoded(stored, layer).flatten() for layer in layers])
    exact = torch.cat([source[f"{layer}weight"].flatten().float() for layer in layers])
    assert output.error.relative == pytest.approx(relative_error(theirs, exact), rel=2e-3)
    inputs = randn(32, 256, dtype=torch.float32, seed=9)
    found = kitchen.w4a8_int8_linear(inputs, *operands(stored, QUERY), out_dtype=torch.float32)
    assert relative_error(found, inputs @ source[f"{QUERY}weight"].float().T) < 0.075


def test_the_error_is_below_comfy_kitchens_own():
    normal = randn(128, 1024, dtype=torch.float32)
    outliers = normal.clone()
    outliers[:, ::97] *= 30
    weights = {"normal": normal, "heavy": normal * randn(128, 1024, seed=1).abs() * 20, "outliers": outliers}
    _, stored, _ = converted(**weights)
    for name, weight in weights.items():
        codes, groups, rows, _, codebook = kitchen.quantize_w4a8_int8_weight(weight)
        theirs = kitchen.dequantize_w4a8_int8_weight(
            codes, groups, rows, codebook, output_dtype=torch.float32
        )
        assert relative_error(decoded(stored, f"{BLOCK}{name}."), weight) < relative_error(theirs, weight)


def test_the_bytes_do_not_depend_on_the_chunks(monkeypatch):
    _, whole, _ = converted(uneven=uneven())
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 2000)
    _, chunked, _ = converted(uneven=uneven())
    assert all(same_bytes(chunked[name], tensor) for name, tensor in whole.items())


def test_a_layer_that_cannot_be_rotated_or_packed_gets_int8():
    _, stored, _ = converted(**{"narrow": randn(64, 320), "attn2.to_k": randn(64, 256)})
    assert marker(stored, f"{BLOCK}narrow.") == {"format": "int8_tensorwise"}
    assert marker(stored, f"{BLOCK}attn2.to_k.")["convrot"]
    assert stored[f"{BLOCK}attn2.to_k.weight"].shape == (64, 256)


@pytest.mark.parametrize(
    ("ending", "bit"), [("", 0x01), ("_s_rel", 0x10), ("_s_channel", 0x40), ("_codebook", 0x40)]
)
def test_verify_finds_one_wrong_bit(ending, bit):
    _, stored, _ = converted()
    stored[f"{QUERY}weight{ending}"].view(torch.uint8).view(-1)[2] ^= bit
    problems = hubconv.verify(save("out.safetensors", stored), "in.safetensors").problems
    assert any(f"{QUERY}weight in" in problem for problem in problems)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_refused(value):
    source = ltx2(256)
    source[f"{QUERY}weight"][200, 77] = value
    refused("to_q.weight holds NaN or infinity", save("in.safetensors", source), "w4a8")


@pytest.mark.parametrize(
    ("target", "fate"), [("w4a8", "stored in int8"), ("nvfp4", "stay in full precision")]
)
def test_a_model_that_mostly_does_not_fit_gets_a_note(target, fate):
    for width, expected in ((256, False), (2520, True)):
        path = save("in.safetensors", ltx2(256) | {f"{BLOCK}odd.weight": randn(256, width)})
        (output,) = hubconv.convert(path, target, dry_run=True).outputs
        assert any(fate in note for note in output.notes) is expected
