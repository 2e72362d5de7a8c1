"""The test Hub for files of gigabytes: it sends them with sendfile, and keeps uploads on disk."""

import hashlib
import mmap
import pickle
import socket
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from benchmarks.measuring import Command
from tests.hub import ALICE, LoopbackHub


class _MappedFile(mmap.mmap):
    path: Path
    sha256: str


def _mapped(path: Path, sha256: str) -> _MappedFile:
    with path.open("rb") as file:
        mapped = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.path = path
    mapped.sha256 = sha256
    return mapped


class _OnDisk:
    """Stands in for the dictionaries of parts and chunks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __setitem__(self, key: object, value: object) -> None:
        (self._folder / str(key)).write_bytes(pickle.dumps(value))

    def __getitem__(self, key: object) -> Any:
        return pickle.loads((self._folder / str(key)).read_bytes())

    def pop(self, key: object) -> Any:
        value = self[key]
        (self._folder / str(key)).unlink()
        return value


class LargeHub(LoopbackHub, AbstractContextManager["LargeHub"]):
    def __init__(self, folder: Path) -> None:
        self._temporary = tempfile.TemporaryDirectory(dir=folder)
        self._folder = Path(self._temporary.name)
        super().__init__()
        self.parts = self.xorbs = _OnDisk(self._folder)
        self.page_size = 1000
        self.part_bytes = 16_000_000
        self.sha256 = lambda data: getattr(data, "sha256", None) or hashlib.sha256(data).hexdigest()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        super().close()
        self._temporary.cleanup()

    def serve(self, repo: str, folder: Path) -> None:
        """Adds a repo. Its weights get stand-in hashes, since the server's time is not under test."""
        files = {
            path.name: _mapped(path, hashlib.sha256(bytes(path)).hexdigest())
            if path.suffix == ".safetensors"
            else path.read_bytes()
            for path in folder.iterdir()
        }
        self.add(repo, files)

    def as_client(self, cache: Path, *command: str | Path, xet: bool = False) -> Command:
        settings = [f"HF_ENDPOINT={self.url}", f"HF_HOME={cache}", f"HF_TOKEN={ALICE}"]
        return [
            "env",
            *settings,
            f"HF_HUB_DISABLE_XET={int(not xet)}",
            "HF_HUB_DISABLE_TELEMETRY=1",
            *command,
        ]

    def weights_hashes(self, repo: str) -> dict[str, str]:
        files = self.repos[repo].files
        return {path: self.sha256(data) for path, data in files.items() if path.endswith(".safetensors")}

    def forget_uploads(self) -> None:
        self.objects = {oid: data for oid, data in self.objects.items() if self._is_served(data)}
        for path in self._folder.iterdir():
            path.unlink()

    def _is_served(self, data: object) -> bool:
        return any(data is each for repo in self.repos.values() for each in repo.files.values())

    def joined(self, pieces: Iterable[bytes]) -> _MappedFile:
        total = hashlib.sha256()
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            for piece in pieces:
                total.update(piece)
                file.write(piece)
        return _mapped(Path(file.name), total.hexdigest())

    def send(self, connection: socket.socket, body: Any, headers: Mapping[str, str]) -> None:
        whole = getattr(body, "obj", body)
        if not isinstance(whole, _MappedFile):
            connection.sendall(body)
            return
        # BBR paces packets with timers, which on loopback only takes CPU time from the job under test.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        start = int(headers.get("Content-Range", "bytes 0-").split()[1].partition("-")[0])
        with whole.path.open("rb") as file:
            connection.sendfile(file, start, len(body))
