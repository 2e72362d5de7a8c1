"""MLX's affine form against mlx-lm's own converter."""

import json
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import hubconv
from benchmarks.measuring import HUBCONV, Command, compare, print_table
from benchmarks.models import llama_folder
from benchmarks.quality import SMOLLM2, divergence, measured_imatrix


def mlx_speed(folder: Path, rounds: int) -> None:
    source = _original(folder)
    large = llama_folder(folder / "llama")
    # mlx-lm needs the epsilon, and a tokenizer that loads.
    config = json.loads((large / "config.json").read_text(encoding="utf-8"))
    (large / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-5}), encoding="utf-8")
    for file in source.glob("tokenizer*"):
        shutil.copy(file, large)
    out = folder / "out"
    for title, model in (("SmolLM2-135M", source), ("Llama with 1.2B parameters", large)):
        ours: Command = [*HUBCONV, "convert", model, "--to", "mlx:4bit", "-o", out]
        peer: Command = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", model]
        commands: dict[str, Command] = {
            "`mlx_lm.convert -q`": [*peer, "--mlx-path", out / "mlx"],
            "`--to mlx:4bit`": ours,
            "`--to mlx:4bit --no-scale-search`": [*ours, "--no-scale-search"],
        }
        print_table(title, compare(commands, out, rounds))
        print()


def mlx_quality(folder: Path, _rounds: int) -> None:
    # Imported here, since the other benchmarks also run where MLX does not.
    from mlx_lm import convert

    original = _original(folder)
    wide = folder / "smol-f16.gguf"
    hubconv.convert(original, "gguf:f16", output=wide)
    imatrix = measured_imatrix(wide)
    print(
        "| SmolLM2-135M | Weight error | Against `mlx_lm.convert` | KL of `mlx_lm.convert` | KL "
        "| KL with `--imatrix` |\n|---|---|---|---|---|---|"
    )
    for bits in (2, 3, 4, 5, 6, 8):
        target = f"mlx:{bits}bit"
        theirs, ours, weighted = (folder / f"{name}-{bits}" for name in ("theirs", "ours", "weighted"))
        with redirect_stdout(sys.stderr):
            convert(str(original), str(theirs), quantize=True, q_bits=bits)
        hubconv.convert(original, target, output=ours)
        hubconv.convert(original, target, imatrix=imatrix, output=weighted)
        their_error, their_kl = _judged(theirs, original)
        error, kl = _judged(ours, original)
        _, weighted_kl = _judged(weighted, original)
        print(
            f"| `{target}` | {error:.2%} | {error / their_error:.3f} | {their_kl:.3g} | {kl:.3g} | "
            f"{weighted_kl:.3g} |"
        )


def _original(folder: Path) -> Path:
    return hubconv.convert(SMOLLM2, "safetensors", output=folder / "original").outputs[0].path


def _judged(converted: Path, original: Path) -> tuple[float, float]:
    """Gives the relative weight error and the KL. MLX decodes, and transformers, being faster, computes."""
    import mlx.core as mx

    form = json.loads((converted / "config.json").read_text(encoding="utf-8"))["quantization"]
    stored = mx.load(str(converted / "model.safetensors"))
    weights = load_file(original / "model.safetensors")
    noise = signal = 0.0
    for name, weight in weights.items():
        layer = name.removesuffix("weight")
        if f"{layer}scales" in stored:
            decoded = mx.dequantize(stored[name], stored[f"{layer}scales"], stored[f"{layer}biases"], **form)
            found = torch.from_numpy(np.array(decoded.astype(mx.float32)))
            noise += (found - weight).square().sum().item()
            signal += weight.float().square().sum().item()
            weights[name] = found.to(weight.dtype)
    save_file(weights, converted / "model.safetensors", {"format": "pt"})
    shutil.copy(original / "config.json", converted)
    kl = divergence(original, converted)
    shutil.rmtree(converted)
    return (noise / signal) ** 0.5, kl
