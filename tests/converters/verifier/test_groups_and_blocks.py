"""`verify` on W4A16, W8A8, FP8 in blocks and MLX: right files pass, and damage shows despite new hashes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hubconv
from hubconv_core import tensor
from hubconv_core.tables.schemes import MLX_SCHEMES
from tests.support.files import load_all, save
from tests.support.importance import uneven, write_imatrix
from tests.support.mlx_models import build
from tests.support.tampering import awkward_rows, convert, edit_json, problems_after_rehashing

LAYER = "model.layers.0.mlp.up_proj"
STACK = "model.layers.0.mlp.switch_mlp.up_proj"
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
MLX_TARGETS = [scheme.name for scheme in MLX_SCHEMES.values()]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    build("llama", **SIZES).to(torch.bfloat16).save_pretrained(folder / "dense")
    build("qwen3_moe", moe_intermediate_size=64, num_hidden_layers=1).save_pretrained(folder / "experts")
    return folder


@pytest.fixture
def dense(sources):
    shutil.copytree(sources / "dense", "source")


@pytest.fixture
def experts(sources):
    shutil.copytree(sources / "experts", "source")


def problems_with(path, changes):
    """Changes each named tensor in turn, and gives what `verify` says each time."""
    intact = {name: each.clone() for name, each in load_all("out").items()}
    for name, change in changes:
        save(path, intact | {name: change(intact[name].clone()).contiguous()})
        yield problems_after_rehashing()


def problems_with_configs(changes):
    intact = Path("out/config.json").read_bytes()
    for change in changes:
        edit_json("out/config.json", change)
        yield problems_after_rehashing()
        Path("out/config.json").write_bytes(intact)


def with_a_flipped_bit(stored):
    stored.view(torch.uint8).view(-1)[-5] ^= 0x10
    return stored


def with_one_value(change):
    def changed(stored):
        stored.view(-1)[-1] = change(stored.view(-1)[-1])
        return stored

    return changed


@pytest.mark.parametrize("to", ["w4a16", "w8a8", "fp8-block", "fp8", "nvfp4", *MLX_TARGETS])
def test_right_outputs_of_awkward_weights_pass(to, dense):
    rows = awkward_rows(np.random.default_rng(0)).to(torch.bfloat16)
    save("source/model.safetensors", load_all("source") | {f"{LAYER}.weight": rows})
    importance = uneven(256)
    # The outliers count for nothing, so a search gains most by clamping them.
    importance[::37] = 0
    convert(to)
    convert(to, imatrix=write_imatrix("imatrix.gguf", {"blk.0.ffn_up": importance}))


@pytest.mark.parametrize(
    ("to", "codes"), [("w4a16", "weight_packed"), ("w8a8", "weight"), ("fp8-block", "weight")]
)
def test_damaged_compressed_tensors(to, codes, dense):
    changes = [
        (f"{LAYER}.{codes}", with_a_flipped_bit),
        (f"{LAYER}.weight_scale", with_one_value(lambda scale: scale * 1.2)),
        (f"{LAYER}.weight_scale", with_one_value(lambda scale: scale * 0)),
        (f"{LAYER}.weight_scale", with_one_value(lambda scale: scale * np.nan)),
    ]
    for problems in problems_with(convert(to), changes):
        assert f"Tensor {LAYER}.weight in model.safetensors differs" in problems


@pytest.mark.parametrize(
    ("to", "codes", "zeros"), [("w4a16", "weight_packed", 0x88), ("fp8-block", "weight", 0)]
)
def test_zeros_under_a_huge_scale(to, codes, zeros, dense):
    path = convert(to)
    tensors = {name: each.clone() for name, each in load_all("out").items()}
    tensors[f"{LAYER}.{codes}"].view(torch.uint8).fill_(zeros)
    tensors[f"{LAYER}.weight_scale"].fill_(1e4)
    save(path, tensors)
    assert f"Tensor {LAYER}.weight in model.safetensors differs" in problems_after_rehashing()


def test_a_wrong_weight_shape(dense):
    (problems,) = problems_with(convert("w4a16"), [(f"{LAYER}.weight_shape", lambda shape: shape // 2)])
    assert f"do not hold the shapes of their weights: {LAYER}.weight_shape" in problems


@pytest.mark.parametrize("loader", ["transformers", "vllm"])
@pytest.mark.parametrize(
    ("to", "wrong_weights"),
    [
        ("w4a16", [{"group_size": 64}, {"num_bits": 8, "group_size": 64}, {"symmetric": False}]),
        ("w8a8", [{"num_bits": 4}, {"strategy": "tensor"}]),
        ("fp8-block", [{"block_structure": [64, 64]}, {"type": "int"}]),
    ],
    ids=["w4a16", "w8a8", "fp8-block"],
)
def test_a_compressed_tensors_config_that_no_longer_fits(to, wrong_weights, loader, dense):
    def group_of(config):
        return config["quantization_config"]["config_groups"]["group_0"]

    convert(to, loader=loader)
    changes = [lambda config, each=each: group_of(config)["weights"].update(each) for each in wrong_weights]
    changes += [
        lambda config: group_of(config).update(input_activations={"num_bits": 4}),
        lambda config: config["quantization_config"]["ignore"].append(LAYER),
        lambda config: config["quantization_config"]["ignore"].clear(),
    ]
    for problems in problems_with_configs(changes):
        assert "quantization_config" in problems


@pytest.mark.parametrize("to", ["mlx:3bit", "mlx:8bit"])
def test_damaged_mlx_tensors(to, experts):
    changes = [
        (f"{STACK}.weight", with_a_flipped_bit),
        (f"{STACK}.weight", lambda stack: stack.view(torch.int32)[[1, 0, 2, 3]].view(torch.uint32)),
        (f"{STACK}.scales", with_one_value(lambda scale: -scale)),
        (f"{STACK}.biases", with_one_value(lambda bias: bias + 0.1)),
        ("model.embed_tokens.scales", with_one_value(lambda scale: scale * 1.3)),
        ("model.layers.0.mlp.gate.biases", with_one_value(lambda bias: bias * np.inf)),
    ]
    for (name, _), problems in zip(changes, problems_with(convert(to), changes), strict=True):
        assert f"Tensor {name.rpartition('.')[0]}.weight in model.safetensors differs" in problems


def test_an_mlx_config_that_no_longer_fits(experts):
    def in_both(change):
        return lambda config: [change(config[key]) for key in ("quantization", "quantization_config")]

    convert("mlx:4bit")
    changes = [
        in_both(lambda settings: settings.update(bits=3)),
        # The shapes of the stored tensors fit this too.
        in_both(lambda settings: settings.update(bits=8, group_size=32)),
        in_both(lambda settings: settings.update(mode="mxfp4")),
        in_both(lambda settings: settings.update({STACK: False})),
        in_both(lambda settings: settings.pop("model.layers.0.mlp.gate")),
        lambda config: config.pop("quantization"),
        lambda config: config["quantization_config"].update(bits=8),
        lambda config: config.update(rope_theta=5.0),
    ]
    assert all(problems_with_configs(changes))
    assert problems_after_rehashing() == ""


@pytest.mark.parametrize(("to", "source"), [("mlx:5bit", "experts"), ("w4a16", "dense")])
def test_scales_are_read_a_chunk_at_a_time(to, source, sources, monkeypatch):
    shutil.copytree(sources / source, "source")
    convert(to)
    read_whole = []
    whole = tensor.Reader.whole
    monkeypatch.setattr(tensor, "CHUNK_ELEMENTS", 10_000)
    monkeypatch.setattr(
        tensor.Reader, "whole", lambda self, each: read_whole.append(each) or whole(self, each)
    )
    assert hubconv.verify("out", "source").problems == []
    assert read_whole == []


@pytest.mark.parametrize(
    ("to", "most_error"), [("w4a16", 0.12), ("w8a8", 0.02), ("fp8-block", 0.04), ("fp8", 0.04)]
)
def test_each_output_is_a_source_with_the_error_that_it_reported(to, most_error, dense, hub):
    (output,) = hubconv.convert("source", to, loader="vllm", output="out").outputs
    hub.add("lab/quantized", Path("out"))
    hubconv.convert("lab/quantized", "fp32", output="wide")
    original, found = load_all("source"), load_all("wide")
    assert found.keys() == original.keys()
    layers = [name for name in original if name.endswith("_proj.weight")]
    noise = sum((found[name] - original[name].float()).square().sum() for name in layers)
    signal = sum(original[name].float().square().sum() for name in layers)
    assert float((noise / signal).sqrt()) == pytest.approx(output.error.relative, rel=0.01)
    assert 0 < output.error.relative < most_error
    assert "quantization_config" not in Path("wide/config.json").read_text()
