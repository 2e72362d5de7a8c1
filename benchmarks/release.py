"""The speed of a conversion against that of hubconv 0.1.0, from disk and from a fast server."""

import subprocess
import sys
from pathlib import Path

from benchmarks.large_hub import LargeHub
from benchmarks.measuring import HUBCONV, Command, compare, measure, print_table
from benchmarks.models import ltx_shapes, write_bf16

RELEASE = "0856caf"
_SHA256 = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"


def released_hubconv(folder: Path) -> Command:
    """Gives the command that runs the release, from the repository's history."""
    code = folder / "release"
    code.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
    return ["env", f"PYTHONPATH={code / 'converters'}:{code / 'bot'}", *HUBCONV]


def against_release(folder: Path, rounds: int) -> None:
    release = released_hubconv(folder)
    source = folder / "source"
    source.mkdir()
    large = write_bf16(source / "dit.safetensors", ltx_shapes(4096, 8))
    out = folder / "out"
    job = ["--to", "fp8", "-o", out / "fp8"]
    converted = folder / "converted.safetensors"
    measure([*HUBCONV, "convert", large, "--to", "fp8", "-o", converted], out)
    with LargeHub(folder) as hub:
        hub.serve("lab/dit", source)
        commands: dict[str, Command] = {
            "0.1.0, from disk": [*release, "convert", large, *job],
            "Now, from disk": [*HUBCONV, "convert", large, *job],
            "0.1.0, from a server": hub.as_client(out, *release, "convert", "lab/dit", *job),
            "Now, from a server": hub.as_client(out, *HUBCONV, "convert", "lab/dit", *job),
            "`cp` of the source": ["cp", "--reflink=never", large, out],
            "SHA-256 of the output alone": [sys.executable, "-c", _SHA256, converted],
        }
        results = compare(commands, out, rounds, warm_bytes=5 << 30)
        print_table(f"`--to fp8` of {large.stat().st_size / 1e9:.1f} GB", results)
        hub.calls.clear()
        measure(commands["Now, from a server"], out)
        ratio = results["Now, from a server"][0] / results["Now, from disk"][0]
        resolves = len(hub.matching("/resolve/"))
        print(
            f"\nFrom the server it takes {ratio:.2f} times as long as from disk. Resolve calls: {resolves}.\n"
        )
    small = write_bf16(folder / "small.safetensors", ltx_shapes(256, 1))
    commands = {
        "0.1.0, `--to fp8`": [*release, "convert", small, *job],
        "Now, `--to fp8`": [*HUBCONV, "convert", small, *job],
        "Now, a copy, which needs no Numba": [*HUBCONV, "convert", small, "--to", "safetensors", "-o", out],
    }
    results = compare(commands, out, 5 * rounds)
    first, _ = next(iter(results.values()))
    print("| 2 MB | Seconds | Time against the first |\n|---|---|---|")
    for name, (seconds, _) in results.items():
        print(f"| {name} | {seconds:.2f} | {seconds / first:.2f} |")
