"""A quantized layer is read as its marker says, wherever ComfyUI would find that, and is never guessed."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import hubconv
from tests.support.comfy_kitchen_layers import FORMS, header, marker_tensors, quantized
from tests.support.files import assert_same_tensors, ltx2, refused, save, write

PREFIX = "model.diffusion_model."
LAYER = "transformer_blocks.0.attn1.to_q"


def source(form, prefix=PREFIX):
    return quantized(ltx2(256, prefix), form, [f"{prefix}{LAYER}.weight"])


def assert_decodes(path, values):
    hubconv.convert(path, "fp32", loader="native", output="wide.safetensors", overwrite=True)
    expected = {name: value.float() for name, value in values.items()}
    torch.testing.assert_close(load_file("wide.safetensors"), expected, rtol=0, atol=3e-7)
    assert "_quantization_metadata" not in safe_open("wide.safetensors", "pt").metadata()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_decodes_as_in_comfy_kitchen(form):
    stored, markers, values = source(form)
    assert_decodes(save("tensors.safetensors", stored | marker_tensors(markers)), values)
    assert_decodes(save("header.safetensors", stored, header(markers, PREFIX)), values)


@pytest.mark.parametrize("prefix", [PREFIX, "model.model.", "net.", "model.", ""])
def test_the_header_may_have_any_prefix_or_none(prefix):
    stored, markers, values = source("nvfp4", prefix)
    for key in (prefix + LAYER, LAYER, PREFIX + LAYER):
        assert_decodes(save("in.safetensors", stored, header({key: markers[prefix + LAYER]})), values)


def test_the_header_wins_over_a_tensor_and_its_short_name_over_the_full_one():
    stored, markers, values = source("convrot")
    unrotated = {PREFIX + LAYER: {"format": "int8_tensorwise"}}
    assert_decodes(save("in.safetensors", stored | marker_tensors(unrotated), header(markers)), values)
    assert_decodes(
        save("in.safetensors", stored, header({LAYER: markers[PREFIX + LAYER]} | unrotated)), values
    )


def test_nvfp4_scales_may_be_stored_as_bytes():
    stored, markers, values = source("nvfp4")
    stored[f"{PREFIX}{LAYER}.weight_scale"] = stored[f"{PREFIX}{LAYER}.weight_scale"].view(torch.uint8)
    assert_decodes(save("in.safetensors", stored, header(markers)), values)


@pytest.mark.parametrize("form", ["nvfp4", "mxfp8", "convrot", "w4a4", "w4a8"])
def test_codes_with_no_marker_are_only_copied(form):
    stored, markers, _ = source(form)
    path = save("in.safetensors", stored, header({"another.layer": markers[PREFIX + LAYER]}))
    refused(
        f"{LAYER}.weight (holds .* neither a ComfyUI marker|is already quant)|{LAYER}.weight_s_rel",
        path,
        "bf16",
    )
    hubconv.convert(path, "safetensors", output="copy.safetensors")
    assert_same_tensors(load_file("copy.safetensors"), stored)


def test_model_optimizers_own_file_says_whose_codes_they_are():
    stored, _, _ = source("nvfp4")
    codes = torch.full_like(stored[f"{PREFIX}{LAYER}.weight"], 0x07)
    save("source/model.safetensors", stored | {f"{PREFIX}{LAYER}.weight": codes})
    write("source/hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    hubconv.convert("source", "fp32", output="wide.safetensors")
    weight = load_file("wide.safetensors")[f"{PREFIX}{LAYER}.weight"]
    assert weight[:, 0::2].all()
    assert not weight[:, 1::2].any()


@pytest.mark.parametrize(
    ("form", "marker", "message"),
    [
        ("convrot", {"format": "int3"}, "format int3, which hubconv cannot read"),
        ("convrot", {"convrot": True}, "names no format"),
        ("convrot", {"format": "nvfp4"}, "marked as the format nvfp4"),
        ("convrot", {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 128}, "groupsize"),
        ("convrot", {"format": "int8_tensorwise", "quarot": True}, "setting quarot"),
        ("convrot", ["int8_tensorwise"], "damaged marker"),
        ("fp8", {"format": "float8_e5m2"}, "marked as the format float8_e5m2"),
        ("fp8", {"format": "float8_e4m3fn", "convrot": True}, "marked as rotated"),
        ("nvfp4", {"format": "nvfp4", "group_size": 32}, "another group_size"),
        ("nvfp4", {"format": "nvfp4", "orig_shape": [250, 256]}, "is padded"),
        ("w4a8", {"format": "w6a8_int8"}, "marked as the format w6a8_int8"),
        ("w4a8", {"format": "asym_w4a8_int8", "group_size": 32}, "scales do not fit"),
        ("w4a8", {"format": "int8_tensorwise"}, "marked as the format int8_tensorwise"),
    ],
)
def test_a_marker_that_is_unknown_or_untrue_is_refused_while_planning(form, marker, message):
    stored, _, _ = source(form)
    refused(message, save("in.safetensors", stored, header({LAYER: marker})), "bf16", dry_run=True)


def test_a_wide_weight_under_its_old_scale_is_refused_and_a_stale_header_is_dropped():
    stored, markers, values = source("fp8")
    merged = stored | {f"{PREFIX}{LAYER}.weight": values[f"{PREFIX}{LAYER}.weight"]}
    refused("marked as the format", save("in.safetensors", merged, header(markers)), "bf16")
    assert_decodes(save("in.safetensors", values, header(markers)), values)


def test_the_older_form_may_give_a_kept_layer_a_scale_of_one():
    tensors = ltx2()
    older = tensors | {f"{PREFIX}scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    assert_decodes(save("in.safetensors", older | {f"{PREFIX}{LAYER}.scale_weight": torch.ones(1)}), tensors)
    stale = older | {f"{PREFIX}{LAYER}.scale_weight": torch.tensor(0.01)}
    refused("has the scale of a quantized weight", save("in.safetensors", stale), "bf16")


def test_verify_fails_on_a_wrong_dialect_and_on_what_it_cannot_decode():
    stored, markers, _ = source("convrot")
    unrotated = {PREFIX + LAYER: {"format": "int8_tensorwise"}}
    hubconv.convert(save("in.safetensors", stored, header(unrotated)), "bf16", output="out.safetensors")
    for metadata in (header(markers, PREFIX), None):
        problems = hubconv.verify("out.safetensors", save("in.safetensors", stored, metadata)).problems
        assert any(f"{LAYER}.weight" in problem for problem in problems)
    hubconv.convert(save("plain.safetensors", ltx2()), "int8", output="int8.safetensors")
    save(
        "int8.safetensors", {n: t for n, t in load_file("int8.safetensors").items() if "comfy_quant" not in n}
    )
    assert any("neither a ComfyUI marker" in each for each in hubconv.verify("int8.safetensors").problems)


def test_markers_are_read_from_the_hub_and_only_up_to_a_limit(hub):
    stored, markers, values = source("w4a8")
    hub.add("lab/small", save("source/dit.safetensors", stored | marker_tensors(markers)).parent)
    assert_decodes("lab/small", values)
    for number in range(900):
        stored[f"{PREFIX}{number}.weight"] = torch.zeros(1, 1, dtype=torch.int8)
        stored[f"{PREFIX}{number}.comfy_quant"] = torch.zeros(9000, dtype=torch.uint8)
    refused("markers take 8.1 MB, over the limit", save("in.safetensors", stored), "bf16")
