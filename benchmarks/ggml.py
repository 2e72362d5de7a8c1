"""llama.cpp as a peer: the quantizer in its library, and its measure of quality."""

import ctypes
import re
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from tests.support.llama_cpp import run

# ggml aborts if these get no importance.
DEMANDING_IMPORTANCE = ("IQ2_XS", "IQ2_XXS")


@cache
def _library(llama_quantize: str) -> ctypes.CDLL:
    prefix = Path(llama_quantize).resolve().parents[1]
    library = ctypes.CDLL(str(min(prefix.glob("*/libggml-base.*"))))
    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    return library


def quantize(
    llama_quantize: str,
    values: NDArray[np.float32],
    dtype: str,
    importance: NDArray[np.float32] | None = None,
) -> NDArray[np.uint8]:
    kind = gguf.GGMLQuantizationType[dtype]
    out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    _library(llama_quantize).ggml_quantize_chunk(
        kind, values.ctypes.data, out.ctypes.data, 0, *values.shape, weights
    )
    return out


def divergences(original: Path, models: list[Path], text: Path, chunks: int) -> list[float]:
    """Each model's mean KL divergence from the original, on the second halves of chunks of 256 tokens."""
    with tempfile.TemporaryDirectory() as folder:
        common = ["-c", 256, "--chunks", chunks, "--kl-divergence-base", f"{folder}/logits"]
        run("llama-perplexity", "-m", original, "-f", text, *common)
        reports = [run("llama-perplexity", "-m", model, "--kl-divergence", *common) for model in models]
    return [float(re.findall(r"Mean +KLD: +([\d.]+)", report.stdout)[0]) for report in reports]
