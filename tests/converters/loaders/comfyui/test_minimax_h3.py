"""MiniMax-H3's two orders of q, k and v, and the frequencies that ComfyUI loads. diffusers is the judge."""

import json

import gguf
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers

import hubconv
from tests.support.comfyui_layouts import layout, save_sparse
from tests.support.denoisers.minimax_h3_and_others import CASES, minimax_h3
from tests.support.files import assert_same_tensors, load_all, refused, save, save_shards, write

PREFIX = "model.diffusion_model."
AUTHORS_CONFIG = {"_class_name": "MiniMaxH3DiTModel"}


def _for_comfyui(source, output="out"):
    hubconv.convert(source, "comfy", output=output)
    return {name.removeprefix(PREFIX): tensor for name, tensor in load_all(output).items()}


@pytest.fixture
def model():
    return CASES["minimax-h3"].random_model()


@pytest.fixture
def original(model):
    """Random tensors under the original names, which can be read in either order."""
    model.save_pretrained("diffusers")
    return _for_comfyui("diffusers", "original")


def _as_diffusers_reads(tensors, model, order):
    return convert_minimax_h3_transformer_checkpoint_to_diffusers(
        dict(tensors), model.config, qkv_layout=order
    )


@pytest.mark.parametrize(
    ("config", "shards", "order"),
    [
        (AUTHORS_CONFIG, 2, "interleaved"),
        (AUTHORS_CONFIG, 0, "interleaved"),
        ({"qkv_layout": "interleaved"}, 2, "interleaved"),
        ({**AUTHORS_CONFIG, "qkv_layout": "stacked"}, 2, "stacked"),
        (None, 0, "stacked"),
    ],
)
def test_the_files_around_the_weights_tell_their_order(model, original, config, shards, order):
    if shards:
        save_shards("source", original, shards)
    else:
        save("source/model.safetensors", original)
    if config:
        write("source/config.json", json.dumps(config))

    written = _for_comfyui("source")
    expected = _as_diffusers_reads(original, model, order)
    assert_same_tensors(_as_diffusers_reads(written, model, "stacked"), expected)
    assert_same_tensors(_for_comfyui("out", "again"), written)


def test_the_authors_order_is_also_undone_for_diffusers(model, original):
    save_shards("source", original, 2)
    write("source/config.json", json.dumps(AUTHORS_CONFIG))
    hubconv.convert("source", "gguf:f32", loader="diffusers", output="back.gguf")
    written = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("back.gguf").tensors}
    assert_same_tensors(written, _as_diffusers_reads(original, model, "interleaved"))


def test_shards_that_could_have_either_order_are_refused(original):
    save_shards("source", original, 2)
    refused("does not tell the order of its q, k and v")
    write("source/config.json", json.dumps({"qkv_layout": "sideways"}))
    refused("does not tell the order of its q, k and v")


def test_heads_that_do_not_divide_the_rows_are_refused(original):
    save("source/model.safetensors", original | {"blocks.1.attn.q_norm.weight": torch.ones(5)})
    write("source/config.json", json.dumps(AUTHORS_CONFIG))
    refused(r"blocks\.1\.attn\.qkv_proj\.weight \[192, 64\] does not divide into heads")


def test_a_pruned_file_keeps_its_narrow_modulation_layers():
    save_sparse("pruned.safetensors", layout("minimax-h3-pruned").shapes)
    (output,) = hubconv.convert("pruned.safetensors", "fp8", dry_run=True).outputs
    assert {group.label: group.tensors for group in output.kept}["low-rank modulation"] == 50


def test_the_rotary_frequencies_are_those_that_diffusers_computes():
    model = minimax_h3(rope_theta=500.0, rope_freq_dim=5)
    model.save_pretrained("source")
    torch.testing.assert_close(
        _for_comfyui("source")["rope.inv_freq"], model.rope.inv_freq, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("setting", [{"rope_freq_dim": 10**12}, {"rope_theta": "large"}, {"rope_theta": -1}])
def test_unusable_rotary_settings_are_refused(model, setting):
    model.save_pretrained("source")
    write("source/config.json", json.dumps(json.loads(model.to_json_string()) | setting))
    refused(f"The config's {next(iter(setting))} is not a", to="comfy")
