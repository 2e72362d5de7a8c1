"""What quantizing costs a real model, as transformers loads it."""

import math
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hubconv

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).parents[1] / "tests" / "support" / "prose.txt"


@cache
def prose_tokens(folder: Path) -> torch.Tensor:
    return AutoTokenizer.from_pretrained(folder)(
        PROSE.read_text(encoding="utf-8"), return_tensors="pt"
    ).input_ids[:, :1024]


@torch.no_grad()
def log_probabilities(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder)
    # compressed-tensors expands the weights at the first pass, some forms only to bf16.
    model(tokens[:, :1])
    return torch.nn.Module.float(model)(tokens).logits[0].log_softmax(-1)


_of_the_original = cache(log_probabilities)


def kl_from(original: Path, found: torch.Tensor) -> float:
    expected = _of_the_original(original, prose_tokens(original))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def divergence(original: Path, converted: Path) -> float:
    """Mean KL in float32, over 1,024 tokens of English prose."""
    return kl_from(original, log_probabilities(converted, prose_tokens(original)))


def quality(folder: Path, _rounds: int) -> None:
    original = (
        hubconv.convert(SMOLLM2, "safetensors", output=folder / "original", overwrite=True).outputs[0].path
    )
    print("| SmolLM2-135M | MB | Weight SNR, dB | KL |\n|---|---|---|---|")
    for number, (target, search) in enumerate(
        [("int8", None), ("fp8", None), ("mxfp8", None), ("nvfp4", None), ("nvfp4", False)]
    ):
        (output,) = hubconv.convert(
            SMOLLM2, target, scale_search=search, output=folder / f"smol-{number}"
        ).outputs
        name = f"{target} --no-scale-search" if search is False else target
        snr = -20 * math.log10(output.error.relative)
        print(
            f"| `{name}` | {output.weight_bytes / 1e6:.0f} | {snr:.2f} | "
            f"{divergence(original, output.path):.4f} |"
        )


def calibrated_divergence(original: Path, folder: Path, **options: object) -> float:
    """Calibrated on the built-in texts, and judged on the prose with inputs quantized too."""
    hubconv.calibrate(
        original,
        model_dtype="Float",
        output=folder / "calibration.safetensors",
        hf_ckpt_dir=folder / "calibrated",
        overwrite=True,
        **options,
    )
    with torch.no_grad():
        logits = hubconv.load_quantized(folder / "calibrated", dtype=torch.float32)(
            prose_tokens(original)
        ).logits
    return kl_from(original, logits[0].log_softmax(-1))


def calibration(folder: Path, _rounds: int) -> None:
    original = (
        hubconv.convert(SMOLLM2, "safetensors", output=folder / "original", overwrite=True).outputs[0].path
    )
    print("| SmolLM2-135M, inputs quantized too | KL | Against max |\n|---|---|---|")
    for format, better in (
        ("int8", {"quant_algo": "smoothquant", "alpha": 0.8}),
        ("fp8", {}),
        ("fp4", {"quant_algo": "svdquant"}),
    ):
        plain = calibrated_divergence(original, folder, format=format)
        print(f"| {format}, max | {plain:.3f} | |")
        if better:
            found = calibrated_divergence(original, folder, format=format, **better)
            print(f"| {format}, {' '.join(map(str, better.values()))} | {found:.3f} | {found / plain:.2f} |")
