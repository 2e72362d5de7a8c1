"""Calibrated pipelines, judged by Model-Optimizer, diffusers and ONNX's runtimes."""

import json
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import constants
from onnx.reference import ReferenceEvaluator
from PIL import Image

import hubconv
from hubconv.calibration.simulation.layers import quantizers_of
from hubconv.calibration.statistics import Activations
from tests.hub import ALICE
from tests.support.files import (
    assert_same_tensors,
    failing,
    load_all,
    refused,
    relative_error,
    same_bytes,
    snippets,
    write,
)
from tests.support.pipelines import generate, load_pipeline, quick, save_pipeline

pytestmark = pytest.mark.slow

PROMPTS = ["a red door", "two boats", "rain", "a café at night"]


@pytest.mark.parametrize("format", ["int8", "fp8", "fp4"])
def test_with_max_scaling_the_export_is_model_optimizers(format):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.opt.config_loader import load_config

    arguments = save_pipeline("flux", "source")
    hubconv.calibrate(
        "source",
        **quick(
            arguments, format=format, prompts_file=write("p.txt", "\n".join(PROMPTS)), hf_ckpt_dir="ours"
        ),
    )
    pipeline = load_pipeline("source")

    def run(_model):
        for batch in range(2):
            generator = torch.Generator().manual_seed(batch)
            pipeline(
                PROMPTS[2 * batch : 2 * batch + 2],
                num_inference_steps=2,
                generator=generator,
                output_type="latent",
                **arguments,
            )

    config = load_config(
        f"configs/ptq/presets/diffusers/{format.replace('fp4', 'nvfp4')}", schema_type=mtq.QuantizeConfig
    ).model_dump(exclude_unset=True)
    mtq.quantize(pipeline.transformer, config, run)
    mtq.disable_quantizer(pipeline.transformer, lambda name: "transformer_blocks" not in name)
    export_hf_checkpoint(pipeline.transformer, export_dir="theirs")
    ours = load_all("ours/transformer")
    theirs = load_all("theirs")
    assert sum(name.endswith("input_scale") for name in ours) == 20
    assert_same_tensors(ours, theirs)
    configs = [
        json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        for folder in ("ours/transformer", "theirs")
    ]
    for key in ("quant_method", "quant_algo", "config_groups", "group_size"):
        assert configs[0].get(key) == configs[1].get(key)


def first_call(model, run):
    calls = []
    handle = model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    run()
    handle.remove()
    return calls[0]


def onnx_error(path, model, call, format):
    arguments, options = call
    named = dict(zip(("sample", "timestep"), arguments, strict=False)) | options
    named |= {
        f"added_cond_kwargs_{key}": value for key, value in options.get("added_cond_kwargs", {}).items()
    }
    proto = onnx.load(path)
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    assert sum(node.op_type == "DequantizeLinear" for node in proto.graph.node) >= len(quantizers_of(model))
    inputs = {entry.name: named[entry.name].numpy() for entry in proto.graph.input}
    if format == "fp4":
        session = ReferenceEvaluator(proto)
    else:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, settings)
    with torch.no_grad():
        return relative_error(
            torch.tensor(np.asarray(session.run(None, inputs)[0])), model(*arguments, **options)[0]
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "flux",
            {"format": "fp4", "quant_algo": "svdquant", "lowrank": 4, "quantize_mha": True, "compress": True},
        ),
        ("sdxl", {"format": "int8", "quant_algo": "smoothquant", "alpha": 0.8, "collect_method": "min-max"}),
        ("wan", {"format": "fp8", "quantize_mha": True}),
    ],
)
def test_each_export_loads_back(name, options):
    arguments = save_pipeline(name, "source")
    backbone = "unet" if name == "sdxl" else "transformer"
    exports = {
        "hf_ckpt_dir": "hf",
        "quantized_torch_ckpt_save_path": "saved",
        "onnx_dir": "onnx",
        "trt_high_precision_dtype": "Float",
    }
    result = hubconv.calibrate("source", **quick(arguments, **options, **exports))
    assert 15 < result.evidence.value < 100
    assert f"PSNR {result.evidence.value:.1f} dB" in Path("hf/README.md").read_text()
    assert Image.open(next(Path("hf").glob("hubconv-evidence-*.png"))).size == (32, 48)
    assert hubconv.verify("hf", "source").problems == []

    model = hubconv.load_quantized("saved")
    original = generate("source", arguments)
    picture = generate("source", arguments, **{backbone: model})
    assert 0 < relative_error(picture, original) < 0.15
    from_folder = generate("hf", arguments, **{backbone: hubconv.load_quantized("hf")})
    # That layout has no quantized convolutions.
    assert relative_error(from_folder, picture) < (0.05 if name == "sdxl" else 1e-4)

    restored = {
        "restore_from": "saved",
        "quantized_torch_ckpt_save_path": "again.pt",
        "hf_ckpt_dir": "hf2",
        "output": None,
    }
    hubconv.calibrate("source", **quick(arguments, **restored))
    assert same_bytes(
        generate("source", arguments, **{backbone: hubconv.load_quantized("again.pt")}), picture
    )
    assert_same_tensors(load_all(f"hf2/{backbone}"), load_all(f"hf/{backbone}"))

    pipeline = load_pipeline("source", **{backbone: model})
    run = partial(pipeline, PROMPTS[:2], num_inference_steps=2, output_type="latent", **arguments)
    assert str(Path.cwd()).encode() not in Path("onnx/model.onnx").read_bytes()
    # Sums in another order may round one input the other way, and that spreads. With other noise, none does.
    assert any(
        onnx_error("onnx/model.onnx", model, first_call(model, run), options["format"]) < 1e-5
        for _ in range(20)
    )


def test_the_defaults_run_in_half_precision_and_restore_to_the_measured_pictures():
    arguments = save_pipeline("flux", "source")
    options = quick(
        arguments,
        model="FLUX-dev",
        model_dtype="Half",
        component_dtype="text_encoder_2:Half",
        quantized_torch_ckpt_save_path="saved",
    )
    first = hubconv.calibrate(override_model_path="source", **options)
    model = hubconv.load_quantized("saved/transformer.pt")
    assert (first.format, first.algorithm, model.dtype) == ("int8", "max", torch.float16)
    packed = hubconv.load_quantized("saved", compress=True)
    assert same_bytes(
        *(generate("source", arguments, torch.float16, transformer=each) for each in (model, packed))
    )
    before = Path("calibration.safetensors").read_bytes()
    hubconv.calibrate(override_model_path="source", overwrite=True, **options)
    assert Path("calibration.safetensors").read_bytes() == before


def test_several_backbones_and_a_vae():
    arguments = save_pipeline("wan", "source")
    options = quick(
        arguments,
        format="fp4",
        backbone="transformer, transformer_2 vae",
        quantized_torch_ckpt_save_path="saved",
        hf_ckpt_dir="hf",
    )
    result = hubconv.calibrate("source", **options)
    models = {name: hubconv.load_quantized("saved", component=name) for name in result.layers}
    assert list(models) == ["transformer", "transformer_2", "vae"]
    assert {name.rpartition(".")[2] for name in quantizers_of(models["vae"])} == {"conv1", "conv2"}
    assert 0 < relative_error(generate("source", arguments, **models), generate("source", arguments)) < 0.3
    with chdir("hf"):
        exec(snippets(Path("README.md").read_text())[0], scope := {})
    assert quantizers_of(scope["pipe"].transformer_2).keys() == quantizers_of(models["transformer_2"]).keys()
    assert any("no quantized convolutions" in note for note in result.notes)
    with failing("several quantized models"):
        hubconv.load_quantized("hf")


@pytest.mark.parametrize(
    ("method", "whole", "half"),
    [("global_min", 2, 5), ("min-max", 4, 6), ("mean-max", 6, 8), ("min-mean", 3, 5.5), ("default", 10, 10)],
)
def test_collect_methods(method, whole, half):
    inputs = Activations()
    for step, batches in enumerate(zip([8, 6, 4, 2], [10, 5, 3, 4], strict=True)):
        inputs.peaks[step] = dict(enumerate(batches))
    assert (inputs.peak(method, 4), inputs.peak(method, 2)) == (whole, half)


def test_collect_methods_change_only_convolutions():
    arguments = save_pipeline("sdxl", "source")
    scales = []
    for method in ("default", "global_min"):
        hubconv.calibrate(
            "source",
            **quick(arguments, collect_method=method, quantized_torch_ckpt_save_path=method, overwrite=True),
        )
        scales.append(quantizers_of(hubconv.load_quantized(method)))
    lowered = {name for name, layer in scales[0].items() if scales[1][name].input_scale < layer.input_scale}
    assert lowered == {name for name, layer in scales[0].items() if len(layer.shape) == 4} != set()


def test_calibrate_once_then_convert_and_publish(hub, scratch):
    arguments = save_pipeline("flux", "source")
    hub.add("lab/flux", Path("source"))
    hubconv.calibrate("lab/flux", **quick(arguments, format="fp8"))
    shutil.rmtree(Path(constants.HF_HUB_CACHE))
    hubconv.convert("lab/flux", "fp8", calibration="calibration.safetensors", push=True, token=ALICE)
    card = hub.repos["alice/flux-FP8"].files["README.md"].decode()
    assert "](hubconv-evidence-fp8.png)" in card
    exec(snippets(card)[0], scope := {})
    assert len(quantizers_of(scope["pipe"].transformer)) == 20

    plain = load_all(
        hubconv.convert("source", "fp8", calibration="calibration.safetensors", output="plain")
        .outputs[0]
        .path
        / "transformer"
    )
    hubconv.convert(
        "lab/flux", "fp8", loader="comfyui", calibration="calibration.safetensors", output="comfy"
    )
    stored = load_all("comfy")
    layer = "model.diffusion_model.double_blocks.0.img_attn.qkv."
    assert same_bytes(stored[f"{layer}input_scale"], plain["transformer_blocks.0.attn.to_q.input_scale"])
    assert json.loads(bytes(stored[f"{layer}comfy_quant"])) == {"format": "float8_e4m3fn"}
    assert hubconv.verify("comfy").problems == []
    refused("would do nothing", to="int8", loader="comfyui", calibration="calibration.safetensors")
    refused("would do nothing", loader="diffusers", calibration="calibration.safetensors")
    refused("needs input scales", loader="modelopt")


def test_a_pipelines_own_code_is_not_run():
    save_pipeline("flux", "source")
    write("source/transformer/mine.py", "open('ran', 'w')")
    index = json.loads(Path("source/model_index.json").read_text())
    for change in ({"transformer": ["mine", "Model"]}, {"_class_name": ["mine", "Pipeline"]}):
        write("source/model_index.json", index | change)
        with failing("runs no repo's code"):
            hubconv.calibrate("source")
    assert not Path("ran").exists()
