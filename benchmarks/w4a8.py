"""W4A8's encoder against comfy-kitchen's, in CPU time on one core."""

import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from comfy_kitchen.backends.eager import w4a8_int8 as kitchen
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.quality import SMOLLM2
from hubconv_core.blob import Extent, MemoryBlob
from hubconv_core.encoder import Chunk
from hubconv_core.schemes.w4a8 import W4A8Encoder
from hubconv_core.tensor import Reader, Tensor

# The codes, the groups' scales, the rows' scales and the codebook.
Layer = list[torch.Tensor]
_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float32, torch.float32)


def _ours(weight: torch.Tensor) -> Layer:
    blob = MemoryBlob("weight", weight.view(torch.uint8).flatten().numpy().data)
    tensor = Tensor("weight", "BF16", tuple(weight.shape), Extent(blob, 0, blob.size))
    encoder = W4A8Encoder()
    chunks = [encoder.encode(Chunk(tensor, run, tensor.read(Reader(), run), 0))[0] for run in tensor.chunks()]
    return [
        torch.from_numpy(np.concatenate(pieces)).view(dtype).reshape(spec.shape)
        for pieces, dtype, spec in zip(zip(*chunks, strict=True), _TYPES, encoder.specs(tensor), strict=True)
    ]


def _theirs(weight: torch.Tensor) -> Layer:
    # In bf16 its rotation would add an error of its own.
    codes, groups, rows, _, codebook = kitchen.quantize_w4a8_int8_weight(weight.float())
    return [codes, groups, rows, codebook]


def _measured(
    quantize: Callable[[torch.Tensor], Layer], weights: list[torch.Tensor], rounds: int
) -> tuple[float, list[float]]:
    """Millions of weights a second, and each weight's squared error as comfy-kitchen decodes it."""
    decoded = (
        kitchen.dequantize_w4a8_int8_weight(*quantize(each), output_dtype=torch.float32) for each in weights
    )
    errors = [(found - each).square().sum().item() for found, each in zip(decoded, weights, strict=True)]
    times = timeit.repeat(
        lambda: list(map(quantize, weights)), timer=time.process_time, number=1, repeat=rounds
    )
    return sum(each.numel() for each in weights) / min(times) / 1e6, errors


def w4a8(_folder: Path, rounds: int) -> None:
    real = load_file(hf_hub_download(SMOLLM2, "model.safetensors"))
    gaussian = torch.randn(2048, 4096, generator=torch.Generator().manual_seed(0)) * 0.02
    samples = {
        "Gaussian": [gaussian.bfloat16()],
        # Its other layers are 576 wide, which the rotation does not divide.
        "SmolLM2's `down_proj`": [weight for name, weight in real.items() if "down_proj" in name],
    }
    print(
        "| Weights | M weights/s on one core | comfy-kitchen's | Speed against it | Error | Error against it "
        "| In the worst layer |\n|---|---|---|---|---|---|---|"
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for name, weights in samples.items():
        rate, errors = _measured(_ours, weights, rounds)
        peer_rate, peer_errors = _measured(_theirs, weights, rounds)
        signal = sum(weight.float().square().sum().item() for weight in weights)
        worst = max(ours / theirs for ours, theirs in zip(errors, peer_errors, strict=True))
        print(
            f"| {name} | {rate:,.0f} | {peer_rate:.1f} | {rate / peer_rate:.0f}x | "
            f"{(sum(errors) / signal) ** 0.5:.2%} | {(sum(errors) / sum(peer_errors)) ** 0.5:.3f} | "
            f"{worst**0.5:.3f} |"
        )
    torch.set_num_threads(threads)
