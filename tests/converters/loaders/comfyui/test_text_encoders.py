"""Text encoders as safetensors for ComfyUI: names, single files, and what ComfyUI has in its code."""

import json
from pathlib import Path

import comfy_kitchen
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import hubconv
from tests.support import transformers_models
from tests.support.comfyui_layouts import save_sparse
from tests.support.files import assert_same_tensors, randn, refused, relative_error, save, write
from tests.support.text_encoders import (
    as_bytes,
    random_model,
    save_as_component,
    sentencepiece_model,
    single_file,
)

GEMMA_3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "vocab_size": 262208}
GEMMA_3_4B |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}


def for_comfyui(source, to="comfy", **options):
    (output,) = hubconv.convert(source, to, loader="comfyui", output="out", overwrite=True, **options).outputs
    assert hubconv.verify("out", source).problems == []
    return load_file(output.path / output.files[0].path), output


def save_at_full_size(model_class, model_type, **settings):
    with torch.device("meta"):
        model = model_class(hf.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings))))
    # The settings stay spelled as they were given, as in a repo of an older transformers.
    write(
        "source/config.json", {"model_type": model_type, "architectures": [model_class.__name__], **settings}
    )
    save_sparse("source/model.safetensors", {name: each.shape for name, each in model.state_dict().items()})


def plan(to):
    (output,) = hubconv.convert("source", to, loader="comfyui", dry_run=True).outputs
    return output


@pytest.mark.parametrize(
    ("model_type", "prefix", "others", "tokenizer"),
    [
        ("t5", "encoder.", {"shared"}, None),
        ("umt5", "encoder.", {"shared", "spiece_model"}, "spiece.model"),
        ("gemma2", "model.", {"spiece_model"}, "tokenizer.model"),
        ("gemma3", "model.", {"vision_model", "multi_modal_projector", "spiece_model"}, "tokenizer.model"),
        ("gemma4", "model.", {"vision_model", "multi_modal_projector", "tokenizer_json"}, "tokenizer.json"),
        ("mistral3", "model.", {"tekken_model"}, "tekken.json"),
        ("qwen2_5_vl", "model.", {"visual", "lm_head"}, None),
        ("qwen3", "model.", {"lm_head"}, None),
        ("qwen3_vl", "model.", {"lm_head"}, None),
        ("qwen3_5", "model.language_model.", {"lm_head"}, None),
    ],
)
def test_text_encoders(model_type, prefix, others, tokenizer):
    model = random_model(model_type)
    model.save_pretrained("source/text_encoder_2")
    if tokenizer:
        write(f"source/tokenizer/{tokenizer}", b"another encoder's")
        refused(f"has no {tokenizer}", loader="comfyui", component="text_encoder_2")
        write(f"source/tokenizer_2/{tokenizer}", b"pieces")
    tensors, _ = for_comfyui("source", "int8", component="text_encoder_2")
    assert {name.partition(".")[0] for name in tensors} == {prefix.partition(".")[0], *others}
    if tokenizer:
        assert [bytes(tensors[name]) for name in others if name in tensors] == [b"pieces"]
    if model_type in ("qwen3_vl", "qwen3_5"):
        assert "model.visual.merger.linear_fc2.weight" in tensors

    encoder = model.encoder if "t5" in model_type else model.get_decoder()
    scaled = 0
    for name, expected in encoder.state_dict().items():
        found = tensors["shared.weight" if "t5" in model_type and "embed_tokens" in name else prefix + name]
        if found.dtype == torch.int8:
            assert prefix + name.replace("weight", "comfy_quant") in tensors
            found = comfy_kitchen.dequantize_int8_simple(found, tensors[f"{prefix}{name}_scale"])
            scaled += 1
        assert relative_error(found, expected) < 0.012, name
    # So no tower has a scale.
    assert scaled == sum(name.endswith("comfy_quant") for name in tensors) >= 12


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl"])
def test_the_names_in_memory_and_a_file_without_its_config_give_the_same(model_type):
    model = random_model(model_type)
    for folder, is_original in (("source", True), ("in-memory", False)):
        model.save_pretrained(folder, save_original_format=is_original)
        write(f"{folder}/tokenizer.model", b"pieces")
    expected, _ = for_comfyui("source")
    hubconv.convert("in-memory", "comfy", output="a.safetensors")
    assert_same_tensors(load_file("a.safetensors"), expected)
    Path("in-memory/config.json").unlink()
    hubconv.convert("in-memory", "comfy", output="b.safetensors")
    assert_same_tensors(load_file("b.safetensors"), expected)


@pytest.mark.parametrize("model_type", ["t5", "gemma3_text", "qwen2", "qwen3", "llama"])
def test_a_single_file_that_comfyui_loads_keeps_its_names(model_type):
    source = single_file(model_type) | {"spiece_model": as_bytes(b"\xffpieces")}
    save("encoder.safetensors", source)
    copied, _ = for_comfyui("encoder.safetensors")
    assert_same_tensors(copied, source)

    (output,) = hubconv.convert("encoder.safetensors", "nvfp4", output="packed").outputs
    packed = load_file(output.path / output.files[0].path)
    assert output.loader == "comfyui"
    assert "models/text_encoders" in Path("packed/README.md").read_text()
    assert packed.keys() > source.keys()
    assert bytes(packed["spiece_model"]) == b"\xffpieces"
    # ComfyUI tells the sizes apart by rows alone.
    assert all(len(packed[name]) == len(tensor) for name, tensor in source.items())
    hubconv.convert("packed", "comfy", output="again.safetensors")
    assert_same_tensors(load_file("again.safetensors"), packed)


def test_an_older_scaled_fp8_file_is_a_source():
    source = single_file("qwen3")
    layer = "model.layers.1.mlp.up_proj."
    codes = (source[layer + "weight"] * 100).to(torch.float8_e4m3fn)
    scales = {layer + "scale_weight": torch.tensor(0.01), "scaled_fp8": torch.zeros(0).to(codes.dtype)}
    save("encoder.safetensors", source | {layer + "weight": codes} | scales)
    tensors, _ = for_comfyui("encoder.safetensors", "fp32")
    assert tensors.keys() == source.keys()
    assert relative_error(tensors[layer + "weight"], codes.float() * 0.01) < 1e-6


def test_some_layers_merge_onto_a_single_file():
    base = single_file("qwen3")
    tuned = {"model.layers.1.mlp.up_proj.weight": randn(96, 64, dtype=torch.float32)}
    onto = save("base.safetensors", base)
    hubconv.convert(save("tuned.safetensors", tuned), "comfy", onto=onto, output="out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), base | tuned)


def test_a_lora_has_the_names_of_the_source():
    model = random_model("qwen2_5_vl")
    model.save_pretrained("source", save_original_format=False)
    module = "base_model.model.model.language_model.layers.0.mlp.up_proj"
    down, up = randn(4, 64, dtype=torch.float32), randn(96, 4, dtype=torch.float32)
    save("lora/adapter_model.safetensors", {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up})
    write("lora/adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    hubconv.convert("source", "comfy", lora="lora", output="out.safetensors")
    expected = model.get_decoder().layers[0].mlp.up_proj.weight + up @ down
    assert relative_error(load_file("out.safetensors")["model.layers.0.mlp.up_proj.weight"], expected) < 1e-6


def test_clip_gets_its_prefix_back_and_no_scales():
    model = hf.CLIPTextModel(hf.CLIPTextConfig(**transformers_models.SMALL))
    save_as_component(model)
    tensors, _ = for_comfyui("source", component="text_encoder")
    assert "text_model.encoder.layers.0.mlp.fc1.weight" in tensors
    assert all(name.startswith("text_model.") for name in tensors)
    refused("ignores the scales of CLIP", loader="comfyui", component="text_encoder")
    # With no loader named, a single file gets fp8 without scales, which ComfyUI reads too.
    hubconv.convert(save("clip_l.safetensors", tensors), "fp8", output="fp8.safetensors")
    assert load_file("fp8.safetensors").keys() == tensors.keys()


def test_t5_base_takes_no_scales():
    save_at_full_size(hf.T5EncoderModel, "t5", **T5_BASE)
    with pytest.raises(hubconv.HubconvError, match="ignores the scales of T5 Base"):
        plan("int8")
    assert plan("fp8-plain").notes == plan("gguf:q8_0").notes == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": None}, "rope_scaling_factor is 1, where ComfyUI has 8"),
        ({"query_pre_attn_scalar": 168}, "query_pre_attn_scalar is 168, where ComfyUI has 256"),
        ({"rope_local_base_freq": 5e4}, "rope_local_base_freq is 50000.0, where ComfyUI has 10000"),
    ],
)
def test_settings_that_comfyui_would_replace_are_refused(change, message):
    save_at_full_size(hf.Gemma3TextModel, "gemma3_text", **GEMMA_3_4B)
    write("source/tokenizer.model", b"pieces")
    assert plan("comfy").notes == []
    write("source/config.json", json.loads(Path("source/config.json").read_text()) | change)
    with pytest.raises(hubconv.HubconvError, match=f"as Gemma 3 4B.*{message}"):
        plan("comfy")


def test_another_models_tokenizer_gets_a_warning():
    save_at_full_size(hf.Gemma3TextModel, "gemma3_text", **GEMMA_3_4B)
    write("source/tokenizer/spiece.model", sentencepiece_model())
    (note,) = plan("comfy").notes
    assert "has 400 pieces, and the embedding 262,208 rows" in note


def test_a_single_file_gets_the_tokenizer_that_it_lacks():
    save("source/gemma.safetensors", single_file("gemma2"))
    assert "has no tokenizer.model" in plan("comfy").notes[0]
    write("source/tokenizer.model", b"pieces")
    tensors, _ = for_comfyui("source")
    assert bytes(tensors["spiece_model"]) == b"pieces"


def test_another_size_gets_a_warning_with_the_settings_that_differ():
    random_model("gemma3").save_pretrained("source")
    write("source/tokenizer.model", b"pieces")
    (note,) = plan("fp8").notes
    assert "only: Gemma 3 4B, Gemma 3 12B" in note
    assert "head_dim is 16, where ComfyUI has 256" in note
    assert "rope_scaling_factor is 1, where ComfyUI has 8" in note
