"""The usual way to make an fp8 file, as the peer: load all, cast, save, reload."""

import sys

import torch
from safetensors.torch import load_file, save_file


def main(source: str, output: str) -> None:
    tensors = load_file(source)
    results = {
        name: t.float().clamp(-448, 448).to(torch.float8_e4m3fn) if t.ndim > 1 and t.numel() >= 1024 else t
        for name, t in tensors.items()
    }
    save_file(results, output)
    if any(t.shape != results[name].shape for name, t in load_file(output).items()):
        sys.exit("The saved file differs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
