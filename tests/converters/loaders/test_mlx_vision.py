"""Vision models for MLX, judged by mlx-vlm's logits for a prompt with a picture."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save_file

import hubconv
from hubconv_core.models.mlx_types import mlx_model_types, mlx_type
from tests.support import mlx_models, mlx_vision_models
from tests.support.files import assert_same_tensors, refused
from tests.support.mlx_models import distance
from tests.support.mlx_vision_models import VISION_MODELS, logits_in_mlx_vlm, logits_in_transformers

NOT_IN_MLX_LM = ("idefics3", "smolvlm", "lfm2_vl")
# mlx-vlm approximates a few GELUs that transformers does not.
EXACT = 5e-4
EIGHT_BITS = 0.05
build = cache(mlx_vision_models.build)


@pytest.fixture(autouse=True)
def _without_asking_transformers(monkeypatch):
    """Converts as the base install does. A look at a type that the catalogue lacks takes many seconds."""
    monkeypatch.setattr("hubconv.blueprints.asking.find_spec", lambda _: None)


def saved(name, **top):
    """Saves the model as `source`, and gives its logits."""
    model = build(name, **top)
    model.save_pretrained("source")
    return logits_in_transformers(model, name)


def converted(to="fp32", **options):
    hubconv.convert("source", to, loader="mlx", output="out", overwrite=True, **options)
    return "out"


def edit_config(edit):
    path = Path("source/config.json")
    config = json.loads(path.read_text())
    edit(config)
    path.write_text(json.dumps(config))


def test_every_type_with_a_tower_is_judged():
    listed = {name for name in mlx_model_types() if mlx_type(name).towers}
    assert listed == {case.model_type for case in VISION_MODELS.values()}


@pytest.mark.parametrize("name", VISION_MODELS)
def test_mlx_vlm_gives_the_logits_of_transformers(name):
    expected = saved(name)
    assert distance(logits_in_mlx_vlm(converted(), name), expected) < EXACT
    if name not in NOT_IN_MLX_LM:
        of_text = mlx_models.logits_in_transformers(build(name))
        assert distance(mlx_models.logits_in_mlx("out"), of_text) < EXACT

    assert EXACT < distance(logits_in_mlx_vlm(converted("mlx:8bit"), name), expected) < EIGHT_BITS
    assert hubconv.verify("out", "source").problems == []
    scaled = [key for key in load_file("out/model.safetensors") if key.endswith(".scales")]
    assert {key.partition(".")[0] for key in scaled} == {"language_model"}


def test_a_fault_in_the_tower_would_show():
    expected = saved("qwen3_5")
    tensors = load_file(f"{converted()}/model.safetensors")
    kernel = "vision_tower.patch_embed.proj.weight"
    save_file(tensors | {kernel: tensors[kernel].transpose(2, 3).contiguous()}, "out/model.safetensors")
    assert distance(logits_in_mlx_vlm("out", "qwen3_5"), expected) > EIGHT_BITS


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "gemma3", "mistral3"])
def test_the_names_that_a_model_has_in_memory_give_the_same_weights(name):
    saved(name)
    expected = load(Path(converted(), "model.safetensors").read_bytes())
    tensors = {key: tensor.clone() for key, tensor in build(name).state_dict().items()}
    save_file(tensors, "source/model.safetensors", {"format": "pt"})
    assert_same_tensors(load_file(f"{converted()}/model.safetensors"), expected)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen_s_published_flat_config_is_read(name):
    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        config |= text | {"model_type": name, "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        del config["vision_config"]["model_type"], config["vision_config"]["rope_parameters"]

    expected = saved(name, tie_word_embeddings=True)
    edit_config(flatten)
    assert distance(logits_in_mlx_vlm(converted("mlx:8bit"), name), expected) < EIGHT_BITS
    of_text = mlx_models.logits_in_transformers(build(name, tie_word_embeddings=True))
    assert distance(mlx_models.logits_in_mlx("out"), of_text) < EIGHT_BITS


@pytest.mark.parametrize("keep", ["*embed_tokens*", "*lm_head*"])
def test_gemma_3_s_head_stays_the_twin_of_its_embedding(keep):
    expected = saved("gemma3")
    assert distance(logits_in_mlx_vlm(converted("mlx:8bit", keep=[keep]), "gemma3"), expected) < EIGHT_BITS


def test_gemma_3_with_a_head_of_its_own_is_refused():
    saved("gemma3")
    tensors = load_file("source/model.safetensors")
    save_file(tensors | {"language_model.lm_head.weight": torch.ones(96, 64)}, "source/model.safetensors")
    refused("head of its own", to="mlx:4bit")


@pytest.mark.parametrize(
    ("name", "part", "settings", "complaint"),
    [
        ("qwen2_5_vl", "text_config", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ("qwen3_5", "text_config", {"rope_scaling": {"type": "linear", "factor": 4.0}}, "linear"),
        ("qwen3_vl", "vision_config", {"hidden_act": "relu"}, "vision_config.hidden_act"),
        ("smolvlm", "text_config", {"model_type": "helium"}, "helium"),
    ],
)
def test_a_setting_that_mlx_vlm_would_ignore_is_refused(name, part, settings, complaint):
    saved(name)
    edit_config(lambda config: config[part].update(settings))
    refused(complaint, to="mlx:4bit")
