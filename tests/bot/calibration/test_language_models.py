"""Calibrated language models, the calibration file, and the options."""

import json
import os
import pickle
import stat
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import hubconv
from hubconv.cli.reports import conversion_report
from tests.support.files import (
    cli,
    contents,
    failing,
    load_all,
    refused,
    relative_error,
    same_bytes,
    save,
    snippets,
    write,
)
from tests.support.llama_cpp import save_model
from tests.support.transformers_models import output_of

FILE = "calibration.safetensors"


def calibrate(**options):
    return hubconv.calibrate(
        "source", **{"model_dtype": "Float", "calib_size": 6, "output": FILE, "overwrite": True, **options}
    )


def record_of(path):
    return json.loads(safe_open(path, "pt").metadata()["hubconv_calibration"])


@pytest.mark.parametrize("algorithm", ["max", "smoothquant", "svdquant"])
@pytest.mark.parametrize("format", ["int8", "fp8", "fp4"])
def test_the_streamed_export_equals_the_model_in_torch(format, algorithm, monkeypatch):
    model = save_model("source", "llama", tie_word_embeddings=True)
    options = {"block_size": 32} if (format, algorithm) == ("fp4", "smoothquant") else {}
    result = calibrate(
        format=format,
        quant_algo=algorithm,
        hf_ckpt_dir="hf",
        quantized_torch_ckpt_save_path="saved",
        **options,
    )
    assert hubconv.verify("hf", "source").problems == []
    expected = output_of(hubconv.load_quantized("saved"))
    monkeypatch.chdir("hf")
    exec(snippets(Path("README.md").read_text())[0], scope := {})
    assert relative_error(output_of(scope["model"]), expected) < 0.01
    assert 0 < relative_error(expected, output_of(model)) < (0.5 if format == "fp4" else 0.2)
    assert f"KL divergence {result.evidence.value:.3g}" in Path("README.md").read_text()
    kinds = {name.rpartition(".")[2] for name in load_all(".")}
    assert ("pre_quant_scale" in kinds, "svdquant_lora_a" in kinds) == (
        algorithm != "max",
        algorithm == "svdquant",
    )


@pytest.mark.parametrize("outlier", [1, 3000])
def test_convert_shows_the_measured_damage_and_warns_when_it_is_large(outlier):
    model = save_model("source", "llama")
    with torch.no_grad():
        model.lm_head.weight *= 20
        # One huge input column, which the weights undo, leaves an int8 input no steps for the others.
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight[0] *= outlier
            layer.mlp.gate_proj.weight[:, 0] /= outlier
            layer.mlp.up_proj.weight[:, 0] /= outlier
    model.save_pretrained("source")
    calibration = calibrate()
    result = hubconv.convert("source", "int8", calibration=FILE, output="out")
    lines = list(conversion_report(result))
    assert lines[1].startswith(f"  Measured: KL divergence {calibration.evidence.value:.3g} against")
    assert result.outputs[0].error.relative < 0.02
    for notes in (calibration.notes, lines):
        warnings = [note for note in notes if "much worse" in note and "--quant-algo smoothquant" in note]
        assert len(warnings) == (outlier > 1), calibration.evidence


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_moe"])
def test_nested_and_mixture_models(model_type):
    save_model("source", model_type)
    calibrate(
        format="fp8",
        quantize_mha=True,
        compress=True,
        hf_ckpt_dir="hf",
        quantized_torch_ckpt_save_path="saved",
    )
    assert same_bytes(*(output_of(hubconv.load_quantized(path)) for path in ("hf", "saved")))


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.02), ("fp8", 0.05), ("fp4", 0.3)])
def test_transformers_applies_the_input_scales(format, limit):
    save_model("source", "llama")
    calibrate(format=format, quantized_torch_ckpt_save_path="saved", keep="*.1.mlp")
    hubconv.convert("source", format, loader="transformers", calibration=FILE, output="out")
    loaded, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert hubconv.verify("out", "source").problems == []
    simulated = hubconv.load_quantized("saved")
    values = torch.randn(9, 64).to(loaded.dtype)
    output_of(loaded)
    layers = [model.model.layers[0].self_attn.q_proj for model in (loaded, simulated)]
    with torch.no_grad():
        assert relative_error(layers[0](values), layers[1](values.float())) < limit
        # Far beyond the calibrated range, inputs saturate.
        assert layers[0](values * 1000).norm() < 20 * layers[0](values).norm()
    assert "model.layers.1.mlp.up_proj.weight_scale" not in load_all("out")


def test_filtered_layers_are_not_smoothed_and_other_loaders_refuse_smoothing():
    save_model("source", "llama")
    calibrate(quant_algo="smoothquant", keep="*.layers.0", hf_ckpt_dir="hf")
    stored = load_all("hf")
    source = load_all("source")
    assert all(same_bytes(tensor, source[name]) for name, tensor in stored.items() if ".layers.0." in name)
    assert same_bytes(*(stored[f"model.layers.1.self_attn.{name}_proj.pre_quant_scale"] for name in "qv"))
    refused("smoothing or low-rank", to="int8", loader="transformers", calibration=FILE)


def test_a_calibration_of_another_model_is_refused():
    save_model("source", "llama")
    calibrate()
    hubconv.convert("source", "bf16", output="rounded")
    assert hubconv.convert("rounded", "int8", calibration=FILE, dry_run=True).outputs[0].loader == "modelopt"
    save_model("wider", "llama", hidden_size=96)
    refused("another model.*of shape", "wider", "int8", calibration=FILE)
    save("source/model.safetensors", {name: tensor * 1.05 for name, tensor in load_all("source").items()})
    refused("another model.*other weights", to="int8", calibration=FILE)
    with failing("another model"):
        calibrate(restore_from=FILE, output=None)


def test_damaged_and_newer_files():
    save_model("source", "llama")
    calibrate(quant_algo="svdquant")
    record = record_of(FILE)
    tensors = load_all(".", FILE)
    for change, kept, message in (
        ({"version": 2}, tensors, "newer hubconv"),
        ({"format": "fp3"}, tensors, "not a valid calibration"),
        ({}, {name: tensor[1:].clone() for name, tensor in tensors.items()}, "do not fit"),
    ):
        refused(
            message,
            to="int8",
            calibration=save("bad.safetensors", kept, {"hubconv_calibration": json.dumps(record | change)}),
        )
    refused("would overwrite", calibration=FILE, output=FILE, overwrite=True)
    refused("holds no calibration", to="int8", calibration="source/model.safetensors")

    class Touches:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"hubconv_calibration": Touches()}, "bad.pt")
    for path in ("bad.pt", write("plain.pt", pickle.dumps(Touches())), write("empty.pt", b"")):
        with failing("not a checkpoint"):
            hubconv.load_quantized(path)
    assert not Path("ran").exists()


def test_prompts_as_people_save_them():
    save_model("source", "llama")
    write("data/train.csv", "id,Caption\n1,Crème brûlée\n2,\n3,two boats\n")
    saved = {"clean": "Crème brûlée\ntwo boats\n", "windows": "\ufeffCrème brûlée \r\n\r\ntwo boats"}
    results = []
    for options in [{"prompts_file": write(name, text)} for name, text in saved.items()] + [
        {"dataset": "data"}
    ]:
        calibrate(**options)
        results.append(record_of(FILE))
    assert results[0] == results[1] == results[2]
    for options, message in (
        ({"prompts_file": write("old", "Crème".encode("cp1252"))}, "not UTF-8"),
        ({"prompts_file": write("blank", "\n\n")}, "no prompts"),
        ({"dataset": "data:title"}, "columns are: Caption"),
    ):
        with failing(message):
            calibrate(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp8", "collect_method": "min-max"}, "--collect-method is not for fp8"),
        ({"format": "fp8", "collect_method": "min-max", "restore_from": "."}, "is not for fp8"),
        ({"quantize_mha": True}, "not for int8"),
        ({"compress": True}, "not for int8"),
        *(
            ({name: 0}, name)
            for name in ("batch_size", "calib_size", "n_steps", "lowrank", "percentile", "block_size")
        ),
        *(({"alpha": value}, "alpha") for value in (1.1, float("nan"))),
        ({"collect_method": "min-max", "percentile": 0.01}, "leaves none"),
        ({"restore_from": "absent"}, "nothing that exists"),
        ({"model": "flux-pro"}, "one of: sdxl-1.0"),
        ({"model_dtype": "double"}, "Half, BFloat16"),
        ({"component_dtype": "vae"}, "NAME:DTYPE"),
        ({"extra_param": "height"}, "KEY=VALUE"),
        ({"device": "tpu"}, "no device tpu"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_read(options, message, hub):
    with failing(message, hubconv.UsageError):
        hubconv.calibrate("lab/model", **options)
    assert (hub.calls, contents(".")) == ([], {})


@pytest.mark.slow
def test_the_command_says_which_options_do_nothing_and_keeps_older_results():
    save_model("source", "llama")
    result = cli(
        "calibrate",
        "source",
        "--format",
        "FP8",
        "--alpha",
        0.5,
        "--n-steps",
        4,
        "--cpu-offloading",
        "--extra-param",
        "fps=8",
        "--json",
    )
    assert result.returncode == 0, result.stderr
    idle = [note.split()[0] for note in json.loads(result.stdout)["notes"] if "does nothing" in note]
    assert idle == ["--alpha", "--n-steps", "--cpu-offloading", "--extra-param"]
    assert Path("source-FP8-calibration.safetensors").is_file()
    before = contents(".")
    for options in (
        {},
        {"output": "source/model.safetensors", "overwrite": True},
        {"output": "new.safetensors", "hf_ckpt_dir": "source"},
    ):
        with failing(r"already exists|would overwrite"):
            hubconv.calibrate("source", format="fp8", **options)
    assert contents(".") == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask.")
def test_every_file_has_the_permissions_that_the_umask_gives():
    save_model("source", "llama")
    umask = os.umask(0o027)
    try:
        calibrate(
            output=f"out/{FILE}",
            onnx_dir="out/onnx",
            quantized_torch_ckpt_save_path="out/saved",
            hf_ckpt_dir="out/folder",
        )
    finally:
        os.umask(umask)
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*") if path.is_file()
    }
    assert {FILE, "model.onnx_data", "model.pt", "model.safetensors"} <= modes.keys()
    assert modes == dict.fromkeys(modes, 0o640)


@pytest.mark.slow
def test_onnxruntime_runs_a_language_model_with_half_precision_around_q_and_dq():
    save_model("source", "llama")
    (path,) = calibrate(onnx_dir="onnx", quantized_torch_ckpt_save_path="saved").onnx
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(path, settings)
    tokens = torch.randint(3, 90, session.get_inputs()[0].shape, generator=torch.Generator().manual_seed(0))
    found = torch.tensor(session.run(None, {"input_ids": tokens.numpy()})[0])
    assert relative_error(found, hubconv.load_quantized("saved")(tokens).logits) < 0.05


def test_overflow_is_named():
    save_model("source", "llama")
    save("source/model.safetensors", {name: tensor * 1000 for name, tensor in load_all("source").items()})
    with failing("--model-dtype BFloat16"):
        calibrate(model_dtype="Half")
