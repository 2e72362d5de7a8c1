"""Language models as GGUF, judged by llama.cpp against transformers."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hubconv
from hubconv_core.loaders.llama_cpp.architectures import ARCHITECTURES
from tests.hub import ALICE
from tests.support.encoders import KINDS
from tests.support.files import load_all, randn, refused, save, write
from tests.support.language_models import CASES, DEEPSEEK_YARN, NEWER_CASES, WIDE, error_in_llama_cpp
from tests.support.llama_cpp import (
    PROSE,
    fields_of,
    run,
    save_model,
    tensors_of,
    types_of,
)


def convert(dtype="f32", **options):
    (output,) = hubconv.convert("source", f"gguf:{dtype}", output="out", overwrite=True, **options).outputs
    return output.path / output.files[0].path


def edit_config(change):
    config = json.loads(Path("source/config.json").read_text())
    change(config)
    write("source/config.json", config)


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_transformers_does(case, hub):
    model_type, settings = CASES[case]
    model = save_model("source", model_type, **settings)
    hub.add("lab/model", Path("source"))
    hubconv.convert("lab/model", "gguf:f32", output="out")
    assert error_in_llama_cpp("out/model-F32.gguf", model) < 2e-3
    assert hubconv.verify("out").problems == []


def test_every_architecture_has_a_case():
    cases = (CASES | NEWER_CASES).values()
    judged = {settings.get("model_type", outer).removesuffix("_text") for outer, settings in cases}
    assert ARCHITECTURES.keys() - judged - KINDS.keys() == {"kimi_k2"}


def test_kimi_k2_is_deepseek_v3_under_another_name():
    model = save_model("source", "deepseek_v3", **CASES["deepseek_v3"][1])
    edit_config(lambda config: config.update(model_type="kimi_k2", auto_map={"AutoModel": "own.Model"}))
    assert error_in_llama_cpp(convert(), model) < 2e-3


def test_a_yarn_that_llama_cpp_must_be_told_of_is_noted():
    rope = DEEPSEEK_YARN["rope_parameters"] | {"beta_fast": 1.0, "original_max_position_embeddings": 64}
    model = save_model("source", "deepseek_v3", **CASES["deepseek_v3"][1] | {"rope_parameters": rope})
    (output,) = hubconv.convert("source", "gguf:f32", output="out.gguf").outputs
    (flags,) = re.findall("`(--yarn.*)`", " ".join(output.notes))
    assert (
        error_in_llama_cpp("out.gguf", model, *flags.split()) < 2e-3 < error_in_llama_cpp("out.gguf", model)
    )


@pytest.mark.parametrize(
    "case",
    [
        "llama4",
        "qwen3_vl_moe",
        "qwen3_next",
        "mixtral",
        "minimax_m2",
        "lfm2_moe",
        "granitemoe",
        "kimi_linear",
        "nemotron_h, moe",
    ],
)
def test_experts_as_transformers_holds_them(case):
    model = save_model("source", CASES[case][0], fused_experts=True, **CASES[case][1])
    assert error_in_llama_cpp(convert(), model) < 2e-3


def test_qwen3_vls_experts_as_they_were_released():
    model = save_model("source", "qwen3_vl_moe", **CASES["qwen3_vl_moe"][1])
    tensors = load_all("source")
    save(
        "source/model.safetensors",
        {n: t.mT.contiguous() if ".experts." in n else t for n, t in tensors.items()},
    )
    assert error_in_llama_cpp(convert(), model) < 2e-3


def test_a_name_that_llama_cpp_takes_for_phi3():
    model = save_model("my-Phi-3", "phi3")
    hubconv.convert("my-Phi-3", "gguf:f32", output="out.gguf")
    assert error_in_llama_cpp("out.gguf", model) < 2e-3


def test_gpt_oss_keeps_its_mxfp4(hub):
    model = save_model("source", "gpt_oss", **CASES["gpt_oss"][1])
    tensors = load_all("source")
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(
            256, (experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8
        )
        scales = torch.randint(120, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save("source/model.safetensors", tensors)
    edit_config(lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    hub.add("lab/model", Path("source"))
    hubconv.convert("lab/model", ["gguf:f16", "gguf:q4_k_m"], output="out")
    gates = model.model.layers[1].mlp.experts.gate_up_proj.data[..., ::2].mT
    for path in Path("out").glob("*.gguf"):
        stored = tensors_of(path)["blk.1.ffn_gate_exps.weight"]
        assert stored.tensor_type.name == "MXFP4"
        assert np.array_equal(gguf.dequantize(stored.data, stored.tensor_type), gates)
    # llama.cpp rounds the inputs of quantized matrices to 8 bits.
    assert error_in_llama_cpp("out/model-F16.gguf", model) < 0.05
    assert hubconv.verify("out").problems == []


def test_gpt2_and_neox_as_they_were_released():
    model = save_model("source", "gpt2")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in load_all("source").items()}
    save("source/model.safetensors", bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    assert error_in_llama_cpp(convert(), model) < 2e-3
    model = save_model("source", "gpt_neox", rotary_pct=0.5, rotary_emb_base=50)
    edit_config(lambda config: config.update(rope_parameters=None, rotary_pct=0.5, rotary_emb_base=50))
    assert error_in_llama_cpp(convert(), model) < 2e-3


def test_chunks_that_cut_through_heads(monkeypatch, hub):
    monkeypatch.setattr("hubconv_core.tensor.CHUNK_ELEMENTS", 700)
    # The pieces of a fused tensor are then taken by their period, as those of a large model are.
    monkeypatch.setattr("hubconv_core.loaders.llama_cpp.changes._MAX_LISTED_RUNS", 3)
    for case in ("llama", "qwen3_5_moe, fused", "gpt_oss", "llama4", "deepseek_v3", "gpt2"):
        model_type, settings = CASES[case]
        model = save_model(model_type, model_type, **settings)
        hub.add(f"lab/{model_type}", Path(model_type))
        hubconv.convert(f"lab/{model_type}", "gguf:f32", output="out.gguf", overwrite=True)
        assert error_in_llama_cpp("out.gguf", model) < 2e-3
        hubconv.convert("out.gguf", "fp32", loader="transformers", output=f"{model_type}-back")
        back = load_all(f"{model_type}-back")
        shared = [(back[name], tensor) for name, tensor in load_all(model_type).items() if name in back]
        assert len(shared) > 10
        assert all(torch.allclose(*pair, atol=1e-5) for pair in shared)


def test_configs_as_transformers_4_saved_them():
    def llama(config):
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")

    def gemma(config):
        old = {
            key: value
            for key, value in config["text_config"].items()
            if key not in ("layer_types", "rope_parameters")
        }
        config["text_config"] = old | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}

    for case, change in (("llama 3", llama), ("gemma3", gemma)):
        model = save_model("source", CASES[case][0], **CASES[case][1])
        edit_config(change)
        assert error_in_llama_cpp(convert(), model) < 2e-3


def test_a_split_model_runs_and_replaces_its_older_shards(hub, scratch):
    model = save_model("source", "llama")
    hub.add("lab/model", Path("source"))
    for size, count in (("100kB", 5), ("300kB", 3)):
        hubconv.convert("lab/model", "gguf:f32", max_shard_size=size, push=True, token=ALICE, overwrite=True)
        files = hub.repos["alice/model-GGUF"].files
        shards = sorted(name for name in files if name.endswith(".gguf"))
        assert shards == [f"model-F32-{number + 1:05}-of-{count:05}.gguf" for number in range(count)]
    paths = [write(name, files[name]) for name in shards]
    assert max(path.stat().st_size for path in paths) <= 300_000
    assert error_in_llama_cpp(paths[0], model) < 2e-3
    assert f"llama-completion --hf-repo alice/model-GGUF --hf-file {shards[0]}" in files["README.md"].decode()
    assert hubconv.verify("alice/model-GGUF").problems == []
    hubconv.convert("lab/model", "gguf:q8_0", push=True, token=ALICE)
    assert (
        "ollama run hf.co/alice/model-GGUF:Q8_0" in hub.repos["alice/model-GGUF"].files["README.md"].decode()
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_an_importance_matrix_fits_as_well_as_in_llama_quantize(form, hub):
    save_model("source", "qwen3_moe", **WIDE, moe_intermediate_size=256, norm_topk_prob=True)
    tensors = load_all("source")
    # Some channels matter far more than others, as in a trained model.
    save(
        "source/model.safetensors",
        {n: t * randn(*t.shape).mul(20).exp() if "layernorm" in n else t for n, t in tensors.items()},
    )
    wide = convert("f16").rename("f16.gguf")
    for kind in {form, "gguf"}:
        run(
            "llama-imatrix",
            "-m",
            wide,
            "-f",
            PROSE,
            "-c",
            64,
            "--chunks",
            2,
            "--output-format",
            kind,
            "-o",
            f"imatrix.{kind}",
        )
    sums = tensors_of("imatrix.gguf")
    original = tensors_of(wide)
    hub.add("lab/data", {"sub/imatrix.dat": Path(f"imatrix.{form}").read_bytes()})

    def weighted_error(path):
        total = 0
        for name, tensor in tensors_of(path).items():
            if f"{name}.in_sum2" in sums:
                error = gguf.dequantize(tensor.data, tensor.tensor_type) - original[name].data
                weights = sums[f"{name}.in_sum2"].data.reshape(-1, 1, error.shape[-1])
                total += (error**2 * weights / weights.sum()).sum()
        return np.sqrt(total)

    for mix in ("q4_k_m", "q2_k", "q4_0", "q5_1") if form == "gguf" else ("q3_k_m",):
        run("llama-quantize", "--imatrix", f"imatrix.{form}", wide, "theirs.gguf", mix, 2)
        plain = weighted_error(convert(mix))
        path = convert(mix, imatrix="imatrix.gguf" if form == "gguf" else "hf://lab/data/sub/imatrix.dat")
        assert types_of(path) == types_of("theirs.gguf")
        assert weighted_error(path) < min(0.9 * plain, 1.02 * weighted_error("theirs.gguf"))
        assert hubconv.verify("out", "source").problems == []
    assert "--imatrix " in Path("out/README.md").read_text()
    save_model("other", "qwen3")
    refused("made for another model", "other", "gguf:q4_0", imatrix=f"imatrix.{form}", output="x")
    refused("not a whole importance matrix", to="gguf", imatrix=PROSE, output="x")
    refused("names no file", to="gguf", imatrix="absent.dat", output="x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "helium"}, "model type helium as GGUF. Its reference lists"),
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope_type = proportional"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"num_hidden_layers": 10**9}, "lacks model.layers.2.* and many more"),
        ({"num_key_value_heads": 4}, "k_proj.weight is .32, 64."),
        ({"hidden_size": "64"}, "no valid hidden_size"),
    ],
)
@pytest.mark.usefixtures("_library_in_this_process")
def test_a_config_that_llama_cpp_would_misread_is_refused(change, message):
    save_model("source", "llama")
    edit_config(lambda config: config.update(change))
    refused(message, to="gguf")


@pytest.mark.usefixtures("_library_in_this_process")
def test_a_missing_head_is_not_taken_for_a_tied_one():
    save_model("source", "llama")
    save("source/model.safetensors", {n: t for n, t in load_all("source").items() if "lm_head" not in n})
    refused("lacks lm_head.weight", to="gguf")
    refused("no lm_head", to="gguf", family="llm")


def test_an_fp8_source_with_a_lora():
    model = save_model("original", "llama")
    hubconv.convert("original", "fp8", output="source")
    up = randn(64, 4, dtype=torch.float32) * 8
    down = randn(4, 64, dtype=torch.float32) * 8
    module = "base_model.model.model.layers.1.self_attn.q_proj"
    save("lora.safetensors", {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down})
    path = convert(lora="lora.safetensors")
    without = error_in_llama_cpp(path, model)
    model.model.layers[1].self_attn.q_proj.weight.data += up @ down
    assert error_in_llama_cpp(path, model) < min(0.1, without / 2)
    assert fields_of(path)["general.architecture"] == "llama"


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("gemma2", {"layer_types": ["full_attention"] * 4}, "full attention in every layer"),
        ("lfm2", {"head_dim": 32}, "head_dim = 32"),
        ("gpt_neox", {"head_dim": 32}, "head_dim = 32"),
        ("phi", {"partial_rotary_factor": 0.2}, "a rope over 3"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("cohere", {"use_qk_norm": True}, "use_qk_norm = True"),
        ("cohere", {"tie_word_embeddings": False}, "tie_word_embeddings = False"),
        ("deepseek_v3", {"num_experts_per_tok": 6}, "n_group = 4 and topk_group = 2"),
        ("llama4", {"attention_chunk_size": 8}, "attention_chunk_size = 8"),
        ("granitemoehybrid", {"mamba_conv_bias": False}, "mamba_conv_bias = False"),
    ],
)
def test_a_setting_that_llama_cpp_has_built_in_is_refused(case, change, message):
    save_model("source", CASES[case][0], **CASES[case][1] | change)
    refused(message, to="gguf")


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("deepseek_v3", {"topk_group": 4}),
        ("gemma4", {"vocab_size_per_layer_input": 1000}),
        ("gemma4_unified", {"hidden_size": 512}),
    ],
)
def test_a_setting_that_llama_cpp_wants_stated_otherwise(case, change):
    model = save_model("source", CASES[case][0], **CASES[case][1] | change)
    assert error_in_llama_cpp(convert(), model) < 2e-3
