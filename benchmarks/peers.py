"""The usual ways to do these jobs, to measure against: load everything, convert, save, read back."""

import math
import sys

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file


def fp8(source: str, output: str) -> None:
    tensors = load_file(source)
    results = {
        name: t.float().clamp(-448, 448).to(torch.float8_e4m3fn) if t.ndim > 1 and t.numel() >= 1024 else t
        for name, t in tensors.items()
    }
    save_file(results, output)
    if any(t.shape != results[name].shape for name, t in load_file(output).items()):
        sys.exit("The saved file differs.")


def png(source: str, output: str) -> None:
    bits = (
        torch.cat([tensor.half().flatten() for tensor in load_file(source).values()]).numpy().view(np.uint16)
    )
    side = math.isqrt(bits.size - 1) + 1
    pixels = np.zeros((side * side, 3), np.uint8)
    pixels[: bits.size, :2] = bits.byteswap().view(np.uint8).reshape(-1, 2)
    Image.fromarray(pixels.reshape(side, side, 3)).save(output)
    if not np.array_equal(np.asarray(Image.open(output)).reshape(-1, 3), pixels):
        sys.exit("The saved picture differs.")


def model_free_ptq(source: str, output: str, scheme: str) -> None:
    import llmcompressor

    llmcompressor.model_free_ptq(
        source, output, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], max_workers=2, device="cpu"
    )


def oneshot(source: str, output: str, scheme: str) -> None:
    """Rounds with no calibration, as llm-compressor's examples do it: on the loaded model."""
    import llmcompressor
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    llmcompressor.oneshot(model=model, recipe=recipe)
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (fp8, png, model_free_ptq, oneshot)}
    peers[sys.argv[1]](*sys.argv[2:])
