"""Where a LoRA's keys land: in which component, under which naming, and what happens to those left over."""

import json
import shlex
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import hubconv
from hubconv.job.request import Request
from hubconv_core.tables.lora_syntax import LoraChoice, split_lora
from tests.support import diffusers_models, stable_diffusion
from tests.support.files import failing, load_all, refused, save, write
from tests.support.loras import assert_close, baked, change_of, kohya, noise, pair

PREFIX = "model.diffusion_model."
QUERY = "blocks.0.self_attn.q.weight"
LAYER = "transformer.blocks.0.attn1.to_q"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("low.safetensors:transformer_2", ("low.safetensors", 1, "transformer_2")),
        ("org/style : 0.8 : low", ("org/style", 0.8, "low")),
        ("org/style:low:-.5", ("org/style", -0.5, "low")),
        ("a.safetensors:wan2.2_low_noise.safetensors", ("a.safetensors", 1, "wan2.2_low_noise.safetensors")),
        (r"C:\loras\a.safetensors:2:unet", (r"C:\loras\a.safetensors", 2, "unet")),
        ("C:style", ("C:style", 1, None)),
        ("run:b.safetensors:0.5", ("run:b.safetensors", 0.5, None)),
        ("run:5:0.5", ("run:5", 0.5, None)),
        ("hf://org/style", ("hf://org/style", 1, None)),
        ("https://huggingface.co:443/org/style:high", ("https://huggingface.co:443/org/style", 1, "high")),
    ],
)
def test_the_options_value_is_split(text, expected):
    assert split_lora(text) == LoraChoice(*expected)


def expert():
    return {"head.modulation": noise(1, 2, 8), QUERY: noise(8, 8)}


def save_experts(paths):
    for path in paths:
        save(f"wan/{path}", expert())
    if paths[0].startswith("transformer"):
        parts = {path.partition("/")[0]: ["diffusers", "WanTransformer3DModel"] for path in paths}
        write("wan/model_index.json", {"_class_name": "WanPipeline", **parts})


def changes_in(folder, paths):
    """Gives what was added to each expert. An output has the same files, in the same order."""
    outputs = sorted(Path(folder).rglob("*.safetensors"), key=lambda path: ("_2" in path.name, path))
    pairs = zip(outputs, paths, strict=True)
    return [load_file(output)[QUERY] - load_file(f"wan/{path}")[QUERY] for output, path in pairs]


PIPELINE = [f"{name}/diffusion_pytorch_model.safetensors" for name in ("transformer", "transformer_2")]
FOLDERS = [f"{level}_noise_model/diffusion_pytorch_model.safetensors" for level in ("high", "low")]
LOOSE = [f"wan2.2_t2v_{level}_noise_14B.safetensors" for level in ("high", "low")]


@pytest.mark.parametrize(
    ("paths", "first", "second"),
    [
        (PIPELINE, "transformer", "Low-Noise"),
        (FOLDERS, "high_noise_model", "transformer_2"),
        (LOOSE, "high", "wan2.2_t2v_low_noise_14B"),
    ],
    ids=["pipeline", "folders", "loose"],
)
def test_each_of_two_loras_lands_in_the_expert_that_it_names(paths, first, second):
    save_experts(paths)
    high, low = pair(LAYER, (8, 8)), pair(LAYER, (8, 8))
    files = [save("high.safetensors", high), save("low.safetensors", low)]
    refused(r"does not say which component.*--lora SOURCE:0\.8:\w+", "wan", "fp32", lora=files)
    refused("not among what is being converted. Choose among", "wan", "fp32", lora=f"{files[0]}:unet")

    hubconv.convert("wan", "fp32", lora=[f"{files[0]}:{first}", f"{files[1]}:0.5:{second}"], output="out")
    expected = [change_of(high, LAYER), 0.5 * change_of(low, LAYER)]
    assert_close(dict(enumerate(changes_in("out", paths))), dict(enumerate(expected)))
    assert hubconv.verify("out", "wan", lora=files).problems == []


@pytest.mark.parametrize("paths", [PIPELINE, FOLDERS, LOOSE], ids=["pipeline", "folders", "loose"])
def test_a_lora_that_is_named_for_an_expert_lands_in_it(paths):
    save_experts(paths)
    high, low = pair(LAYER, (8, 8)), pair(LAYER, (8, 8))
    files = [save("style_LowNoise.safetensors", low), save("high_noise_model.safetensors", high)]
    (output,) = hubconv.convert("wan", "fp32", lora=files, output="out").outputs
    expected = [change_of(high, LAYER), change_of(low, LAYER)]
    assert_close(dict(enumerate(changes_in("out", paths))), dict(enumerate(expected)))
    assert sum("since it is named for that expert" in note for note in output.notes) == 2
    assert hubconv.verify("out", "wan", lora=files).problems == []
    both = save("high_noise_and_low_noise.safetensors", low)
    refused("does not say which component", "wan", "fp32", lora=both, output="other")


def test_a_lora_for_the_other_expert_gets_a_warning():
    save_experts(PIPELINE)
    lora = save("low_noise.safetensors", pair(LAYER, (8, 8)))
    (output,) = hubconv.convert("wan", "fp32", component="transformer", lora=lora, output="out").outputs
    assert any("named for the low-noise expert, but went into transformer." in note for note in output.notes)


def test_one_lora_may_hold_keys_for_both_experts():
    save_experts(PIPELINE)
    second = LAYER.replace("transformer", "transformer_2")
    lora = pair(LAYER, (8, 8)) | pair(second, (8, 8))
    hubconv.convert("wan", "fp32", lora=save("both.safetensors", lora), output="out")
    expected = [change_of(lora, LAYER), change_of(lora, second)]
    assert_close(dict(enumerate(changes_in("out", PIPELINE))), dict(enumerate(expected)))

    alone = baked("wan", lora, component="transformer_2", skip_unmatched=True)
    assert torch.allclose(alone[QUERY], load_file(f"wan/{PIPELINE[1]}")[QUERY] + expected[1], atol=1e-6)


def test_the_receipt_and_the_card_repeat_the_component_and_the_skipping(hub):
    save_experts(PIPELINE)
    hub.add("lab/wan", Path("wan"))
    lora = pair(LAYER, (8, 8)) | pair("transformer.blocks.0.attn2.add_k_proj", (8, 8))
    hub.add("lab/style", save("style/x.safetensors", lora).parent)
    job = {"source": "lab/wan", "to": "fp32", "output": "out", "skip_unmatched": True}
    result = hubconv.convert(**job, lora="lab/style:0.5:transformer_2")
    assert result.loras[0].component == "transformer_2"
    assert hubconv.verify("out").compared
    assert hubconv.verify("out").problems == []

    command = next(line for line in Path("out/README.md").read_text().splitlines() if "--lora" in line)
    words = shlex.split(command)
    again = {**job, "lora": words[words.index("--lora") + 1]}
    assert "--skip-unmatched" in words
    assert hubconv.convert(**again, skip_done=True).outputs[0].status == "up to date"
    with failing("another LoRA component"):
        hubconv.convert(**job, lora="lab/style:0.5:transformer", skip_done=True)

    from_a_jobs_file = Request.from_long_options({**again, "skip_unmatched": "true"})
    assert (from_a_jobs_file.skip_unmatched, from_a_jobs_file.lora) == (True, (again["lora"],))


def test_an_output_from_before_loras_had_components_still_verifies():
    save_experts(PIPELINE)
    lora = save("high.safetensors", pair(LAYER, (8, 8)))
    hubconv.convert("wan", "fp32", lora=f"{lora}:transformer", output="out")
    receipt = json.loads(Path("out/hubconv.json").read_text())
    del receipt["outputs"][0]["loras"][0]["component"], receipt["outputs"][0]["skip_unmatched"]
    write("out/hubconv.json", receipt)
    assert hubconv.verify("out", "wan", lora=lora).problems == []


def test_a_folder_with_a_colon_in_its_name_is_no_component():
    tensors = expert()
    lora = pair(LAYER, (8, 8))
    save("run:final/x.safetensors", lora)
    hubconv.convert(save("wan.safetensors", tensors), "fp32", lora="run:final:2", output="o.safetensors")
    assert_close(load_file("o.safetensors"), tensors | {QUERY: tensors[QUERY] + 2 * change_of(lora, LAYER)})


@pytest.mark.parametrize(
    ("extra", "listed"),
    [
        (pair("diffusion_model.blocks.0.cross_attn.k_img", (8, 8)), "blocks.0.cross_attn.k_img"),
        ({"diffusion_model.blocks.0.self_attn.q.diff_b": torch.ones(8)}, "q.diff_b"),
        ({"bundle_emb.cat.string_to_param.*": torch.ones(8)}, "bundle_emb.cat"),
        ({f"lora_te_layers_{n}_fc.diff": torch.ones(8) for n in range(50)}, "lora_te_layers_*_fc (50)"),
    ],
    ids=["layer", "bias", "embedding", "many"],
)
def test_keys_without_a_weight_are_refused_or_skipped_and_listed(extra, listed):
    tensors = expert()
    source = save("wan.safetensors", tensors)
    lora = pair(LAYER, (8, 8))
    path = save("x.safetensors", lora | extra)
    refused("(?i)add --skip-unmatched", source, "fp32", lora=path)
    refused(
        "no weight|no bias|no part", source, "fp32", lora=save("y.safetensors", extra), skip_unmatched=True
    )
    result = hubconv.convert(source, "fp32", lora=path, skip_unmatched=True, output="o.safetensors")
    assert [note for note in result.outputs[0].notes if note.startswith("Skipped") and listed in note]
    assert_close(load_file("o.safetensors"), tensors | {QUERY: tensors[QUERY] + change_of(lora, LAYER)})


def on_everything(tensors, prefix):
    """Gives a LoRA that changes each tensor of a denoiser, with DoRA on every other matrix."""
    lora = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        module = kohya(prefix, name)
        if name.endswith(".bias"):
            lora[f"{module.removesuffix('_bias')}.diff_b"] = noise(*tensor.shape)
        elif not name.endswith(".weight") or tensor.ndim == 1:
            lora[f"{module}.diff"] = noise(*tensor.shape)
        else:
            lora |= pair(module, tensor.shape)
            if number % 4:
                lora[f"{module}.dora_scale"] = noise(1, tensor.shape[1]) + 1
    return lora


@pytest.mark.parametrize("family", ["flux", "flux-2", "wan", "hunyuan-video"])
def test_baking_before_or_after_renaming_gives_the_same_under_either_naming(family):
    model, _ = diffusers_models.build(family)
    model.save_pretrained("source")
    hubconv.convert("source", "comfy", output="renamed.safetensors")
    renamed = {name.removeprefix(PREFIX): each for name, each in load_file("renamed.safetensors").items()}
    for lora in (on_everything(model.state_dict(), "lycoris"), on_everything(renamed, "lora_unet")):
        after = baked("renamed.safetensors", lora)
        hubconv.convert("source", "fp32", lora="style.safetensors", output="tuned", overwrite=True)
        hubconv.convert("tuned", "comfy", output="before.safetensors", overwrite=True)
        assert_close(load_file("before.safetensors"), after)
        assert not [name for name in renamed if torch.equal(renamed[name], after[PREFIX + name])]


def test_every_spelling_of_hunyuan_videos_layers_is_one_layer():
    name = "double_blocks.0.img_mlp.0.weight"
    fused = "double_blocks.0.img_attn.qkv.weight"
    tensors = {"txt_in.individual_token_refiner.blocks.0.norm1.weight": noise(8)}
    tensors |= {name: noise(16, 8), fused: noise(24, 8)}
    source = save("hunyuan.safetensors", tensors)
    musubi, tencent = "lora_unet_double_blocks_0_img_mlp_fc1", "transformer.double_blocks.0.img_attn_v"
    lora = pair(musubi, (16, 8)) | pair(tencent, (8, 8))
    tensors[name] += change_of(lora, musubi)
    tensors[fused][16:] += change_of(lora, tencent)
    assert_close(baked(source, lora), tensors)


def kohyas_lora(kind, unet_tensors):
    """Gives a LoRA for a UNet's attention and convolutions, and for each text encoder's layers."""
    models = stable_diffusion.models(kind)
    lora = {}
    for name, tensor in unet_tensors.items():
        is_in_a_block = "_block" in name and not name.startswith("input_blocks.0.")
        if is_in_a_block and tensor.ndim > 1:
            lora |= pair(kohya("lora_unet", name), tensor.shape)
    prefixes = {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2"} if kind == "sdxl" else {}
    for folder, prefix in (prefixes or {"text_encoder": "lora_te"}).items():
        for name, tensor in stable_diffusion.weights(models[folder]).items():
            if ".layers." in name and tensor.ndim == 2:
                lora |= pair(kohya(f"{prefix}_text_model", name), tensor.shape)
    return lora


@pytest.mark.parametrize("kind", ["sd2", "sdxl"])
def test_kohyas_files_match_diffusers_in_a_pipeline_and_in_one_checkpoint(kind):
    stable_diffusion.save_pipeline("source", kind)
    hubconv.convert("source", "fp32", loader="comfyui", output="whole.safetensors")
    whole = load_file("whole.safetensors")
    original = {name.removeprefix(PREFIX): each for name, each in whole.items() if name.startswith(PREFIX)}
    # kohya names SDXL's layers as the checkpoint does, and the older models' as diffusers does.
    lora = kohyas_lora(
        kind, original if kind == "sdxl" else stable_diffusion.models(kind)["unet"].state_dict()
    )

    index = json.loads(Path("source/model_index.json").read_text())
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    pipeline = diffusers.DiffusionPipeline.from_pretrained("source", **absent)
    pipeline.load_lora_weights(dict(lora))
    pipeline.fuse_lora(lora_scale=0.5)
    pipeline.unload_lora_weights()

    in_one_file = stable_diffusion.turned_back(baked("whole.safetensors", lora, ":0.5"), kind)
    hubconv.convert("source", "fp32", lora="style.safetensors:0.5", output="out")
    for folder in in_one_file.keys() - {"vae"}:
        expected = stable_diffusion.weights(getattr(pipeline, folder))
        in_folder = {
            name.removeprefix("text_model."): each for name, each in load_all(f"out/{folder}").items()
        }
        assert_close(in_folder, expected)
        assert_close({name: in_one_file[folder][name] for name in expected}, expected)


CLIP = "text_model.encoder.layers.0.mlp.fc1"
T5 = "encoder.block.0.layer.0.SelfAttention.q"


def flux_with_encoders():
    tensors = {f"{PREFIX}double_blocks.0.img_attn.norm.key_norm.scale": noise(4)}
    names = (
        f"{PREFIX}img_in",
        f"text_encoders.clip_l.transformer.{CLIP}",
        f"text_encoders.t5xxl.transformer.{T5}",
    )
    return tensors | {f"{name}.weight": noise(32, 32) for name in names}


@pytest.mark.parametrize(
    ("module", "layer"),
    [
        (kohya("lora_te1", CLIP), CLIP),
        (f"text_encoder.{CLIP}", CLIP),
        (f"text_encoders.clip_l.transformer.{CLIP}", CLIP),
        (kohya("lora_te2", T5), T5),
        (kohya("lora_te3", T5), T5),
        (f"text_encoders.t5xxl.transformer.{T5}", T5),
    ],
    ids=range(6),
)
def test_a_text_encoders_keys_find_it_in_a_checkpoint_and_in_a_file_of_its_own(module, layer):
    tensors = flux_with_encoders()
    (name,) = (name for name in tensors if layer in name)
    lora = pair(module, (32, 32))
    changed = tensors[name] + change_of(lora, module)
    assert_close(baked(save("flux.safetensors", tensors), lora), tensors | {name: changed})
    alone = save("encoder.safetensors", {f"{layer}.weight": tensors[name]})
    assert_close(baked(alone, lora), {f"{layer}.weight": changed})


def test_the_second_clips_keys_never_land_in_the_first():
    lora = save("x.safetensors", pair(kohya("lora_te2", CLIP), (32, 32)))
    refused("match no weight", save("flux.safetensors", flux_with_encoders()), "fp32", lora=lora)
    refused(
        "match no weight", save("clip_l.safetensors", {f"{CLIP}.weight": noise(32, 32)}), "fp32", lora=lora
    )


def test_a_gguf_holds_no_text_encoder_for_its_keys():
    lora = pair(kohya("lora_te1", CLIP), (32, 32)) | pair("lora_unet_img_in", (32, 32))
    source = save("flux.safetensors", flux_with_encoders())
    refused("1 of the 2 layers.*--skip-unmatched", source, "gguf:f16", lora=save("x.safetensors", lora))


def test_two_loras_of_one_repo_are_each_reported(hub):
    save("model.safetensors", {"layer.weight": torch.ones(4, 4)})
    for name in ("a", "b"):
        save(f"loras/{name}.safetensors", pair("layer", (4, 4)))
    hub.add("lab/styles", Path("loras"))
    loras = [f"hf://lab/styles/{name}.safetensors" for name in ("a", "b")]
    notes = hubconv.convert("model.safetensors", "fp32", lora=loras, output="out").outputs[0].notes
    baked_notes = [note for note in notes if note.startswith("Baked")]
    assert [note.split()[1] for note in baked_notes] == [each.removeprefix("hf://") for each in loras]
