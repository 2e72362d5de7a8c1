"""Formats that people ask for and hubconv does not write, each with the nearest one that it does."""

import re
from dataclasses import dataclass

from hubconv_core.phrases import Phrase


@dataclass(frozen=True)
class Unwritten:
    # It is searched for in the squeezed name, so `awq` also finds `W4A16-AWQ`.
    pattern: str
    title: str
    nearest: str
    # Why that target serves. It follows "The nearest is ...:".
    reason: str
    # Whether it comes in several widths, so that a number in the name chooses another target.
    has_widths: bool = False
    advice: Phrase | None = None


_IN_GROUPS = "integers in groups too, which vLLM and transformers load"
_WITH_IMATRIX = Phrase("With --imatrix, its rounding is guided by sample text too.")

# The first that matches wins.
UNWRITTEN = (
    Unwritten("awq", "AWQ", "w4a16", _IN_GROUPS, has_widths=True, advice=_WITH_IMATRIX),
    Unwritten("gptq|marlin", "GPTQ", "w4a16", _IN_GROUPS, has_widths=True, advice=_WITH_IMATRIX),
    Unwritten("autoround", "AutoRound", "w4a16", _IN_GROUPS, has_widths=True, advice=_WITH_IMATRIX),
    Unwritten("hqq", "HQQ", "w4a16", _IN_GROUPS, has_widths=True),
    Unwritten("torchao|quanto", "torchao's or Quanto's formats", "w4a16", _IN_GROUPS, has_widths=True),
    Unwritten(
        "bnb|bitsandbytes|nf4|loadin",
        "bitsandbytes' formats",
        "w4a16",
        "it needs no sample data either, and transformers and vLLM load it",
        has_widths=True,
    ),
    Unwritten("^exl|exl[23]", "ExLlama's formats", "gguf:q4_k_m", "it mixes widths too, and runs on a GPU"),
    Unwritten(
        "svdq|nunchaku", "Nunchaku's format", "nvfp4", "it has 4 bits too, and ComfyUI loads it by itself"
    ),
    Unwritten(
        "smoothquant|fp8static|int8static|w4a4",
        "stored input scales without a calibration",
        "fp8",
        "a text generator's inputs are scaled as it runs",
        advice=Phrase("For stored scales, run `hubconv calibrate` and give its file to --calibration."),
    ),
    Unwritten(
        "^(?!gguf).*mxfp4(?!moe)",
        "MXFP4 outside GGUF",
        "nvfp4",
        "it has the same 4-bit floats, with finer scales",
    ),
    Unwritten("w[23]a16", "W2A16 or W3A16", "w4a16", "it is the narrowest"),
    Unwritten("w[56]a16", "W5A16 or W6A16", "int8", "it is the next wider"),
    Unwritten("w4a16asym", "W4A16 with zero points", "w4a16", "it is the symmetric form"),
    Unwritten(
        "iq1|tq[12]",
        "the IQ1 or TQ types",
        "gguf:iq2_xxs",
        "it is the smallest",
        advice=Phrase("It needs --imatrix."),
    ),
    Unwritten("^ggml$", "GGML", "gguf:q4_k_m", "GGUF has replaced it"),
    Unwritten(
        "onnx|openvino|tflite|litert",
        "ONNX or other graphs as a target",
        "gguf:q8_0",
        "llama.cpp runs it on a CPU, without Python",
        advice=Phrase("`hubconv calibrate --onnx-dir` exports a calibrated model as ONNX."),
    ),
    Unwritten("coreml|mlpackage", "Core ML", "mlx:4bit", "it runs on Apple's chips too"),
    Unwritten(
        "^(pt|pth|bin|ckpt|pickle|pytorch|torch)$", "pickles", "safetensors", "torch reads the same tensors"
    ),
)


def find_unwritten(key: str) -> Unwritten | None:
    return next((each for each in UNWRITTEN if re.search(each.pattern, key)), None)
