"""Gives a tiny model the layer for multi-token prediction that its releases have."""

import torch

from tests.support.files import load_all, randn, save

_WIDTH = 64
_IN_A_MODULE = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_IN_A_BLOCK = ("eh_proj", "enorm", "hnorm", "shared_head.norm")


def add_prediction_layer(folder):
    """Copies the second and last block: for Qwen into a module `mtp`, and otherwise as a third block."""
    tensors = load_all(folder)
    is_qwen = any("linear_attn" in name for name in tensors)
    block = "mtp.layers.0." if is_qwen else "model.layers.2."
    last = {
        name: name.partition("layers.1.")[2]
        for name in tensors
        if "layers.1." in name and "visual" not in name
    }
    added = {block + inner: tensors[name].clone() for name, inner in last.items()}
    mixing, *norms = (
        (f"mtp.{name}" for name in _IN_A_MODULE) if is_qwen else (block + name for name in _IN_A_BLOCK)
    )
    added[f"{mixing}.weight"] = randn(_WIDTH, 2 * _WIDTH, dtype=torch.float32)
    added |= {f"{name}.weight": torch.linspace(0.5, 1 + number, _WIDTH) for number, name in enumerate(norms)}
    save(f"{folder}/model.safetensors", tensors | added)
