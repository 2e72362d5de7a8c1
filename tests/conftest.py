import os
import signal
import tempfile
import threading

import pytest
from huggingface_hub import constants, hf_api

from hubconv.garbage import collect_garbage_rarely
from hubconv.hub import patience
from tests.hub import LoopbackHub
from tests.support.files import llama_folder
from tests.support.ray_cluster import cluster, ray_home, watched  # noqa: F401

# A shell ignores Ctrl-C in its background jobs, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The same goes for SIGHUP under nohup.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# With torch, transformers and diffusers imported, each full collection visits millions of objects.
collect_garbage_rarely()


def pytest_collection_modifyitems(items):
    """Starts with the files that take long, so that neither worker is left alone with one at the end."""
    marked = (item for item in items if any(map(item.get_closest_marker, ("browser", "network", "slow"))))
    long_files = {item.path for item in marked}
    items.sort(key=lambda item: item.path not in long_files)


@pytest.fixture(scope="session")
def real_environment():
    """The environment before any test changed it, for the tests that read the real Hub."""
    return dict(os.environ)


@pytest.fixture(scope="session")
def _server(real_environment):
    server = LoopbackHub()
    yield server
    server.close()


@pytest.fixture(autouse=True)
def hub(_server, monkeypatch, tmp_path_factory):
    """Every test, and every process that it starts, sees an empty test Hub, an empty cache and no token."""
    _server.reset()
    home = tmp_path_factory.mktemp("hf-home")
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    settings = {"HF_ENDPOINT": _server.url, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
    for name, value in {**settings, "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": _server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": _server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_ASSETS_CACHE": str(home / "assets"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DOWNLOAD_TIMEOUT": 10,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("hubconv.publishing.workplace._LASTING_TEMPORARY", home)
    # A lasting fault then ends a job after six quick tries.
    monkeypatch.setenv("HUBCONV_PATIENCE", "0")
    monkeypatch.setattr(patience, "_endpoints_that_answered", set())
    monkeypatch.setattr(hf_api.api, "endpoint", _server.url)
    monkeypatch.setattr(patience, "FIRST_WAIT_SECONDS", 0.001)
    yield _server
    # A failed job does not wait for its last reads, and they must not show in the next test's log.
    for thread in threading.enumerate():
        if thread.name == "hubconv-background":
            thread.join(0.5)


@pytest.fixture
def scratch(monkeypatch, tmp_path_factory):
    """The folder for temporary files, here and in child processes."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def notices(caplog):
    """Gives what jobs in this process have said so far."""
    caplog.set_level("INFO", "hubconv")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "hubconv")


@pytest.fixture
def xet(monkeypatch, tmp_path_factory):
    """Uploads go through Xet, in this process too."""
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path_factory.mktemp("xet")))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(params=["lfs", "xet"])
def route(request):
    """Runs a test once for each way of uploading."""
    if request.param == "xet":
        request.getfixturevalue("xet")
    return request.param


@pytest.fixture
def upstream(hub):
    """Someone else's public model on the test Hub, and a copy in `source`."""
    return hub.add("lab/model", llama_folder("source", layers=4))


@pytest.fixture
def _library_in_this_process(monkeypatch):
    """Spares a test the seconds that a new process takes to import torch, whenever a library is asked."""
    from hubconv.blueprints.denoisers import exact_denoiser_blueprint
    from tests.support.transformers_models import ask_in_this_process

    def ask_diffusers(config, tensors):
        return exact_denoiser_blueprint(config, {name: tensor.shape for name, tensor in tensors.items()})

    monkeypatch.setattr("hubconv.job.source.ask_diffusers", ask_diffusers)
    monkeypatch.setattr("hubconv.job.source.ask_transformers", ask_in_this_process)


@pytest.fixture(autouse=True)
def _own_working_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
