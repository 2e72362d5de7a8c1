"""Tiny models as other tools quantize them: by bitsandbytes, or by GPTQ's and AWQ's published layouts."""

import json
from pathlib import Path

import numpy as np
import torch
from bitsandbytes import functional as bnb

from tests.support.files import load_all, save, write
from tests.support.transformers_models import build


def quantized_source(quantize, settings, model_type="llama", chosen="_proj.weight", **overrides):
    """Saves a model with its layers quantized. Gives the values that they stand for."""
    build(model_type, **overrides).save_pretrained("source")
    stored, expected = {}, load_all("source")
    for name, weight in list(expected.items()):
        if name.endswith(chosen):
            parts, expected[name] = quantize(weight)
            stem = name.removesuffix("weight")
            stored |= {stem + ending: part.contiguous() for ending, part in parts.items()}
        else:
            stored[name] = weight
    save("source/model.safetensors", stored, {"format": "pt"})
    config = json.loads(Path("source/config.json").read_text())
    write("source/config.json", {**config, "quantization_config": settings} if settings else config)
    return expected


def packed(numbers, bits):
    """Packs each row into int32 words by Python's own integers, the first number in the lowest bits."""
    rows = [sum(int(n) << (bits * at) for at, n in enumerate(row)) for row in numbers]
    data = b"".join(row.to_bytes(numbers.shape[1] * bits // 8, "little") for row in rows)
    return torch.from_numpy(np.frombuffer(data, "<i4").reshape(len(rows), -1).copy())


def random_groups(weight, bits, size):
    """Gives codes as [in, out], and zeros and scales as [groups, out]."""
    codes = torch.randint(0, 2**bits, weight.T.shape)
    zeros = torch.randint(1, 2**bits, (len(codes) // size, len(weight)))
    return codes, zeros, (torch.rand(zeros.shape) * 0.01).half()


def gptq(bits, *, zero_offset=1, is_reordered=False):
    def quantize(weight):
        codes, zeros, scales = random_groups(weight, bits, 32)
        groups = (torch.randperm(len(codes)) if is_reordered else torch.arange(len(codes))) // 32
        parts = {"qweight": packed(codes.T, bits).T, "qzeros": packed(zeros - zero_offset, bits)}
        parts |= {"scales": scales, "g_idx": groups.int(), "bias": torch.zeros(len(weight))}
        return parts, ((codes - zeros[groups]) * scales[groups].float()).T

    return quantize


def awq(weight):
    codes, zeros, scales = random_groups(weight, 4, 32)
    order = (torch.arange(0, len(weight), 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).ravel()
    parts = {"qweight": packed(codes[:, order], 4), "qzeros": packed(zeros[:, order], 4), "scales": scales}
    groups = torch.arange(len(codes)) // 32
    return parts, ((codes - zeros[groups]) * scales[groups].float()).T


def four_bits(**options):
    def quantize(weight):
        codes, state = bnb.quantize_4bit(weight, **options)
        parts = {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
        return {"weight": codes, **parts}, bnb.dequantize_4bit(codes, state)

    return quantize
