"""Times whole processes, and prints the results as Markdown."""

import mmap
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


def measure(
    command: Command, output_folder: Path, *, refusal: bool = False, warm_bytes: int = 0
) -> tuple[float, float]:
    """Seconds and peak MB. Each run starts with an empty output folder and nothing waiting for the disk."""
    shutil.rmtree(output_folder, ignore_errors=True)
    output_folder.mkdir()
    os.sync()
    if warm_bytes:
        _touch_free_memory(warm_bytes)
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


def _touch_free_memory(size: int) -> None:
    """Makes sure that the memory which a command's output will fill is at hand.

    A virtual machine hands free memory back to its host, and getting it again can cost more than a whole
    conversion. Which command paid for that would be a matter of chance.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def compare(
    commands: dict[str, Command], output_folder: Path, rounds: int, *, warm_bytes: int = 0
) -> dict[str, tuple[float, float]]:
    """Median time and largest memory. Commands take turns, after a round that fills the caches."""
    _, *runs = [
        {name: measure(command, output_folder, warm_bytes=warm_bytes) for name, command in commands.items()}
        for _ in range(rounds + 1)
    ]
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
