"""The kernels, through whole conversions, against torch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hubconv
from hubconv_core.kernels import fp8, scalars
from tests.support.files import (
    contents,
    failing,
    llama_folder,
    load_all,
    ltx2,
    randn,
    relative_error,
    same_bytes,
    save,
)

HALVES = [torch.bfloat16, torch.float16]
CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def every_value(dtype):
    return torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)


def random_floats(count=200_000):
    """Every exponent, and many exact ties."""
    bits = np.random.default_rng(0).integers(0, 1 << 32, count, dtype=np.uint32)
    bits[::2] &= 0xFFFFF000
    return torch.from_numpy(bits.view(np.float32))


def converted(tensors, target, **options):
    save("in.safetensors", tensors)
    (output,) = hubconv.convert("in.safetensors", target, output="out.safetensors", **options).outputs
    assert hubconv.verify("out.safetensors", "in.safetensors").problems == []
    return load_file("out.safetensors"), output


@pytest.mark.parametrize(("fp8_type", "mantissa_bits"), [(torch.float8_e4m3fn, 3), (torch.float8_e5m2, 2)])
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("scale", [1, 0.0123])
def test_every_value_encodes_as_torch_does_after_a_clamp(fp8_type, mantissa_bits, dtype, scale):
    values = (
        random_floats()
        if dtype == "F32"
        else every_value({"BF16": torch.bfloat16, "F16": torch.float16}[dtype])
    )
    largest = torch.finfo(fp8_type).max
    scales = np.array([scale], np.float32)
    codes = np.empty((1, len(values)), np.uint8)
    typed = scalars.elements(values.view(torch.uint8).numpy(), dtype).reshape(1, -1)
    _, signal, _ = fp8.encode(typed, scales, codes, mantissa_bits, largest)
    expected = (values.float() / torch.from_numpy(scales)).clamp(-largest, largest)
    expected = expected.to(fp8_type).view(torch.uint8)
    # NaN is never written: the sum that it spoils makes the conversion fail.
    assert torch.equal(torch.from_numpy(codes[0])[~values.isnan()], expected[~values.isnan()])
    assert not np.isfinite(signal)


@pytest.mark.parametrize("target", CASTS)
def test_casts_round_as_torch_does(target):
    sources = {
        str(t.dtype): t for t in (*map(every_value, HALVES), random_floats(), random_floats().double())
    }
    sources = {name: t[t.to(CASTS[target]).isinf() == t.isinf()] for name, t in sources.items()}
    results, _ = converted(sources, target)
    for name, source in sources.items():
        assert torch.equal(results[name].isnan(), source.isnan())
        assert same_bytes(results[name][~source.isnan()], source[~source.isnan()].to(CASTS[target]))


def test_fp8_plain_follows_the_scripts_rule():
    source = {
        "at_limit": randn(32, 32),
        "under_limit": randn(31, 33),
        "vector": randn(4096),
        "conv": randn(16, 8, 3, 3, dtype=torch.float16),
        "embed.weight": randn(2000, 1031, dtype=torch.float32) * 5000,
        "double": randn(32, 32, dtype=torch.float64),
        "scalar": torch.tensor(2.0),
        "empty": torch.zeros(0, 4),
    }
    results, output = converted(source, "fp8-plain")
    for name, tensor in source.items():
        taken = tensor.ndim >= 2 and tensor.numel() >= 1024
        assert same_bytes(
            results[name], tensor.float().clamp(-448, 448).to(torch.float8_e4m3fn) if taken else tensor
        )
    assert output.error.clamped == (source["embed.weight"].abs() > 448).sum() > 0
    assert f"{output.error.clamped:,} values" in output.notes[0]
    measured = relative_error(results["embed.weight"], source["embed.weight"])
    assert output.error.worst["embed.weight"] == pytest.approx(measured, rel=1e-3)


@pytest.mark.parametrize("target", ["fp8", "fp8-e5m2", "fp8-plain", "bf16", "fp16", "fp32", "safetensors"])
def test_integers_and_bools_are_never_touched(target):
    fixed = {
        f"blocks.0.{n}.weight": torch.ones(64, 64).to(t)
        for n, t in enumerate((torch.int64, torch.uint8, torch.bool))
    }
    results, _ = converted({**fixed, "blocks.1.fc.weight": randn(64, 64)}, target)
    assert all(same_bytes(results[name], tensor) for name, tensor in fixed.items())


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("case", ["fp8", "fp8-plain", "transformers"])
def test_a_non_finite_weight_fails_by_name(value, case):
    tensors = load_all(llama_folder("source")) if case == "transformers" else ltx2()
    name = next(name for name in tensors if name.endswith(("up_proj.weight", "to_q.weight")))
    tensors[name][3, 5] = value
    save("source/model.safetensors", tensors)
    with failing(f"{name} holds NaN or infinity"):
        hubconv.convert("source", case.replace("transformers", "fp8"), output="new/out")
    assert [path.name for path in Path().iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bfloat16, 70000), (torch.float32, 65520), (torch.float64, 1e300)]
)
def test_overflow_in_fp16_fails_by_name(dtype, value):
    with failing(r"Tensor big has values too large for F16.*--to bf16"):
        converted({"big": torch.tensor([1, value], dtype=dtype)}, "fp16")


def test_extreme_tensors_get_usable_scales():
    tensors = ltx2(prefix="")
    for name, value in {"zero": 0.0, "tiny": 1e-39, "huge": 3e38}.items():
        tensors[f"transformer_blocks.0.{name}.weight"] = torch.full((8, 8), value)
    results, output = converted(tensors, "fp8")
    assert output.error.clamped == 0
    for name in ("zero", "tiny", "huge"):
        name = f"transformer_blocks.0.{name}.weight"
        assert 0 < results[f"{name}_scale"] < float("inf")
        assert torch.allclose(
            results[name].float() * results[f"{name}_scale"], tensors[name], rtol=0.07, atol=0
        )


def test_weights_that_unscaled_fp8_flushes_to_zero_get_a_warning():
    _, output = converted({"blocks.0.fc.weight": randn(64, 64) / 100}, "fp8")
    assert any("blocks.0.fc.weight has an error of" in note for note in output.notes)


def test_bytes_do_not_depend_on_threads_or_on_other_targets():
    llama_folder("source", width=1500)
    for threads in (1, 7):
        hubconv.convert("source", ["fp8", "fp16"], output=f"both-{threads}", threads=threads)
    hubconv.convert("source", "fp8", output="alone")
    assert contents("both-1") == contents("both-7")
    assert contents("both-1/fp8") == contents("alone")
    assert hubconv.verify("alone", "source").ok
