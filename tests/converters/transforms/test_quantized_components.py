"""Unscaled fp8 as a source, an all-in-one file's quantized text encoder, and tensors that are excluded."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import hubconv
from tests.released import sources
from tests.support.comfy_kitchen_layers import header, marker_tensors, quantized
from tests.support.files import assert_same_tensors, load_all, ltx2, randn, refused, save, write

pytestmark = pytest.mark.usefixtures("_library_in_this_process")

PREFIX = "model.diffusion_model."
QUERY = f"{PREFIX}transformer_blocks.0.attn1.to_q"
ENCODER = "text_encoders.t5xxl.transformer."
E4M3 = torch.float8_e4m3fn
ENCODER_FORMS = ["unscaled", "older", "tensors", "header"]


def converted(path, to, **options):
    """Converts, verifies, and gives the output's tensors."""
    hubconv.convert(path, to, output="out.safetensors", overwrite=True, **options)
    given = {key: options[key] for key in ("lora", "onto") if key in options}
    result = hubconv.verify("out.safetensors", path, **given)
    assert (result.problems, result.compared) == ([], True)
    return load_file("out.safetensors")


def lora(module, rows=64):
    up, down = randn(rows, 4, seed=1), randn(4, 64, seed=2)
    path = save("lora.safetensors", {f"{module}.lora_up.weight": up, f"{module}.lora_down.weight": down})
    return path, up.float() @ down.float()


def all_in_one(form):
    """Gives the file, its encoder's tensors as an output must hold them, and their values."""
    wide = {f"{ENCODER}{name}.weight": randn(64, 64, seed=n) for n, name in enumerate(("q", "k", "shared"))}
    stored, markers, values = quantized(wide, "fp8", list(wide)[:2])
    if form == "unscaled":
        stored = values = {name: tensor.to(E4M3) for name, tensor in wide.items()}
    elif form == "older":
        stored = {name.replace("weight_scale", "scale_weight"): each for name, each in stored.items()}
        stored[f"{ENCODER}scaled_fp8"] = torch.zeros(0, dtype=E4M3)
    kept = stored | marker_tensors(markers) if form in ("tensors", "header") else stored
    if form == "header":
        return save("in.safetensors", ltx2() | stored, header(markers)), kept, values
    return save("in.safetensors", ltx2() | kept), kept, values


def encoder_of(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(ENCODER)}


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
@pytest.mark.parametrize("target", ["bf16", "fp8", "fp8-plain", "nvfp4", "gguf:q8_0"])
def test_unscaled_fp8_converts_as_its_values_do(dtype, target):
    narrow = {name: each.to(dtype) for name, each in ltx2().items() if name.startswith(PREFIX)}
    narrow[f"{PREFIX}transformer_blocks.0.attn1.q_norm.scale"] = randn(64).to(dtype)
    save("narrow/dit.safetensors", narrow)
    save("wide/dit.safetensors", {name: each.bfloat16() for name, each in narrow.items()})
    found, expected = (
        hubconv.convert(f"{name}/dit.safetensors", target, output=f"{name}-out").outputs[0]
        for name in ("narrow", "wide")
    )
    assert found.files[0].sha256 == expected.files[0].sha256
    assert hubconv.verify("narrow-out", "narrow/dit.safetensors").problems == []


def test_our_unscaled_outputs_are_sources_and_take_a_lora():
    hubconv.convert(sources.build("flux"), "fp8", loader="diffusers", output="small")
    hubconv.convert("small", "fp32", output="wide")
    assert_same_tensors(load_all("wide"), {name: each.float() for name, each in load_all("small").items()})
    hubconv.convert(save("in.safetensors", ltx2()), "fp8-plain", output="plain.safetensors")
    path, delta = lora(QUERY.removeprefix("model."))
    expected = load_file("plain.safetensors")[f"{QUERY}.weight"].float() + delta
    torch.testing.assert_close(converted("plain.safetensors", "fp32", lora=path)[f"{QUERY}.weight"], expected)


@pytest.mark.parametrize(
    "name",
    [
        f"{QUERY}.gain",
        f"{QUERY}.weight._scale",
        f"{QUERY}_scale",
        f"{PREFIX}fp8_scales",
        f"{QUERY}.input_scale",
    ],
)
def test_fp8_beside_what_could_be_its_scale_is_refused(name):
    tensors = ltx2() | {f"{QUERY}.weight": randn(64, 64).to(E4M3), name: torch.ones(1)}
    path = save("in.safetensors", tensors)
    refused("already quantized", path, "bf16")
    refused("already quantized", path, "bf16", lora=lora(QUERY.removeprefix("model."))[0])


def test_fp8_with_its_scales_in_another_file_is_refused():
    save("source/dit_fp8.safetensors", ltx2() | {f"{QUERY}.weight": randn(64, 64).to(E4M3)})
    write("source/dit_fp8_map.pt", b"")
    refused("dit_fp8_map.pt could hold its scale", to="bf16", file="dit_fp8.safetensors")


@pytest.mark.parametrize("form", ENCODER_FORMS)
def test_an_encoder_is_copied_unless_everything_is_cast(form):
    path, kept, values = all_in_one(form)
    for target in ("fp8", "fp8-plain"):
        assert_same_tensors(encoder_of(converted(path, target)), kept)
        assert "_quantization_metadata" not in safe_open("out.safetensors", "pt").metadata()
    assert hubconv.verify("out.safetensors").problems == []
    assert_same_tensors(encoder_of(converted(path, "fp32")), {n: each.float() for n, each in values.items()})
    assert_same_tensors(encoder_of(converted(path, "fp32", keep="text_encoders")), kept)
    assert not encoder_of(converted(path, "safetensors", exclude="text_encoders"))
    assert "t5xxl" not in str(safe_open("out.safetensors", "pt").metadata())
    hubconv.convert(path, "gguf:q8_0", output="out.gguf")
    assert hubconv.verify("out.gguf", path).problems == []


def test_verify_compares_a_copied_encoder():
    path, _, _ = all_in_one("older")
    tensors = converted(path, "fp8")
    for change in ({f"{ENCODER}q.scale_weight": torch.tensor(2.0)}, {f"{ENCODER}scaled_fp8": None}):
        save("out.safetensors", {name: each for name, each in (tensors | change).items() if each is not None})
        assert any(next(iter(change)) in each for each in hubconv.verify("out.safetensors", path).problems)


def test_an_encoder_in_an_unknown_form_is_copied_even_by_a_cast():
    unknown = {f"{ENCODER}q.weight": randn(64, 64).to(E4M3), f"{ENCODER}q.gain": torch.tensor(0.123)}
    path = save("in.safetensors", ltx2() | unknown)
    for target in ("int8", "bf16"):
        assert_same_tensors(encoder_of(converted(path, target)), unknown)


@pytest.mark.parametrize("form", ENCODER_FORMS)
def test_a_lora_for_the_denoiser_leaves_the_encoder_as_it_is(form):
    path, kept, _ = all_in_one(form)
    found = converted(path, "comfy", lora=lora(QUERY.removeprefix("model."))[0])
    assert_same_tensors(encoder_of(found), kept)


@pytest.mark.parametrize(
    "extra",
    [
        {f"{PREFIX}odd.weight": randn(64, 64).to(torch.float8_e4m3fnuz)},
        {f"{PREFIX}odd.weight": randn(64, 64).to(E4M3), f"{PREFIX}odd.weight_scale": torch.ones(3, 7)},
        {
            f"{PREFIX}odd.weight": torch.ones(64, 64).char(),
            **marker_tensors({f"{PREFIX}odd": {"format": "x"}}),
        },
    ],
    ids=["type", "misfit", "marker"],
)
def test_an_excluded_layer_that_cannot_be_read_goes_with_its_scales(extra):
    path = save("in.safetensors", ltx2() | extra)
    refused("odd.weight", path, "bf16")
    assert_same_tensors(converted(path, "bf16", exclude="odd.weight"), ltx2())
    hubconv.convert(path, "gguf:q8_0", exclude="odd.weight", output="out.gguf")
    assert hubconv.verify("out.gguf", path).problems == []


def test_an_excluded_tensor_needs_no_name_in_comfyui_and_need_not_fit_the_base():
    folder = sources.build("flux")
    hubconv.convert(folder, "comfy", output="expected.safetensors")
    save("flux/diffusion_pytorch_model.safetensors", load_all(folder) | {"probe.weight": randn(4, 4)})
    refused("probe.weight", folder, "comfy")
    assert_same_tensors(converted(folder, "comfy", exclude="probe"), load_file("expected.safetensors"))
    assert f"{PREFIX}img_in.weight" not in converted(folder, "comfy", exclude=["probe", "img_in"])
    both = converted(folder, "comfy", exclude=["probe", "*.bias"])
    assert not any(name.endswith("bias") for name in both)
    tuned = save("tuned.safetensors", ltx2(seed=5) | {f"{QUERY}.weight": randn(8, 8)})
    found = converted(tuned, "comfy", onto=save("base.safetensors", ltx2()), exclude="*.to_q.weight")
    assert_same_tensors(found, {n: each for n, each in ltx2(seed=5).items() if not n.endswith("to_q.weight")})


def test_excluding_only_a_scale_does_not_make_its_weight_unscaled():
    stored, markers, _ = quantized(ltx2(), "fp8", [f"{QUERY}.weight"])
    path = save("in.safetensors", stored, header(markers))
    expected = converted(path, "bf16")
    assert_same_tensors(converted(path, "bf16", exclude="*.weight_scale"), expected)


@pytest.mark.parametrize("form", ENCODER_FORMS)
def test_a_base_keeps_its_encoder(form):
    base, kept, _ = all_in_one(form)
    tuned = save("tuned.safetensors", {f"{QUERY}.weight": randn(64, 64, seed=7)})
    assert_same_tensors(encoder_of(converted(tuned, "fp8", onto=base)), kept)


def test_a_copy_under_comfyuis_prefix_stays_quantized():
    stored, markers, _ = quantized(ltx2(256, ""), "nvfp4", [f"{QUERY.removeprefix(PREFIX)}.weight"])
    found = converted(save("in.safetensors", stored, header(markers)), "comfy")
    marked = stored | marker_tensors(markers)
    assert_same_tensors(found, {name if "vae." in name else PREFIX + name: t for name, t in marked.items()})
    hubconv.convert(sources.build("flux"), "fp8", loader="diffusers", output="small")
    assert converted("small", "comfy")[f"{PREFIX}double_blocks.0.img_attn.qkv.weight"].dtype == E4M3


@pytest.mark.parametrize("form", ENCODER_FORMS)
def test_a_lora_widens_only_the_encoder_layer_that_it_changes(form):
    source, kept, values = all_in_one(form)
    path, delta = lora(f"{ENCODER}q")
    expected = {name: each for name, each in kept.items() if not name.startswith(f"{ENCODER}q.")}
    found = encoder_of(converted(source, "fp8", lora=path))
    baked = (values[f"{ENCODER}q.weight"].float() + delta).bfloat16()
    torch.testing.assert_close(found.pop(f"{ENCODER}q.weight"), baked)
    assert_same_tensors(found, expected)
