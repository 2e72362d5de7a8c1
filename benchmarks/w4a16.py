"""W4A16 against llm-compressor's two ways to round without calibration."""

import shutil
from pathlib import Path

from benchmarks.measuring import HUBCONV, LLMCOMPRESSOR_PEERS, Command, compare, print_table
from benchmarks.models import llama_folder


def w4a16(folder: Path, rounds: int) -> None:
    source = llama_folder(folder / "llama")
    out = folder / "out"
    peers = {
        "llm-compressor's `oneshot` with `QuantizationModifier`": "oneshot",
        "llm-compressor's `model_free_ptq`": "model_free_ptq",
    }
    commands: dict[str, Command] = {
        label: [*LLMCOMPRESSOR_PEERS, peer, source, out, "W4A16"] for label, peer in peers.items()
    }
    ours: Command = [*HUBCONV, "convert", source, "--to", "w4a16", "-o", out]
    commands["`--to w4a16`"] = ours
    commands["`--to w4a16 --no-scale-search`"] = [*ours, "--no-scale-search"]
    print_table("Llama with 1.2B parameters", compare(commands, out, rounds))
    shutil.rmtree(source)
