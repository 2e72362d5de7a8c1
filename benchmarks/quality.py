"""What quantizing costs a real model, as transformers loads it."""

import json
import math
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hubconv
from benchmarks.measuring import program

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
PROSE = ROOT / "tests" / "support" / "prose.txt"
# Short pieces of many kinds, such as arithmetic, code and dialogue.
MIXED_TEXT = ROOT / "bot" / "hubconv" / "calibration" / "text_prompts.txt"
# `fp8-block` needs widths that divide by 128, which in SmolLM2 only `down_proj` has.
_ONLY_DOWN = "--keep '*attn*' --keep '*gate*' --keep '*up_*'"
_ROWS = (
    *("int8", "w8a8", "fp8", "fp8 --imatrix", f"fp8-block {_ONLY_DOWN}", "mxfp8"),
    *("nvfp4 --no-scale-search", "nvfp4", "nvfp4 --imatrix"),
    *("w4a16 --no-scale-search", "w4a16", "w4a16 --imatrix", "w4a16 --group-size 32"),
)


@cache
def tokens_of(folder: Path, text: Path = PROSE) -> torch.Tensor:
    return AutoTokenizer.from_pretrained(folder)(
        text.read_text(encoding="utf-8"), return_tensors="pt"
    ).input_ids[:, :1024]


@torch.no_grad()
def log_probabilities(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder)
    # compressed-tensors expands the weights at the first pass, some forms only to bf16.
    model(tokens[:, :1])
    return torch.nn.Module.float(model)(tokens).logits[0].log_softmax(-1)


_of_the_original = cache(log_probabilities)


def kl_from(original: Path, found: torch.Tensor, text: Path = PROSE) -> float:
    expected = _of_the_original(original, tokens_of(original, text))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def divergence(original: Path, converted: Path, text: Path = PROSE) -> float:
    """Gives the mean KL in float32, over the text's first 1,024 tokens."""
    return kl_from(original, log_probabilities(converted, tokens_of(original, text)), text)


def measured_imatrix(wide_gguf: Path) -> Path:
    """Runs llama-imatrix on 2,048 tokens of the licence, which is like neither of the scored texts."""
    imatrix = wide_gguf.with_name("imatrix.gguf")
    text = "-f", ROOT / "LICENSE", "-c", "256", "--chunks", "8"
    command = [program("llama-imatrix"), "-m", wide_gguf, *text, "-o", imatrix]
    subprocess.run(command, check=True, capture_output=True)
    return imatrix


def _divergences(original: Path, converted: Path) -> str:
    return " | ".join(f"{divergence(original, converted, text):.4f}" for text in (PROSE, MIXED_TEXT))


def _turn_on_dynamic_inputs(converted: Path) -> bool:
    """Has transformers round inputs as a server would. Tells whether the config asks for that."""
    path = converted / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    settings = config["quantization_config"]
    if not any(group["input_activations"] for group in settings["config_groups"].values()):
        return False
    settings["dequantize"] = False
    path.write_text(json.dumps(config), encoding="utf-8")
    return True


def quality(folder: Path, _rounds: int) -> None:
    original = (
        hubconv.convert(SMOLLM2, "safetensors", output=folder / "original", overwrite=True).outputs[0].path
    )
    wide = folder / "smol-f16.gguf"
    hubconv.convert(original, "gguf:f16", output=wide)
    options = {
        "": {},
        "--no-scale-search": {"scale_search": False},
        "--imatrix": {"imatrix": measured_imatrix(wide)},
        "--group-size 32": {"group_size": 32},
        _ONLY_DOWN: {"keep": ["*attn*", "*gate*", "*up_*"]},
    }
    print("| SmolLM2-135M | MB | Weight SNR, dB | KL on prose | KL on mixed text |\n|---|---|---|---|---|")
    for row in _ROWS:
        target, _, flags = row.partition(" ")
        (output,) = hubconv.convert(original, target, output=folder / "out", **options[flags]).outputs
        size_and_snr = f"{output.weight_bytes / 1e6:.0f} | {-20 * math.log10(output.error.relative):.2f}"
        print(f"| `{row}` | {size_and_snr} | {_divergences(original, output.path)} |")
        if _turn_on_dynamic_inputs(output.path):
            print(
                f"| `{row}`, inputs quantized too | {size_and_snr} | {_divergences(original, output.path)} |"
            )
        shutil.rmtree(folder / "out")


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
            tokens_of(original)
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
