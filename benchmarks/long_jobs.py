"""Jobs that are killed, meet an outage, or are larger than their disk."""

import hashlib
import math
import os
import random
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.large_hub import LargeHub
from benchmarks.measuring import HUBCONV, Command, measure
from benchmarks.models import llama_folder, ltx_shapes, write_bf16
from benchmarks.release import released_hubconv

_WEIGHTS = "GET /cdn/"
_KILLS = 40
_OUTAGE_SECONDS = 120
_SECONDS_FOR_A_BLOCK = 2
_STEPS = {
    "Looking the source up": "GET /api/models/lab/model$",
    "Listing it": "/tree/",
    "Resolving a link": "/resolve/.*safetensors",
    "Reading weights": _WEIGHTS,
    "Checking the token": "whoami",
    "Checking the card": "validate-yaml",
    "Creating the repo": "repos/create",
    "Announcing a file": "preupload",
    "Asking for LFS links": "objects/batch",
    "Sending an LFS part": "PUT /upload/.*/2",
    "Completing an LFS upload": "POST /upload",
    "Asking for a Xet token": "xet-write-token",
    "Sending a Xet block": "/xorbs/",
    "Completing a Xet upload": "/shards",
    "Committing": "/commit/",
}


def _dit(folder: Path, width: int, blocks: int) -> Path:
    folder.mkdir()
    write_bf16(folder / "dit.safetensors", ltx_shapes(width, blocks), unrepeated=True)
    return folder


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _job(hub: LargeHub, program: Command, work: Path, *options: str, xet: bool = False) -> Command:
    """Gives a command that writes nowhere but `work`, and to the Hub."""
    work.mkdir(exist_ok=True)
    output = ["--repo", "alice/out"] if "--push" in options else ["-o", work / "out"]
    job = [*program, "convert", "lab/model", "--to", "fp8", *output, *options]
    return hub.as_client(work / "cache", f"TMPDIR={work}", *job, xet=xet)


def _run_until(command: Command, is_time_to_kill: Callable[[], bool] = lambda: False) -> bool:
    """Returns True if the job ended by itself."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not is_time_to_kill():
            time.sleep(0.005)
        process.kill()
        if process.wait() > 0:
            raise RuntimeError(process.communicate()[1])
        return process.returncode == 0


def _hashes(hub: LargeHub, work: Path) -> dict[str, str]:
    """Hashes the weights as they arrived, and removes them."""
    if "alice/out" in hub.repos:
        hashes = hub.weights_hashes("alice/out")
        del hub.repos["alice/out"]
        hub.forget_uploads()
    else:
        hashes = {}
        for path in (work / "out").glob("*.safetensors"):
            with path.open("rb") as file:
                hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    assert hashes
    shutil.rmtree(work)
    return hashes


def resuming(folder: Path, _rounds: int) -> None:
    programs = {"0.1.0": released_hubconv(folder), "now": HUBCONV}
    work = folder / "work"
    print("| Killed at 70% of | To | Fetched again by 0.1.0 | Now | Same bytes |\n|---|---|---|---|---|")
    for layout in ([], ["--max-shard-size", "300MB"]):
        source = llama_folder(folder / "source", 32) if layout else _dit(folder / "source", 4096, 8)
        with LargeHub(folder) as hub:
            hub.serve("lab/model", source)
            _run_until(_job(hub, HUBCONV, work, *layout))
            expected = _hashes(hub, work)
            files = f"{len(expected)} shards" if layout else "one file"
            label = f"{_size_of(source) / 1e9:.1f} GB to {files}"
            for place, options in (("disk", layout), ("the Hub", [*layout, "--push"])):
                shares = []
                for program in programs.values():
                    shares.append(_share_fetched_again(hub, _job(hub, program, work, *options), source))
                    is_same = _hashes(hub, work) == expected
                print(f"| {label} | {place} | {shares[0]:.0%} | {shares[1]:.0%} | {_yes(is_same)} |")
        shutil.rmtree(source)


def _share_fetched_again(hub: LargeHub, command: Command, source: Path) -> float:
    size = _size_of(source)
    hub.calls.clear()
    assert not _run_until(command, lambda: hub.bytes_served(_WEIGHTS) > 0.7 * size)
    hub.calls.clear()
    _run_until(command)
    return hub.bytes_served(_WEIGHTS) / size


def random_kills(folder: Path, _rounds: int) -> None:
    source = llama_folder(folder / "source", 6, width=1024, tokens=8000)
    work = folder / "work"
    chance = random.Random(0)
    shards = ["--max-shard-size", "30MB"]
    ways = {
        "One file to disk": ([], False),
        "Shards to disk": (shards, False),
        "Shards over LFS": ([*shards, "--push"], False),
        "One file over Xet": (["--push"], True),
    }
    print(f"| {_size_of(source) / 1e6:.0f} MB | Kills | Jobs | With the same bytes |\n|---|---|---|---|")
    with LargeHub(folder) as hub:
        hub.serve("lab/model", source)
        for name, (options, xet) in ways.items():
            hub.calls.clear()
            _run_until(_job(hub, HUBCONV, work, *options, xet=xet))
            requests = len(hub.calls)
            expected = _hashes(hub, work)
            kills = 0
            outcomes = []
            while kills < _KILLS / len(ways):
                # With this, a kill after the job's last step is no reason to refuse the rerun.
                command = _job(hub, HUBCONV, work, *options, "--overwrite", xet=xet)
                while not _run_until(command, _at_random(hub, requests, chance)):
                    kills += 1
                outcomes.append(_hashes(hub, work) == expected)
            print(f"| {name} | {kills} | {len(outcomes)} | {sum(outcomes)} |")


def _at_random(hub: LargeHub, requests: int, chance: random.Random) -> Callable[[], bool]:
    """Counts from a random request, since most moments on the clock would fall in Python's start."""
    hub.calls.clear()
    trigger = chance.randrange(requests)
    delay = chance.uniform(0, 0.3)
    deadline = math.inf

    def is_due() -> bool:
        nonlocal deadline
        if len(hub.calls) > trigger:
            deadline = min(deadline, time.monotonic() + delay)
        return time.monotonic() > deadline

    return is_due


def outages(folder: Path, _rounds: int) -> None:
    """Runs all the jobs at once, each against a Hub of its own, since they mostly wait."""
    release = released_hubconv(folder)
    source = _dit(folder / "source", 1024, 2)

    def survives(number: int, program: Command, pattern: str, kind: int | str) -> str:
        time.sleep(number)
        with LargeHub(folder) as hub:
            hub.serve("lab/model", source)
            # The first reads are of the header.
            skip = 3 if pattern == _WEIGHTS else 0
            outage = hub.go_down_at(pattern, kind, _OUTAGE_SECONDS, skip=skip)
            is_xet = pattern in ("xet-write-token", "/xorbs/", "/shards")
            job = [*program, "convert", "lab/model", "--to", "fp8", "--push"]
            work = folder / str(number)
            work.mkdir()
            with suppress(RuntimeError):
                _run_until(hub.as_client(work, f"TMPDIR={work}", *job, xet=is_xet))
            assert outage.until, f"{pattern} was never asked for"
            commits = [commit for repo in hub.repos.values() for commit in repo.commits if commit.author]
            return _yes(len(commits) == 1)

    ways = [(release, 503), (HUBCONV, 503), (HUBCONV, "drop")]
    cases = [(program, pattern, kind) for pattern in _STEPS.values() for program, kind in ways]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = pool.map(lambda number: survives(number, *cases[number]), range(len(cases)))
        print("| Two minutes down from | 0.1.0 survives 503 | Now | Now, with connections dropped |")
        print("|---|---|---|---|")
        for step in _STEPS:
            print(f"| {step} | {' | '.join(next(results) for _ in ways)} |")


def larger_than_disk(folder: Path, _rounds: int) -> None:
    release = released_hubconv(folder)
    source = _dit(folder / "source", 4096, 30)
    work = folder / "work"
    print(
        f"| `--to fp8 --push` of {_size_of(source) / 1e9:.0f} GB | Over | File | Fetched | Scratch | ", end=""
    )
    print("Peak memory | Seconds |\n|---|---|---|---|---|---|---|")
    hashes = []
    for name, program, options, xet in (
        ("0.1.0", release, [], True),
        ("`--max-scratch 1GB`", HUBCONV, ["--max-scratch", "1GB"], True),
        ("`--max-scratch 1GB`", HUBCONV, ["--max-scratch", "1GB"], False),
    ):
        with LargeHub(folder) as hub, _PeakDiskUse(work) as disk:
            hub.serve("lab/model", source)
            # Blocks pile up in the client's memory only while the server takes its time, as a real one does.
            hub.fail("/xorbs/", lambda _: time.sleep(_SECONDS_FOR_A_BLOCK), times=10**6)
            seconds, megabytes = measure(_job(hub, program, work, "--push", *options, xet=xet), work)
            size = max(map(len, hub.repos["alice/out"].files.values()))
            fetched = hub.bytes_served(_WEIGHTS)
            hashes.append(_hashes(hub, work))
        figures = f"{size / 1e9:.1f} GB | {fetched / 1e9:.0f} GB | {disk.most / 1e6:,.0f} MB"
        print(f"| {name} | {'Xet' if xet else 'LFS'} | {figures} | {megabytes:,.0f} MB | {seconds:.0f} |")
    assert hashes[1] == hashes[2], "the two routes delivered different bytes"


class _PeakDiskUse:
    """Watches a folder, which also holds the client's caches."""

    def __init__(self, folder: Path) -> None:
        self.most = 0
        self._folder = folder
        self._ended = threading.Event()

    def __enter__(self) -> "_PeakDiskUse":
        threading.Thread(target=self._watch).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(0.2):
            with suppress(OSError):
                paths = (Path(root, name) for root, _, names in os.walk(self._folder) for name in names)
                self.most = max(self.most, sum(path.stat().st_size for path in paths))


def _yes(is_so: bool) -> str:  # noqa: FBT001
    return "yes" if is_so else "no"
