"""One model on one Ray worker and on four, each behind a link of limited speed."""

import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.large_hub import LargeHub
from benchmarks.measuring import HUBCONV, measure
from benchmarks.models import llama_folder
from benchmarks.release import released_hubconv
from hubconv.cluster.local import loopback_only

_BYTES_A_SECOND = 12_500_000


class _Link(socketserver.ThreadingTCPServer):
    """A proxy to the test Hub. All its connections, in both directions, share one limit."""

    daemon_threads = True

    def __init__(self, hub: LargeHub) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.hub_port = urlsplit(hub.url).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._free_at = 0.0
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def carry(self, source: socket.socket, destination: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                with self._lock:
                    self._free_at = max(self._free_at, time.monotonic()) + len(data) / _BYTES_A_SECOND
                    seconds = self._free_at - time.monotonic()
                # It sends first, so that a sleep which overruns does not lower the speed.
                destination.sendall(data)
                time.sleep(max(seconds - 0.01, 0))
            destination.shutdown(socket.SHUT_WR)


class _Relay(socketserver.BaseRequestHandler):
    server: _Link

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.hub_port)) as hub:
            threading.Thread(target=self.server.carry, args=(self.request, hub), daemon=True).start()
            self.server.carry(hub, self.request)


@contextmanager
def _cluster(hub: LargeHub, workers: int) -> Iterator[str]:
    with loopback_only(), ExitStack() as stack:
        from ray.cluster_utils import Cluster

        small = {"object_store_memory": 100_000_000, "resources": {"TPU": 0}}
        cluster = Cluster(
            initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False} | small
        )
        stack.callback(cluster.shutdown)
        for _ in range(workers):
            # A node's workers inherit it.
            os.environ["http_proxy"] = stack.enter_context(_Link(hub)).url
            cluster.add_node(num_cpus=1, **small)
            del os.environ["http_proxy"]
        yield cluster.address


def ray_workers(folder: Path, _rounds: int) -> None:
    source = llama_folder(folder / "source", 24, width=1024, tokens=1000)
    size = (source / "model.safetensors").stat().st_size
    work = folder / "work"
    job = ["convert", "lab/model", "--to", "fp8", "--max-shard-size", "30MB", "--push", "--repo", "alice/out"]
    rows = {}
    with LargeHub(folder) as hub, _Link(hub) as link:
        hub.serve("lab/model", source)
        command = hub.as_client(work, f"http_proxy={link.url}", *released_hubconv(folder), *job)
        rows["0.1.0, on one machine"], _ = measure(command, work)
    hashes = []
    for workers in (1, 4):
        with LargeHub(folder) as hub, _cluster(hub, workers) as address:
            hub.serve("lab/model", source)
            command = hub.as_client(work, *HUBCONV, *job, "--ray", address)
            rows[f"`--ray`, workers: {workers}"], _ = measure(command, work)
            hashes.append(hub.weights_hashes("alice/out"))
    assert hashes[0] == hashes[1], "the clusters wrote different bytes"
    one = rows["`--ray`, workers: 1"]
    title = f"{size / 1e9:.1f} GB to {len(hashes[0])} shards"
    print(f"| {title} | Seconds | Speed against one worker |\n|---|---|---|")
    for name, seconds in rows.items():
        print(f"| {name} | {seconds:.0f} | {one / seconds:.1f}x |")
