"""Times whole processes, and prints the results as Markdown."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

HUBCONV = [sys.executable, "-m", "hubconv"]
PEERS = [sys.executable, Path(__file__).with_name("peers.py")]
# llm-compressor holds transformers at an older version, so it has an environment of its own.
LLMCOMPRESSOR_PEERS = [os.environ.get("LLMCOMPRESSOR_PYTHON", sys.executable), PEERS[1]]
Command = list[str | Path]


def measure(command: Command, output_folder: Path, *, refusal: bool = False) -> tuple[float, float]:
    """Seconds and peak MB. Each run starts with an empty output folder and nothing waiting for the disk."""
    shutil.rmtree(output_folder, ignore_errors=True)
    output_folder.mkdir()
    os.sync()
    # Launched from a small process: a child's peak memory starts at its parent's.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode;"
        "print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    result = subprocess.run(
        [sys.executable, "-c", launcher, *command], capture_output=True, text=True, errors="replace"
    )
    status, seconds, kibibytes = result.stdout.split()
    if (status != "0") != refusal or "hit a bug" in result.stderr:
        sys.exit(f"{command} ended with status {status}:\n{result.stderr[-2000:]}")
    return float(seconds), int(kibibytes) * 1024 / 1e6


def compare(commands: dict[str, Command], output_folder: Path, rounds: int) -> dict[str, tuple[float, float]]:
    """Median time and largest memory. Commands take turns, after a round that fills the caches."""
    runs = [{name: measure(c, output_folder) for name, c in commands.items()} for _ in range(rounds + 1)][1:]
    return {
        name: (statistics.median(run[name][0] for run in runs), max(run[name][1] for run in runs))
        for name in commands
    }


def print_table(title: str, results: dict[str, tuple[float, float]]) -> None:
    """The first row is the peer."""
    peer_seconds, _ = next(iter(results.values()))
    print(f"| {title} | Seconds | Speed against the first | Peak memory |\n|---|---|---|---|")
    for name, (seconds, megabytes) in results.items():
        print(f"| {name} | {seconds:.1f} | {peer_seconds / seconds:.1f}x | {megabytes:,.0f} MB |")


def program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"This benchmark's peer is {name}. Put it on PATH.")
