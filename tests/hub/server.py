"""HTTP plumbing, the request log and faults. A second port plays the CDN and the upload store."""

import hashlib
import json
import math
import re
import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.hub import oauth, reading, writing, xet
from tests.hub.state import Account, Refusal, Repo

ROUTES = [*reading.ROUTES, *writing.ROUTES, *xet.ROUTES, *oauth.ROUTES]
ALICE = "hf_aliceSecretWrite"
ALICE_READ_ONLY = "hf_aliceSecretRead"
BOB = "hf_bobSecretWrite"
ACCOUNTS = {
    ALICE: Account("alice", orgs=("acme",)),
    ALICE_READ_ONLY: Account("alice", can_write=False),
    BOB: Account("bob"),
}


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes = field(repr=False)
    token: str | None
    sent: int = 0
    # The client's, which tells connections apart.
    port: int = 0

    @property
    def account(self):
        return ACCOUNTS.get(self.token)

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Fault:
    """`kind` is an HTTP status, a function of the call, or one of these words.

    `drop` hangs up before the request is carried out, and `lose reply` after. `cut` and `stall` send half
    the answer. `ignore range` sends the whole file.
    """

    pattern: str
    kind: object
    times: int
    skip: int
    headers: dict
    fired: int = 0
    until: float = math.inf


class Dropped(ConnectionError):
    """Makes the handler hang up."""


class LoopbackHub:
    def __init__(self):
        self.lock = threading.RLock()
        self.reset()
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.url, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def reset(self):
        self.repos = {}
        self.objects = {}
        self.parts = {}
        self.xorbs = {}
        self.calls = []
        self.faults = []
        self.page_size = 7
        self.latency = 0
        self.accounts = ACCOUNTS
        self.sign_in_seconds = 8 * 3600
        # Raising it expires every signed link given so far.
        self.link_epoch = 0
        self.part_bytes = 5_000_000
        self.sha256 = lru_cache(None)(lambda data: hashlib.sha256(data).hexdigest())

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def send(self, connection, body, headers):
        connection.sendall(body)

    def joined(self, pieces):
        """Puts an upload together. The benchmarks' Hub does that, and `send`, without holding a file."""
        return b"".join(pieces)

    def add(self, repo_id, content, **settings):
        """`content` is a folder, or a map of paths to bytes."""
        if isinstance(content, Path):
            found = (path for path in content.rglob("*") if path.is_file())
            content = {path.relative_to(content).as_posix(): path.read_bytes() for path in found}
        repo = self.repos[repo_id] = Repo(repo_id, **settings)
        repo.update(content)
        return repo

    def fail(self, pattern, kind, times=1, skip=0, headers=None):
        """Spoil requests whose `METHOD /path` matches, after letting `skip` of them through."""
        self.faults.append(Fault(pattern, kind, times, skip, headers or {}))
        return self.faults[-1]

    def go_down_at(self, pattern, kind, seconds, skip=0):
        """Spoil every request for that long, from the first that matches."""
        outage = Fault(".", kind, math.inf, 0, {}, until=0)

        def begin(_call):
            outage.until = time.monotonic() + seconds
            raise Dropped if kind == "drop" else Refusal(kind, "The Hub is down")

        self.faults.append(outage)
        self.fail(pattern, begin, skip=skip)
        return outage

    def matching(self, pattern):
        return [call for call in self.calls if re.search(pattern, f"{call.method} {call.path}")]

    def bytes_served(self, pattern=r"GET .*/(resolve|cdn)/"):
        return sum(call.sent for call in self.matching(pattern))

    def find(self, repo_id, call):
        if call.token and not call.account:
            raise Refusal(401, "Invalid credentials in Authorization header")
        repo = next((repo for name, repo in self.repos.items() if name.lower() == repo_id.lower()), None)
        if not repo or (repo.private and not repo.owned_by(call.account)):
            raise Refusal(404 if call.account else 401, "Repository not found", "RepoNotFound")
        return repo

    def fault_for(self, call):
        with self.lock:
            self.calls.append(call)
            for fault in self.faults:
                is_on = fault.fired < fault.times and time.monotonic() < fault.until
                if is_on and re.search(fault.pattern, f"{call.method} {call.path}"):
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.fired += 1
                        return fault
        return None

    def answer(self, call):
        for method, pattern, route in ROUTES:
            found = re.fullmatch(pattern, call.path)
            if found and method == call.method.replace("HEAD", "GET"):
                with self.lock:
                    return route(self, call, *(group and unquote(group) for group in found.groups()))
        raise Refusal(404, f"No route for {call.method} {call.path}")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def _serve(self):
        hub = self.server.hub
        url = urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = Call(self.command, url.path, dict(parse_qsl(url.query)), headers, self._body(), token)
        call.port = self.client_address[1]
        fault = hub.fault_for(call)
        kind = fault and fault.kind
        time.sleep(hub.latency)
        if kind == "ignore range":
            call.headers.pop("range", None)
        try:
            if kind == "drop":
                raise Dropped
            if callable(kind):
                kind(call)
            if isinstance(kind, int):
                # As a careless proxy would, to show that the client does not pass it on.
                raise Refusal(kind, f"Injected fault for {self.headers.get('Authorization')}")
            status, headers, body = hub.answer(call)
        except Refusal as refusal:
            status = refusal.status
            body = {"error": refusal.message, **refusal.body}
            headers = {"X-Error-Message": refusal.message, **(fault.headers if fault else {})}
            headers |= {"X-Error-Code": refusal.code} if refusal.code else {}
        if kind == "lose reply":
            self.close_connection = True
        else:
            self._send(call, status, headers, body, kind)

    def _send(self, call, status, headers, body, kind):
        if isinstance(body, dict | list):
            headers = {**headers, "Content-Type": "application/json"}
            body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if kind in ("cut", "stall"):
            body = body[: len(body) // 2]
            self.close_connection = True
        if self.command != "HEAD":
            call.sent = len(body)
            self.server.hub.send(self.connection, body, headers)
        if kind == "stall":
            self.rfile.read(1)  # Returns when the client hangs up.

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve
