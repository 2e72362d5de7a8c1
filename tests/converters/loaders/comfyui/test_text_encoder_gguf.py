"""GGUF for ComfyUI-GGUF, read and named by gguf-py."""

from pathlib import Path

import gguf
import pytest
import sentencepiece
import torch

import hubconv
from tests.support.comfyui_layouts import save_sparse
from tests.support.files import ltx2, refused, relative_error, save, write
from tests.support.language_models import WIDE, error_in_llama_cpp
from tests.support.llama_cpp import fields_of, save_model, tensors_of, types_of
from tests.support.text_encoders import (
    as_bytes,
    random_model,
    save_as_component,
    sentencepiece_model,
    single_file,
)

WIDE_T5 = {"d_model": 256, "d_ff": 256, "d_kv": 64}


def convert(source="source", to="gguf:q8_0", output="out.gguf", **options):
    (result,) = hubconv.convert(source, to, output=output, overwrite=True, **options).outputs
    assert hubconv.verify(output, source).problems == []
    return result


def values_in(path="out.gguf"):
    return {
        name: torch.from_numpy(gguf.dequantize(each.data, each.tensor_type).copy())
        for name, each in tensors_of(path).items()
        if not each.tensor_type.name.startswith("I")
    }


def assert_has_llama_cpps_names_and_these_values(source, architecture):
    names = gguf.get_tensor_name_map(architecture, 2)
    expected = {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in source.items()}
    found = values_in()
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in expected) < 0.008


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("t5", gguf.MODEL_ARCH.T5ENCODER),
        ("umt5", gguf.MODEL_ARCH.T5ENCODER),
        ("qwen2", gguf.MODEL_ARCH.QWEN2VL),
        ("qwen3", gguf.MODEL_ARCH.QWEN3),
    ],
)
def test_a_single_file_gets_llama_cpps_names(model_type, architecture):
    source = single_file(model_type, **({"feed_forward_proj": "gated-gelu"} if "t5" in model_type else {}))
    result = convert(save("encoder.safetensors", source))
    assert result.loader == "comfyui"
    assert fields_of("out.gguf")["general.architecture"] == gguf.MODEL_ARCH_NAMES[architecture]
    source.pop("encoder.embed_tokens.weight", None)
    assert_has_llama_cpps_names_and_these_values(source, architecture)


def test_a_pipelines_t5_gets_the_mix_and_can_be_requantized():
    save_as_component(random_model("umt5", **WIDE_T5))
    write("source/tokenizer/spiece.model", sentencepiece_model())
    result = convert(to="gguf:q4_k_m", component="text_encoder", output="out")
    path = result.path / result.files[0].path
    types = types_of(path)
    assert (types["token_embd.weight"], types["enc.blk.0.attn_rel_b.weight"]) == ("Q6_K", "F32")
    assert [types[f"enc.blk.{layer}.ffn_down.weight"] for layer in (0, 1)] == ["Q4_K", "Q6_K"]
    assert "CLIPLoader (GGUF)" in Path("out/README.md").read_text()

    convert(path, "gguf:q3_k_s", loader="comfyui")
    assert types_of("out.gguf")["enc.blk.0.attn_q.weight"] == "Q3_K"
    assert bytes(tensors_of("out.gguf")["spiece_model"].data) == sentencepiece_model()
    refused("can only be requantized", path, "comfy", output="back")
    refused("loads only as t5encoder", to="gguf", component="text_encoder", arch="flux", output="other")


def test_umt5s_keys_hold_its_tokenizer():
    content = sentencepiece_model(user_defined_symbols="<extra>", add_dummy_prefix=False)
    convert(save("encoder.safetensors", single_file("umt5") | {"spiece_model": as_bytes(content)}))
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in fields_of("out.gguf").items()}
    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    numbers = range(model.vocab_size())
    assert keys["tokens"] == list(map(model.id_to_piece, numbers))
    assert keys["scores"] == list(map(model.get_score, numbers))
    kinds = [gguf.TokenType(kind).name for kind in keys["token_type"][2:6]]
    assert kinds == ["CONTROL", "UNKNOWN", "USER_DEFINED", "BYTE"]
    assert (keys["model"], keys["eos_token_id"], keys["padding_token_id"]) == ("t5", 1, 0)
    assert (keys["add_space_prefix"], keys["remove_extra_whitespaces"]) == (False, True)


def test_umt5_xxl_is_refused_without_its_tokenizer():
    attention = "encoder.block.{}.layer.0.SelfAttention.{}.weight"
    shapes = {
        attention.format(0, "k"): (4096, 4096),
        attention.format(1, "relative_attention_bias"): (32, 64),
    }
    save_sparse("umt5.safetensors", {**shapes, "shared.weight": (256384, 4096)})
    with pytest.raises(hubconv.HubconvError, match="reads UMT5's tokenizer from the GGUF"):
        hubconv.convert("umt5.safetensors", "gguf", dry_run=True)


def test_the_tower_stays_in_the_file_under_comfyuis_names():
    model = save_as_component(random_model("qwen2_5_vl"))
    result = convert(component="text_encoder")
    assert any("finds no mmproj, and needs none" in note for note in result.notes)
    found = values_in()
    for name, expected in model.model.visual.state_dict().items():
        assert relative_error(found[f"visual.{name}"], expected.reshape(found[f"visual.{name}"].shape)) < 1e-3
    assert found["visual.patch_embed.proj.weight"].ndim == 5


def test_gemma_keeps_its_norms_as_comfyui_reads_them():
    source = single_file("gemma3_text")
    convert(save("encoder.safetensors", source | {"spiece_model": as_bytes(b"\xffpieces")}))
    # ComfyUI-GGUF would take 1 from each norm under the label gemma3.
    assert fields_of("out.gguf")["general.architecture"] == "qwen3"
    found = values_in()
    norms = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    norms |= {name: name for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm")}
    for ours, theirs in norms.items():
        assert torch.equal(found[f"blk.1.{ours}.weight"], source[f"model.layers.1.{theirs}.weight"])
    assert tensors_of("out.gguf")["spiece_model"].data.tobytes() == b"\xffpieces"


def test_gemma_4s_tokenizer_has_no_negative_bytes():
    save_as_component(random_model("gemma4_text"))
    write("source/processor/tokenizer.json", '{"é": 1}')
    convert(component="text_encoder", loader="comfyui")
    assert bytes(tensors_of("out.gguf")["tokenizer_json"].data.tolist()).decode() == '{"é": 1}'


def test_outside_a_pipeline_gguf_means_llama_cpp():
    random_model("t5").save_pretrained("source")
    refused("no tokenizer.json.*add --for comfyui", to="gguf")


def test_llama_cpp_finds_a_components_tokenizer_beside_it():
    model = save_model("source/text_encoder", "qwen3", **WIDE)
    for path in Path("source/text_encoder").glob("tokenizer*"):
        write(f"source/tokenizer/{path.name}", path.read_bytes())
        path.unlink()
    assert convert(to="gguf:f32", component="text_encoder").loader == "llama.cpp"
    assert error_in_llama_cpp("out.gguf", model) < 2e-3


def test_a_denoisers_markers_and_masks_have_shapes_and_types_that_load():
    extras = {
        "edm_vpred.sigma_max": torch.tensor(80.0),
        "flag": torch.zeros(0, dtype=torch.uint8),
        "mask": torch.tensor([True, False]),
        "v_pred": torch.zeros(0),
    }
    convert(save("denoiser.safetensors", ltx2(prefix="") | extras))
    found = {name: tensors_of("out.gguf")[name].data.tolist() for name in extras}
    assert found == {"edm_vpred.sigma_max": [80], "flag": [], "mask": [1, 0], "v_pred": []}
