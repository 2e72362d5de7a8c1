"""Choosing the right weights in repos laid out as real ones are."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import hubconv
from tests.support.files import (
    blocks,
    contents,
    failing,
    llama_folder,
    load_all,
    ltx2,
    randn,
    same_bytes,
    save,
    save_shards,
    write,
)

DOCUMENTS = {"README.md", "hubconv.json", "hubconv-error.png"}
WEIGHTS = "diffusion_pytorch_model"


def written(source, to="fp8", **options):
    hubconv.convert(source, to, output="out", **options)
    assert hubconv.verify("out", source).problems == []
    return set(contents("out")) - DOCUMENTS


def wan():
    return {"head.modulation": randn(1, 2, 64), "blocks.0.self_attn.q.weight": randn(64, 64)}


def pipeline(folder, denoisers=("transformer",), variant=""):
    index = {"_class_name": "SomePipeline", "safety_checker": [None, None], "boundary_ratio": 0.9}
    for name in (*denoisers, "vae"):
        index[name] = ["diffusers", "Model"]
        write(f"{folder}/{name}/config.json", {"_class_name": "Model"})
        save(f"{folder}/{name}/{WEIGHTS}{variant}.safetensors", blocks())
    write(f"{folder}/model_index.json", index)


def test_duplicates_stay_out_of_a_transformers_output():
    source = llama_folder("source")
    for path in ("consolidated.safetensors", "model.fp16.safetensors", "original/model.safetensors"):
        save(source / path, blocks())
    for path in (
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "onnx/config.json",
        "training_args.bin",
    ):
        write(source / path, "x")
    write(source / ".git/config", "secret")
    write(source / "1_Pooling/config.json", "{}")
    assert written(source) == {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "LICENSE",
        "1_Pooling/config.json",
    }


def test_both_denoisers_of_a_pipeline_are_converted_and_variant_names_dropped():
    pipeline("source", ("transformer", "transformer_2"), ".fp16")
    paths = written("source")
    assert {f"{name}/{WEIGHTS}.safetensors" for name in ("transformer", "transformer_2", "vae")} < paths
    for name, dtype in {
        "transformer": "float8_e4m3fn",
        "transformer_2": "float8_e4m3fn",
        "vae": "bfloat16",
    }.items():
        assert load_all(f"out/{name}")["blocks.0.fc.weight"].dtype == getattr(torch, dtype)


def test_a_component_becomes_a_folder_of_its_own():
    pipeline("source")
    write("source/LICENSE.md", "Terms.")
    assert written("source", component="Transformer/") == {
        "config.json",
        f"{WEIGHTS}.safetensors",
        "LICENSE.md",
    }


def test_wans_two_stages_become_one_comfyui_file_each():
    for stage in ("high_noise_model", "low_noise_model"):
        save_shards(f"Wan2.2/{stage}", wan(), 2, WEIGHTS)
        write(f"Wan2.2/{stage}/config.json", {"_class_name": "WanModel", "model_type": "t2v"})
    write("Wan2.2/Wan2.1_VAE.pth", "x")
    assert written("Wan2.2") == {f"Wan2.2_{stage}_noise_model_fp8.safetensors" for stage in ("high", "low")}


def test_flux_gives_its_pipeline_by_default_and_its_root_file_to_comfyui():
    pipeline("source")
    names = (
        "double_blocks.0.img_attn.norm.key_norm.scale",
        "img_in.weight",
        "double_blocks.0.img_attn.qkv.weight",
    )
    save(
        "source/flux1-dev.safetensors",
        {name: randn(64, 64) if "weight" in name else randn(8) for name in names},
    )
    save("source/ae.safetensors", {"encoder.conv_in.weight": randn(8, 3, 3, 3)})
    assert not {path for path in written("source") if "/" not in path} - {"model_index.json"}
    (output,) = hubconv.convert("source", "fp8", loader="ComfyUI", output="comfy").outputs
    assert [file.path for file in output.files] == ["flux1-dev_fp8.safetensors"]


def test_ltx2s_dev_and_distilled_are_listed_with_sizes():
    pipeline("source")
    for name in ("dev", "distilled"):
        save(f"source/ltx-2-{name}.safetensors", ltx2())
    save("source/ltx-2-dev-fp8.safetensors", {name: t.to(torch.float8_e4m3fn) for name, t in ltx2().items()})
    save("source/upscaler.safetensors", blocks())
    with failing(r"--file ltx-2-distilled.safetensors  \([\d.]+ kB\)"):
        hubconv.convert("source", "fp8")
    assert set(hubconv.inspect("source").candidates) == {
        "--file ltx-2-dev.safetensors",
        "--file ltx-2-distilled.safetensors",
        "--component transformer",
        "--for diffusers",
    }
    assert written("source", file="./LTX-2-dev.safetensors") == {"ltx-2-dev_fp8.safetensors"}


@pytest.mark.parametrize(
    "given", ["source", "source/model.safetensors.index.json", "source/model-00002-of-00003.safetensors"]
)
def test_shards_are_found_from_any_of_their_names(given):
    source = blocks(5)
    save_shards("source", source, 3)
    hubconv.convert(given, "safetensors", output="whole.safetensors")
    assert all(same_bytes(tensor, source.pop(name)) for name, tensor in load_all(".").items())
    assert not source


def test_resharding_writes_a_true_index():
    source = load_all(llama_folder("source", layers=6))
    assert (
        len([path for path in written("source", "safetensors", max_shard_size="17 kb") if "-of-" in path])
        == 4
    )
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in source.values())
    assert index["weight_map"].keys() == source.keys()
    for name, file in index["weight_map"].items():
        assert same_bytes(safe_open(f"out/{file}", "pt").get_tensor(name), source[name])


def test_a_quantized_source_can_still_be_resharded():
    hubconv.convert(save("ltx.safetensors", ltx2()), "fp8", output="small.safetensors")
    assert len(written("small.safetensors", "safetensors", max_shard_size=20_000)) > 2


def test_a_loose_files_neighbours_are_not_taken_along():
    write("Downloads/taxes.txt", "private")
    write("Downloads/config.json", "not even JSON")
    assert written(save("Downloads/my modèle.safetensors", blocks())) == {"my modèle_fp8.safetensors"}


def test_a_link_out_of_the_source_is_not_copied():
    (llama_folder("source") / "notes.txt").symlink_to(write("id_rsa", "private").absolute())
    assert "notes.txt" not in written("source")
    assert "notes.txt was left out" in Path("out/README.md").read_text()


def test_an_earlier_output_inside_the_source_is_no_part_of_it(monkeypatch):
    monkeypatch.chdir(llama_folder("model"))
    hubconv.convert(".", "fp8")
    hubconv.convert(".", "fp16")
    assert set(contents("model-FP16")) - DOCUMENTS == set(contents("model-FP8")) - DOCUMENTS


def test_keep_and_exclude_take_globs_with_or_without_the_wrapper_prefix():
    save("ltx.safetensors", ltx2())
    written("ltx.safetensors", keep=["transformer_blocks.0.attn1", "*.net.2.weight"], exclude="vae.*")
    tensors = load_all("out")
    assert [name for name in tensors if "scale" in name and "table" not in name] == [
        "model.diffusion_model.transformer_blocks.0.ff.net.0.proj.weight_scale"
    ]
    assert not [name for name in tensors if name.startswith("vae")]


def test_single_file_outputs_share_a_folder_and_a_card():
    save("ltx.safetensors", ltx2())
    hubconv.convert("ltx.safetensors", "fp8,FP16", output="out")
    assert written("ltx.safetensors", "fp32") == {f"ltx_{to}.safetensors" for to in ("fp8", "fp16", "fp32")}
    assert all(f"ltx_{to}.safetensors" in Path("out/README.md").read_text() for to in ("fp8", "fp16", "fp32"))


def test_json_and_cards_with_a_bom_and_crlf_give_the_same_output():
    hubconv.convert(llama_folder("clean/model"), "fp8", output="clean/out")
    source = llama_folder("windows/model")
    for name in ("config.json", "README.md"):
        write(source / name, b"\xef\xbb\xbf\r\n" + (source / name).read_bytes().replace(b"\n", b"\r\n"))
    hubconv.convert(f" {source} ", " FP8 ", output="windows/out")
    assert contents("windows/out") == contents("clean/out")


def test_every_tensor_is_aligned_for_loaders_that_map_the_file():
    save("ltx.safetensors", {**ltx2(), "flag": torch.ones(3, dtype=torch.bool), "odd": randn(3)})
    hubconv.convert("ltx.safetensors", "fp8", output="out.safetensors")
    data = Path("out.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    widths = {"F32": 4, "BF16": 2}
    assert int.from_bytes(data[:8], "little") % 8 == 0
    assert not [
        e for e in header.values() if "dtype" in e and e["data_offsets"][0] % widths.get(e["dtype"], 1)
    ]
