"""Sources on the test Hub: what is fetched, and what happens when the network misbehaves."""

import base64
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

import hubconv
from hubconv import UsageError
from hubconv.hub.address import Address, parse_address
from hubconv_core.engine import prefetch
from hubconv_core.schemes.fp8 import RowScaledFp8
from tests.hub import ALICE, BOB
from tests.support.files import contents, failing, llama_folder, load_all, ltx2, save, save_shards
from tests.support.programs import free_port


@pytest.fixture
def model(hub, monkeypatch):
    """Three shards, of many blocks each."""
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 100_000)
    folder = llama_folder("source", layers=6, width=400)
    save_shards(folder, load_all(folder), 3)
    (folder / "model.safetensors").unlink()
    return hub.add("acme/model", folder)


def same_as_local(folder, to="fp8"):
    hubconv.convert("source", to, output="local", overwrite=True)
    found = contents(folder)
    expected = contents("local")
    return all(found[name] == expected[name] for name in expected.keys() - {"README.md", "hubconv.json"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/model", ("org/model",)),
        ("org/model/", ("org/model",)),
        ("gpt2", ("gpt2",)),
        ("org/model@refs/pr/3", ("org/model", "refs/pr/3")),
        ("HTTPS://WWW.HuggingFace.co/org/model/?library=x#top", ("org/model",)),
        ("huggingface.co/org/model.git", ("org/model",)),
        ("https://user:secret@huggingface.co/org/model", ("org/model",)),
        ("https://huggingface.co/gpt2/tree/main", ("gpt2", "main")),
        ("https://huggingface.co/org/model/tree/main/vae/", ("org/model", "main", "vae")),
        (
            "https://hf.co/o/m/resolve/refs%2Fpr%2F3/a%20b.safetensors?download=true",
            ("o/m", "refs/pr/3", "a b.safetensors"),
        ),
        ("https://huggingface.co/o/m/blob/refs/pr/3/x", ("o/m", "refs/pr/3", "x")),
        ("https://huggingface.co/o/m/commit/abc", ("o/m", "abc")),
        ("https://huggingface.co/o/m/discussions/7", ("o/m", "refs/pr/7")),
        ("hf://o/m@v1/unet", ("o/m", "v1", "unet")),
        ("hf://models/o/m", ("o/m",)),
    ],
)
def test_addresses_as_people_paste_them(text, expected):
    assert parse_address(text) == Address(*expected)


@pytest.mark.parametrize(
    "text", ["https://example.org/o/m", "https://huggingface.co/datasets/o/m", "https://hf.co/"]
)
def test_urls_that_name_no_model_on_the_hub(text):
    with pytest.raises(UsageError):
        parse_address(text)


def test_a_dry_run_fetches_no_weights_and_knows_every_size(hub, model):
    plan = hubconv.convert("ACME/Model", ["fp8", "fp32"], output="out", dry_run=True)
    headers = [8 + int.from_bytes(data[:8], "little") for path, data in model.files.items() if "-of-" in path]
    assert hub.bytes_served("GET /cdn/") == sum(headers)
    assert not Path("out").exists()
    hub.calls.clear()
    hubconv.convert("acme/model", ["fp8", "fp32"], output="out")
    assert hub.bytes_served() == plan.fetch_bytes <= 1.001 * sum(map(len, model.files.values()))
    for output in plan.outputs:
        assert all((output.path / file.path).stat().st_size == file.bytes for file in output.files)
    assert same_as_local("out/fp8")
    assert len(hub.matching("resolve/.*safetensors$")) == 3


def test_a_tensor_that_needs_two_passes_spills_and_is_fetched_once(hub, monkeypatch):
    for name, value in {"BLOCK_BYTES": 200_000, "AHEAD_BYTES": 400_000, "MEMORY_BYTES": 1_000_000}.items():
        monkeypatch.setattr(prefetch, name, value)
    size = save("source/ltx.safetensors", ltx2(width=1024)).stat().st_size
    hub.add("acme/ltx", Path("source"))
    result = hubconv.convert(f"{hub.url}/acme/ltx/blob/main/ltx.safetensors", "fp8", output="out")
    assert 7_000_000 < result.scratch_bytes < 9_000_000
    assert hub.bytes_served() == size
    assert same_as_local("out")
    assert hubconv.verify("out").compared


def test_excluded_tensors_are_not_fetched(hub, model):
    hubconv.convert("acme/model", "fp8", exclude="model.layers.[1-5]")
    assert hub.bytes_served() < 0.25 * sum(map(len, model.files.values()))


def test_the_revision_is_pinned_once(hub, model):
    commit = model.commits[-1].sha
    hub.fail("GET .*/tree/", lambda _: model.update({"model-00001-of-00003.safetensors": b"replaced"}))
    assert hubconv.convert("acme/model", "fp8", output="out").source.commit == commit
    assert same_as_local("out")
    assert hubconv.verify("out").ok


def test_the_hub_cache_is_used_online_and_offline(hub, model, monkeypatch):
    snapshot = snapshot_download("acme/model")
    hub.calls.clear()
    assert hubconv.convert("acme/model", "fp8", output="online").fetch_bytes == hub.bytes_served() == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.calls.clear()
    assert hubconv.convert("acme/model", "fp8", output="offline").source.commit == model.commits[-1].sha
    hubconv.convert(snapshot, "fp8", output="by-path")
    assert all(map(same_as_local, ("online", "offline", "by-path")))
    with failing("HF_HUB_OFFLINE is set"):
        hubconv.convert("acme/other", "fp8")
    assert not hub.calls


def test_unknown_private_and_gated_repos(hub, model):
    for source, message in {"acme/typo": "not found", "acme/model@v9": "no such revision"}.items():
        with failing(message):
            hubconv.convert(source, "fp8")
    for setting, message in {
        "gated": "is gated. Accept its terms",
        "private": "if the repo is private",
    }.items():
        setattr(model, setting, True)
        for token in (False, BOB):
            with failing(message):
                hubconv.convert("acme/model", "fp8", token=token)
    assert [path.name for path in Path().iterdir()] == ["source"]
    assert hubconv.convert("acme/model", "fp8", token=f"{ALICE}\r\n").source.restricted
    assert {call.token for call in hub.matching("GET /cdn/")} == {None}


def test_hostile_file_names_stay_out(hub, model):
    model.update({"../evil.txt": b"x", "a/../../evil.txt": b"x", "C:\\evil.txt": b"x", ".git/hooks/x": b"x"})
    hubconv.convert("acme/model", "fp8", output="deep/out")
    assert not [path for path in contents(".") if "evil" in path or ".git" in path]


@pytest.mark.parametrize(
    ("pattern", "kind", "options"),
    [
        ("GET /cdn/", 429, {"headers": {"Retry-After": "1"}, "skip": 8}),
        ("GET /cdn/", 503, {"times": 5, "skip": 8}),
        ("GET /cdn/", "cut", {"times": 9, "skip": 6}),
        ("GET /cdn/", "stall", {"skip": 8}),
        ("GET /cdn/", "lose reply", {"times": 3}),
        ("GET /cdn/", "ignore range", {"times": 999}),
        ("GET /cdn/", 403, {}),
        ("GET .*/resolve/", 502, {"times": 2}),
        ("GET /api/models/acme/model$", 500, {}),
        ("GET .*/tree/", "lose reply", {}),
    ],
)
def test_passing_faults_give_the_same_bytes(hub, model, monkeypatch, pattern, kind, options):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    fault = hub.fail(pattern, kind, **options)
    hubconv.convert("acme/model", "fp8", output="out")
    assert fault.fired
    assert same_as_local("out")


def test_each_file_is_resolved_once_and_without_a_range(hub, model):
    hubconv.convert("acme/model", "fp8", output="out")
    resolves = hub.matching("resolve/.*safetensors$")
    assert [call.headers.get("range") for call in resolves] == [None] * 3
    assert len(hub.matching("GET /cdn/")) > 20
    assert same_as_local("out")


def test_kernels_are_ready_before_the_first_weights_are_asked_for(hub, model, monkeypatch):
    rehearsed = threading.Event()
    encode = RowScaledFp8.encode

    def noting(encoder, chunk):
        if not chunk.raw.any():
            rehearsed.set()
        return encode(encoder, chunk)

    monkeypatch.setattr(RowScaledFp8, "encode", noting)
    hubconv.convert("acme/model", "fp8", dry_run=True)
    assert not rehearsed.is_set()
    in_time = []
    hub.fail("repos/create", lambda _: in_time.append(rehearsed.wait(20)))
    hubconv.convert("acme/model", "fp8", push=True, token=ALICE)
    assert in_time == [True]


def test_connections_are_used_again(hub, model):
    hubconv.convert("acme/model", "fp8", output="out")
    assert len({call.port for call in hub.matching("GET /cdn/")}) <= prefetch.CONNECTIONS + 3 < 20


def test_weights_go_through_the_users_proxy(hub, model, monkeypatch):
    # The test Hub takes absolute URLs too, so it can stand in for a proxy to a port that is closed.
    monkeypatch.setattr(hub, "cdn", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("http_proxy", hub.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", hub.url.removeprefix("http://"))
    hubconv.convert("acme/model", "fp8", output="out")
    logins = {call.headers.get("proxy-authorization") for call in hub.matching("GET /cdn/")}
    assert logins == {"Basic " + base64.b64encode(b"me:p@ss").decode()}
    assert same_as_local("out")


def test_an_expired_link_is_resolved_again(hub, model):
    hub.fail("GET /cdn/", lambda _: setattr(hub, "link_epoch", 1), skip=12)
    hubconv.convert("acme/model", "fp8", output="out")
    assert len(hub.matching("resolve/.*safetensors$")) > 3
    assert same_as_local("out")


@pytest.mark.parametrize(
    ("kind", "headers", "message"),
    [
        (503, {}, "kept failing"),
        (429, {"Retry-After": "9999"}, "rate limit"),
        ("lose reply", {}, "connection"),
    ],
)
def test_lasting_faults_give_one_error(hub, model, kind, headers, message):
    hub.fail("GET /cdn/", kind, times=9999, skip=9, headers=headers)
    with failing(f"{message}.* while reading model-0000"):
        hubconv.convert("acme/model", "fp8", output="out")
    assert [path.name for path in Path().iterdir()] == ["source"]


def test_a_large_file_from_a_server_that_ignores_range_is_refused(hub):
    hub.add("acme/big", save("source/ltx.safetensors", ltx2(width=1024)).parent)
    hub.fail("GET /cdn/", "ignore range", times=99)
    with failing(r"ignores Range.*hf download acme/big"):
        hubconv.convert("acme/big", "fp8")
