"""Prefixes, spellings, markers and settings, on a small made-up family that uses each rule."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors import safe_open

import hubconv
from tests.support.files import assert_same_tensors, load_all, randn, refused, save, write

PREFIX = "model.diffusion_model."
FAMILY = r"""
title = "Toy"
gguf_architecture = "flux"
linear = ["blocks.*"]
same_names = ["blocks.{}.mlp", "blocks.{}.out", "blocks.{}.extra"]
optional = ["*.extra"]
outer_markers = ["v_pred"]
spellings = [['\.attn_qkv\.', '.attn.qkv.'], ['\.scale$', '.weight']]

[[signatures]]
loader = "comfyui"
present = ["img_in.weight"]

[[signatures]]
loader = "diffusers"
present = ["x_embedder.weight"]

[renames]
"img_in" = "x_embedder"
"blocks.{}.attn_qkv" = ["blocks.{}.to_q", "blocks.{}.to_k", "blocks.{}.to_v"]
"blocks.{}.norm.scale" = "blocks.{}.norm_q.weight"

[repairs]
"blocks.{}.attn_qkv" = ["blocks.{}.attn_q", "blocks.{}.attn_k", "blocks.{}.attn_v"]

[fixed_sizes]
heads = [2]

[[assumptions]]
allowed = { qk_norm = ["rms_norm", "null"] }
equal = [["gated", "audio_gated"]]
evenly_spaced = { control_layers = "num_layers" }

[[markers]]
when = { zero_cond_t = true }
tensor = "__zero__"

[[markers]]
when = { "scheduler.prediction_type" = "v_prediction" }
tensor = "v_pred"

[config_metadata]
precision = { setting = "double", values = { true = "float64", false = "float32" } }
"""
SHAPES = {"attn_qkv.weight": (64, 32), "norm.scale": (32,), "mlp.weight": (64, 32), "out.weight": (32, 64)}


@pytest.fixture(autouse=True)
def _family():
    write("toy.toml", FAMILY)


def original(seed=0):
    torch.manual_seed(seed)
    blocks = {f"blocks.{n}.{name}": torch.randn(shape) for n in range(2) for name, shape in SHAPES.items()}
    return {"img_in.weight": torch.randn(32, 4), **blocks}


def unfused(tensors, names):
    """Cuts qkv into a square q and a narrower k and v."""
    result = {}
    for name, tensor in tensors.items():
        if "attn_qkv" in name:
            pieces = zip(names, tensor.split([32, 16, 16]), strict=True)
            result |= {name.replace("attn_qkv", new): piece.clone() for new, piece in pieces}
        else:
            result[name] = tensor
    return result


def diffusers_named(tensors):
    tensors = unfused(tensors, ["to_q", "to_k", "to_v"])
    return {
        k.replace("img_in", "x_embedder").replace("norm.scale", "norm_q.weight"): v
        for k, v in tensors.items()
    }


def save_diffusers(folder, tensors=None, **config):
    save(f"{folder}/diffusion_pytorch_model.safetensors", tensors or diffusers_named(original()))
    write(f"{folder}/config.json", json.dumps({"_class_name": "ToyTransformer2DModel", **config}))
    return folder


def prefixed(tensors, prefix=PREFIX):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def convert(source, to="comfy", **options):
    options = {"family": "toy.toml", "loader": "comfyui", "output": "out", "overwrite": True, **options}
    (output,) = hubconv.convert(source, to, **options).outputs
    assert hubconv.verify("out", source, onto=options.get("onto")).problems == []
    return output


def gguf_tensors():
    (output,) = hubconv.convert(
        "model.safetensors", "gguf:f32", family="toy.toml", output="out.gguf", overwrite=True
    ).outputs
    assert output.loader == "comfyui"
    return {tensor.name for tensor in gguf.GGUFReader("out.gguf").tensors}


@pytest.mark.parametrize("prefix", ["", "model.", "model.model.", "net.", PREFIX, "module.model.", "unet."])
def test_the_prefix_is_replaced_whole_and_other_components_keep_their_names(prefix):
    vae = {"vae.conv.weight": randn(2, 2)}
    convert(save("model.safetensors", prefixed(original(), prefix) | vae))
    assert_same_tensors(load_all("out"), prefixed(original()) | vae)


@pytest.mark.parametrize("tuned_prefix", ["", "model.model.", "net.", "transformer."])
@pytest.mark.parametrize("base_prefix", ["model.model.", "net."])
def test_a_few_layers_merge_whatever_the_two_prefixes(tuned_prefix, base_prefix):
    tuned = {"blocks.1.mlp.weight": randn(64, 32).float()}
    base = save("base.safetensors", prefixed(original(), base_prefix))
    convert(save("tuned.safetensors", prefixed(tuned, tuned_prefix)), onto=base)
    assert_same_tensors(load_all("out"), prefixed(original() | tuned))


def respelled(tensors):
    return {k.replace("attn_qkv", "attn.qkv").replace(".scale", ".weight"): v for k, v in tensors.items()}


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize(
    "spell", [respelled, diffusers_named, lambda tensors: unfused(tensors, ["attn_q", "attn_k", "attn_v"])]
)
def test_a_merge_knows_two_spellings_of_one_tensor(spell, is_whole):
    tuned = {name: each for name, each in original(seed=1).items() if is_whole or name.startswith("blocks.1")}
    output = convert(save("tuned.safetensors", spell(tuned)), onto=save("base.safetensors", original()))
    assert_same_tensors(load_all("out"), prefixed(original() | tuned))
    assert f"{len(tuned)} tensors replaced" in output.notes[0]


def test_pieces_that_comfyui_does_not_read_are_fused():
    convert(save("model.safetensors", unfused(original(), ["attn_q", "attn_k", "attn_v"])), "fp32")
    assert_same_tensors(load_all("out"), prefixed(original()))


@pytest.mark.parametrize("spell", [dict, respelled])
def test_either_spelling_goes_back_to_diffusers_with_grouped_queries(spell):
    save("model.safetensors", spell(original()) | {"v_pred": torch.tensor([])})
    hubconv.convert("model.safetensors", "gguf:f32", loader="diffusers", family="toy.toml", output="out.gguf")
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("out.gguf").tensors}
    assert_same_tensors(found, diffusers_named(original()))


def test_an_unknown_spelling_is_refused_and_a_partial_file_is_noted():
    source = save("odd.safetensors", unfused(original(), ["wq", "wk", "wv"]))
    refused(r"lacks blocks.0.attn_qkv.*It has blocks.0.wk.weight", source, family="toy.toml")
    partial = {name: tensor for name, tensor in original().items() if "mlp" in name or "img_in" in name}
    (note,) = convert(save("partial.safetensors", partial)).notes
    assert "lacks" in note and "--onto" in note


def test_a_diffusers_variant_without_one_of_comfyuis_layers_is_refused():
    tensors = {name: tensor for name, tensor in diffusers_named(original()).items() if "norm" not in name}
    refused("lacks blocks.0.norm.scale", save_diffusers("source", tensors), "comfy", family="toy.toml")


def test_settings_become_markers_and_metadata():
    output = convert(save_diffusers("source", zero_cond_t=True, double=True, heads=2, qk_norm=None), "fp8")
    assert output.notes == []
    assert load_all("out")[f"{PREFIX}__zero__"].numel() == 0
    metadata = safe_open(output.path / output.files[0].path, "pt").metadata()
    assert json.loads(metadata["config"]) == {"transformer": {"precision": "float64"}}
    shutil.rmtree("out")
    convert(save_diffusers("other", zero_cond_t=False))
    assert_same_tensors(load_all("out"), prefixed(original()))


def test_a_marker_can_come_from_another_component():
    save_diffusers("source/transformer")
    write("source/scheduler/scheduler_config.json", '{"prediction_type": "v_prediction"}')
    convert("source", component="transformer")
    assert {"v_pred", f"{PREFIX}v_pred"} < load_all("out").keys()


@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_a_marker_beside_the_denoiser_reaches_both_of_comfyuis_nodes_and_gguf(prefix):
    convert(save("model.safetensors", prefixed(original(), prefix) | {"v_pred": torch.tensor([])}))
    assert load_all("out").keys() == {*prefixed(original()), "v_pred", f"{PREFIX}v_pred"}
    assert gguf_tensors() == {*original(), "v_pred"}


@pytest.mark.parametrize(("config", "is_kept"), [({}, True), ({"zero_cond_t": False}, False)])
def test_a_fine_tunes_config_overrules_its_bases_marker(config, is_kept):
    base = save("base.safetensors", original() | {"__zero__": torch.tensor([])})
    convert(save_diffusers("source", **config), onto=base)
    assert (f"{PREFIX}__zero__" in load_all("out")) == is_kept


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"qk_norm": "layer_norm"}, 'qk_norm is "layer_norm" and not "rms_norm" or null'),
        ({"gated": True, "audio_gated": False}, "gated is true while audio_gated is false"),
        ({"control_layers": [0, 1], "num_layers": 4}, "not evenly spread"),
    ],
)
def test_a_setting_that_comfyui_cannot_be_told_is_refused(config, message):
    source = save_diffusers("source", **config)
    refused(message, source, loader="comfyui", family="toy.toml")
    refused(message, source, "comfy", family="toy.toml", onto=save("base.safetensors", original()))
    hubconv.convert(source, "fp8", family="toy.toml", output="for-diffusers")


def test_a_size_that_comfyui_does_not_detect_is_noted():
    (note,) = convert(save_diffusers("source", heads=3, control_layers=[0, 2], num_layers=4)).notes
    assert "heads is 3 and not 2" in note


def test_a_broken_spelling_is_refused_with_its_file():
    family = write("bad.toml", 'title = "x"\nspellings = [["(", ""]]')
    refused("bad.toml is not a family file.*spellings", save("model.safetensors", original()), family=family)
