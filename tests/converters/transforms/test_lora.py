"""Baked LoRAs, judged by peft and by diffusers' `fuse_lora`."""

import json
from pathlib import Path

import peft
import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders.lora_conversion_utils import _convert_kohya_flux_lora_to_diffusers
from safetensors.torch import load_file

import hubconv
from tests.support import diffusers_models, transformers_models
from tests.support.files import (
    assert_same_tensors,
    blocks,
    load_all,
    randn,
    refused,
    relative_error,
    save,
    write,
)

UP = "blocks.0.fc.lora_up.weight"
DOWN = "blocks.0.fc.lora_down.weight"


def bake(source, lora, to="fp32", **options):
    hubconv.convert(source, to, lora=lora, output="out", overwrite=True, **options)
    assert hubconv.verify("out", source, lora=lora).problems == []


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1.*q_proj": 3, "v_proj": 20}}),
        ("qwen2", {"lora_bias": True}),
        ("gemma3", {"target_modules": ["q_proj", "v_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
    ids=range(6),
)
def test_peft_computes_the_same(model_type, settings):
    model = transformers_models.build(model_type)
    model.save_pretrained("source")
    before = transformers_models.output_of(model)
    tuned = peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=True, **settings)
    ).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    tuned.save_pretrained("adapter")
    expected = transformers_models.output_of(tuned)
    assert relative_error(before, expected) > 0.01
    for lora in ("adapter", "adapter/adapter_model.safetensors"):
        bake("source", lora)
        assert (
            relative_error(transformers_models.output_of(type(model).from_pretrained("out")), expected) < 1e-5
        )


def test_convolutions_match_peft():
    model, inputs = diffusers_models.build("sdxl")
    model.save_pretrained("source")
    model.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=["conv1", "to_q"], init_lora_weights=False)
    )
    model.save_lora_adapter("adapter")
    bake("source", "adapter")
    outputs = (
        diffusers_models.output_of(each, inputs) for each in (type(model).from_pretrained("out"), model)
    )
    assert relative_error(*outputs) < 1e-5


@pytest.fixture
def flux():
    pipeline, absent = diffusers_models.flux_pipeline()
    pipeline.save_pretrained("source")
    return pipeline, absent


def test_diffusers_fuse_lora_draws_the_same_picture_under_either_naming(flux):
    pipeline, absent = flux
    before = diffusers_models.picture_from(pipeline)
    layers = ["to_q", "to_v", "add_k_proj", "proj_mlp", "proj_out", "norm_out.linear"]
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=layers, init_lora_weights=False)
    pipeline.transformer.add_adapter(settings)
    state = peft.get_peft_model_state_dict(pipeline.transformer)
    pipeline.save_lora_weights(
        "adapter", transformer_lora_layers=state, transformer_lora_adapter_metadata=settings.to_dict()
    )
    fused = DiffusionPipeline.from_pretrained("source", **absent)
    fused.load_lora_weights("adapter")
    fused.fuse_lora(lora_scale=0.8)
    bake("source", ["adapter:0.5", "adapter: .3"])
    expected = diffusers_models.picture_from(fused)
    assert relative_error(before, expected) > 0.01
    assert (
        relative_error(
            diffusers_models.picture_from(DiffusionPipeline.from_pretrained("out", **absent)), expected
        )
        < 1e-5
    )
    hubconv.convert("out", "comfy", output="baked-then-renamed.safetensors")
    hubconv.convert("source", "comfy", lora="adapter:0.8", output="renamed-then-baked.safetensors")
    first, second = map(load_file, ("baked-then-renamed.safetensors", "renamed-then-baked.safetensors"))
    assert all(torch.allclose(first[name], second[name], atol=1e-6) for name in first)


def test_kohyas_fused_flux_layers_match_diffusers(flux):
    pipeline, absent = flux
    lora = {}
    for seed, (name, rows, columns) in enumerate(
        [("img_attn_qkv", 192, 64), ("txt_attn_qkv", 192, 64), ("img_mlp_2", 64, 256)]
    ):
        module = f"lora_unet_double_blocks_0_{name}"
        lora[f"{module}.lora_up.weight"] = randn(rows, 4, dtype=torch.float32, seed=seed) * 9
        lora[f"{module}.lora_down.weight"] = randn(4, columns, dtype=torch.float32, seed=seed + 9)
        lora[f"{module}.alpha"] = torch.tensor(7)
    bake("source", save("kohya.safetensors", lora))
    pipeline.load_lora_weights(_convert_kohya_flux_lora_to_diffusers(lora))
    pipeline.fuse_lora()
    baked = DiffusionPipeline.from_pretrained("out", **absent)
    assert relative_error(*map(diffusers_models.picture_from, (baked, pipeline))) < 1e-5


def test_a_text_encoders_keys_are_baked_or_refused(flux):
    transformers_models.build("t5").save_pretrained("source/text_encoder_2")
    index = json.loads(Path("source/model_index.json").read_text())
    write("source/model_index.json", {**index, "text_encoder_2": ["transformers", "T5EncoderModel"]})
    module = "lora_te2_encoder_block_0_layer_0_SelfAttention_q"
    name = "encoder.block.0.layer.0.SelfAttention.q.weight"
    lora = save(
        "te.safetensors",
        {f"{module}.lora_up.weight": torch.ones(64, 1), f"{module}.lora_down.weight": torch.ones(1, 64)},
    )
    refused("match no weight that is being converted", lora=lora, loader="comfyui")
    bake("source", lora, "fp8")
    assert torch.equal(load_all("out/text_encoder_2")[name], load_all("source/text_encoder_2")[name] + 1)


def test_the_sum_is_rounded_once_across_many_chunks(hub):
    source = {
        "blocks.0.fc.weight": randn(1500, 1000),
        "blocks.0.fc.bias": randn(1500),
        "norm.weight": randn(9),
    }
    # Small integers, so that the product is exact in any order of summing.
    up = (randn(1500, 4) * 40).round()
    down = (randn(4, 1000) * 40).round()
    extras = {"blocks.0.fc.diff_b": randn(1500, seed=3), "norm.diff": randn(9, seed=4)}
    hub.add("lab/style", save("style/x.safetensors", {UP: up, DOWN: down, **extras}).parent)
    bake(save("in.safetensors", source), [f"lab/style:{2**-13:.13f}"] * 2, "safetensors")
    deltas = dict(zip(source, [up.float() @ down.float(), *extras.values()], strict=True))
    steps = {name: delta.float() * 2**-13 for name, delta in deltas.items()}
    assert_same_tensors(
        load_all("out"),
        {name: (t.float() + steps[name] + steps[name]).bfloat16() for name, t in source.items()},
    )


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (
            {"blocks.9.fc.lora_up.weight": randn(64, 2), "blocks.9.fc.lora_down.weight": randn(2, 64)},
            None,
            "1 of the 2 layers.*blocks.9.fc",
        ),
        ({"blocks.0.fc.dora_scale": randn(64)}, None, "DoRA adapter"),
        ({"blocks.1.fc.hada_w1_a": randn(2, 2)}, None, "LoHa adapter"),
        ({"head.weight": randn(2, 2)}, None, "no part of one plain LoRA: head.weight"),
        ({"blocks.1.fc.lora_up.weight": randn(64, 2)}, None, "lacks the up or the down"),
        ({UP: randn(64, 3)}, None, "do not fit together"),
        ({DOWN: randn(2, 32)}, None, "does not fit blocks.0.fc.weight"),
        ({"blocks.1.fc.diff_b": randn(64)}, None, "does not fit"),
        ({UP: torch.full((64, 2), torch.nan)}, None, "NaN or infinity"),
        ({}, {"peft_type": "IA3"}, "peft_type = IA3"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({}, {"lora_alpha": "8"}, "not a number"),
        ({}, {"lora_alpha": 8, "alpha_pattern": {"(a*)*b": 1}}, "too complex"),
    ],
    ids=range(13),
)
def test_a_lora_never_vanishes_quietly(changes, settings, message):
    save("source/model.safetensors", blocks())
    save("adapter/adapter_model.safetensors", {UP: randn(64, 2), DOWN: randn(2, 64), **changes})
    if settings:
        write("adapter/adapter_config.json", settings)
    refused(message, to="bf16", lora="adapter")


def test_a_lora_that_fits_two_denoisers_is_ambiguous():
    for stage in ("high", "low"):
        save(f"source/{stage}_noise_model/model.safetensors", blocks())
    refused(
        "one at a time, with --component", lora=save("x.safetensors", {UP: randn(64, 2), DOWN: randn(2, 64)})
    )


@pytest.mark.parametrize("lora", ["x:0,8", "x:", "x:nan", ":1"])
def test_unreadable_strengths(lora):
    refused("decimal point", kind=hubconv.UsageError, lora=lora)
