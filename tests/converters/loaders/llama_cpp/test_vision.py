"""Each kind of mmproj, judged by llama.cpp against transformers."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import hubconv
from hubconv_core.loaders.llama_cpp.vision.kinds import TOWERS
from tests.support.files import cli, load_all, refused, save, write
from tests.support.llama_cpp import fields_of, run, save_tokenizer, tensors_of, types_of
from tests.support.llama_cpp import save_model as save_language_model
from tests.support.vision_models import (
    CASES,
    DEVIATION,
    MEAN,
    NEWER_CASES,
    errors_in_llama_cpp,
    errors_of,
    save_model,
)

pytestmark = pytest.mark.usefixtures("_library_in_this_process")


def edit_config(section=None, **changes):
    config = json.loads(Path("source/config.json").read_text())
    edited = config[section] if section else config
    edited.update(changes)
    write("source/config.json", config)


def rename_tensors(*pairs):
    tensors = load_all("source")
    for old, new in pairs:
        assert any(old in name for name in tensors), old
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save("source/model.safetensors", tensors)


def mmproj_alone():
    hubconv.convert("source", "gguf:f32", component="mmproj", output="mmproj.gguf", overwrite=True)
    return Path("mmproj.gguf")


def contents_of_mmproj():
    """Gives its keys and tensors, whose order in the file follows the source's."""
    path = mmproj_alone()
    return fields_of(path), {name: each.data.tobytes() for name, each in tensors_of(path).items()}


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_computes_what_transformers_does(name):
    errors = errors_of(CASES[name])
    assert errors.are_within(CASES[name].tolerances), errors


def test_every_kind_has_a_case():
    assert {case.model_type for case in (*CASES.values(), *NEWER_CASES.values())} == TOWERS.keys()


def test_the_judge_notices_a_missing_permutation(monkeypatch):
    monkeypatch.setattr("hubconv_core.loaders.llama_cpp.vision.pixtral.permute", lambda *_: lambda same: same)
    assert errors_of(CASES["mistral3"]).embeddings > 0.1


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "gemma4, sound", "mistral3", "lfm2_vl"])
def test_narrow_types_from_the_hub_in_small_chunks(name, hub, monkeypatch):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 5000)
    case = CASES[name]
    model = save_model("source", case).bfloat16()
    model.save_pretrained("source")
    model.float()
    hub.add("lab/model", Path("source"))
    hubconv.convert("lab/model", "gguf:f16,gguf:bf16", output="out")
    hubconv.convert("lab/model", "gguf:q8_0", component="mmproj", output="out")
    assert hubconv.verify("out").problems == []
    for dtype, most in (("F16", 0.01), ("BF16", 0.03), ("Q8_0", 0.06)):
        path = f"out/mmproj-model-{dtype}.gguf"
        assert dtype in types_of(path).values()
        assert errors_in_llama_cpp(model, case, "out/model-F16.gguf", path).embeddings < most


def test_bounds_that_are_infinite():
    save_model("source", CASES["gemma4, clipped"]).bfloat16().save_pretrained("source")
    tensors = load_all("source")
    for name, tensor in tensors.items():
        if name.endswith(("_min", "_max")):
            tensor.mul_(torch.inf)
    save("source/model.safetensors", tensors)
    hubconv.convert("source", "gguf:bf16,gguf:q8_0", output="out")
    assert hubconv.verify("out", "source").problems == []


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "mistral3", "lfm2_vl", "gemma4_unified"])
def test_both_versions_of_transformers_names(name):
    case = (CASES | NEWER_CASES)[name]
    save_model("source", case)
    as_released = contents_of_mmproj()
    save_model("source", case, save_original_format=False)
    if name == "lfm2_vl":
        rename_tensors(("vision_tower.", "vision_tower.vision_model."))
    assert contents_of_mmproj() == as_released


def test_a_flat_config_that_leaves_its_defaults_out():
    case = CASES["qwen2_5_vl"]
    model = save_model("source", case)
    config = json.loads(Path("source/config.json").read_text())
    config = config.pop("text_config") | config
    config["rope_theta"] = config["rope_parameters"]["rope_theta"]
    config["rope_scaling"] = {
        "type": "mrope",
        "mrope_section": config.pop("rope_parameters")["mrope_section"],
    }
    config["vision_config"] = case.tower | {"in_chans": 3}
    write("source/config.json", config)
    (output,) = hubconv.convert("source", "gguf:f32", output="out").outputs
    assert output.notes == []
    errors = errors_in_llama_cpp(model, case, "out/source-F32.gguf", "out/mmproj-source-F32.gguf")
    assert errors.are_within(case.tolerances), errors


@pytest.mark.parametrize(
    ("processor", "preprocessor", "mean", "deviation"),
    [
        ({"image_processor": {"image_mean": MEAN, "image_std": DEVIATION}}, {}, MEAN, DEVIATION),
        ({"image_seq_length": 16}, {"image_mean": 0.25, "image_std": None}, [0.25] * 3, [0.5] * 3),
        ({}, {"do_normalize": False, "image_mean": MEAN}, [0] * 3, [1] * 3),
        ({}, {"rescale_factor": 2 / 255}, [0.25] * 3, [0.25] * 3),
        ({}, {"do_rescale": False, "image_mean": [51] * 3, "image_std": [255] * 3}, [0.2] * 3, [1] * 3),
    ],
)
def test_the_preprocessors_settings(processor, preprocessor, mean, deviation):
    save_model("source", replace(CASES["gemma3"], preprocessor=preprocessor))
    write("source/processor_config.json", processor)
    fields = fields_of(mmproj_alone())
    assert fields["clip.vision.image_mean"] == pytest.approx(mean)
    assert fields["clip.vision.image_std"] == pytest.approx(deviation)


def _without_tower():
    save("source/model.safetensors", {n: t for n, t in load_all("source").items() if "visual" not in n})


def _with_spare_tensor():
    save("source/model.safetensors", load_all("source") | {"visual.blocks.0.scale": torch.ones(32)})


def _preprocessor(content):
    return lambda: write("source/preprocessor_config.json", content)


def _tower(**changes):
    return lambda: edit_config("vision_config", **changes)


FAULTS = {
    "no preprocessor_config.json": ("gemma3", Path("source/preprocessor_config.json").unlink),
    "preprocessor_config.json is not usable JSON": ("gemma3", _preprocessor("{")),
    "no valid image_std": ("gemma3", _preprocessor({"image_std": [0.5, 0, 0.5]})),
    "no valid image_mean": ("gemma3", _preprocessor({"image_mean": "grey"})),
    "no valid max_tiles": ("lfm2_vl", _preprocessor({"min_tiles": 20})),
    "max_image_size": ("idefics3", _preprocessor({"max_image_size": {"longest_edge": 28}})),
    "hidden_act = relu": ("gemma3", _tower(hidden_act="relu")),
    "window_size = 56": ("qwen2_5_vl", _tower(window_size=56)),
    "not evenly spaced": ("qwen2_5_vl", _tower(fullatt_block_indexes=[0, 3])),
    "rope_theta = 500": ("mistral3", _tower(rope_parameters={"rope_theta": 500})),
    "vision_feature_layer = -2": ("mistral3", lambda: edit_config(vision_feature_layer=-2)),
    "mm_tokens_per_image = 9": ("gemma3", lambda: edit_config(mm_tokens_per_image=9)),
    "no weights for": ("qwen2_5_vl", _without_tower),
    "no place for visual.blocks.0.scale": ("qwen2_5_vl", _with_spare_tensor),
    "IMG_BREAK": ("mistral3", lambda: save_tokenizer("source")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_tower_that_llama_cpp_would_get_wrong_is_left_out(cause):
    name, spoil = FAULTS[cause]
    save_model("source", CASES[name])
    spoil()
    (output,) = hubconv.convert("source", "gguf", output="out").outputs
    assert [path.name for path in Path("out").glob("*.gguf")] == ["source-Q8_0.gguf"]
    assert any(cause in note for note in output.notes), output.notes
    refused(cause, to="gguf", component="mmproj")


def test_an_unknown_kind_is_left_out():
    save_language_model("source", "llava")
    write("source/preprocessor_config.json", {})
    (output,) = hubconv.convert("source", "gguf", output="out").outputs
    cause = "cannot write an mmproj for the model type llava"
    assert any(note.startswith("Only the language model") and cause in note for note in output.notes)
    refused(cause, to="gguf", component="mmproj")


def test_one_tower_is_written_without_the_other():
    save_model("source", CASES["gemma4, sound"])
    edit_config("audio_config", attention_context_left=7)
    (output,) = hubconv.convert("source", "gguf", output="out").outputs
    fields = fields_of("out/mmproj-source-F16.gguf")
    assert fields["clip.has_vision_encoder"]
    assert not any("audio" in key for key in fields)
    assert any("without audio_tower" in note and "context_left = 7" in note for note in output.notes)


@pytest.mark.network
def test_smolvlm_names_a_pictures_colour(real_environment):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    result = cli("convert", model, "--to", "safetensors", "-o", "smol", env=real_environment)
    assert result.returncode == 0, result.stderr
    # Its own setting would enlarge the picture to 16 tiles, and each takes seconds.
    preprocessor = json.loads(Path("smol/preprocessor_config.json").read_text())
    write("smol/preprocessor_config.json", preprocessor | {"size": {"longest_edge": 512}})
    hubconv.convert("smol", "gguf:q8_0", output="out")
    Image.new("RGB", (512, 512), "purple").save("picture.png")
    files = "-m", "out/smol-Q8_0.gguf", "--mmproj", "out/mmproj-smol-F16.gguf", "--image", "picture.png"
    question = "-p", "What colour is this picture? Answer in one word.", "--temp", 0, "-n", 8
    # conda-forge's build has no vector instructions of its own, and is ten times as fast through BLAS.
    speed = "-c", 512, "-t", 1, "-fa", "off", "--no-warmup"
    answer = run(
        "llama-mtmd-cli", *files, *question, *speed, env={**os.environ, "MTMD_BACKEND_DEVICE": "BLAS"}
    )
    assert "purple" in answer.stdout.lower(), answer.stdout
