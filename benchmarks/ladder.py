"""Peak memory and time of `gguf:ladder`, against one type of it. Run it as `python -m benchmarks.ladder`."""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.measuring import measure
from benchmarks.models import llama_folder

_WIDTH = 512
_HIDDEN = 8192
_LAYERS = 1
# As large as Qwen's.
_TOKENS = 151_936
_PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def _write_imatrix(path: Path) -> Path:
    writer = gguf.GGUFWriter(path, "imatrix")
    for layer in range(_LAYERS):
        for name in _PROJECTIONS:
            columns = _HIDDEN if name == "ffn_down" else _WIDTH
            writer.add_tensor(f"blk.{layer}.{name}.weight.in_sum2", np.ones((1, columns), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def ladder(folder: Path) -> None:
    source = llama_folder(folder / "llama", _LAYERS, width=_WIDTH, tokens=_TOKENS)
    out = folder / "out"
    convert: list[str | Path] = [sys.executable, "-m", "hubconv", "convert", source, "-o", out]
    convert += ["--imatrix", _write_imatrix(folder / "imatrix.gguf")]
    print("| `--to` | Threads | Files | Seconds | Peak memory |\n|---|---|---|---|---|")
    for target, threads in (("gguf:q4_k_m", 2), ("gguf:ladder", 2), ("gguf:ladder", 32)):
        seconds, megabytes = measure([*convert, "--to", target, "--threads", str(threads)], out)
        files = len(list(out.glob("llama-*.gguf")))
        print(f"| `{target}` | {threads} | {files} | {seconds:.0f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        ladder(Path(temporary))
