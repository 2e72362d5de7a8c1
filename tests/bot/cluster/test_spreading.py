"""`convert --ray`: one model's shards on a cluster's workers."""

import json
import os
import re
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import hubconv
from tests.hub import ALICE
from tests.support.files import cli, contents, failing
from tests.support.llama_cpp import save_model
from tests.support.long_jobs import long_model, source_size
from tests.support.measuring import short_text
from tests.support.programs import wait_until
from tests.support.ray_cluster import busy_workers

REPO = "alice/model-FP8"
JOB = ("convert", "lab/model", "--to", "fp8", "--max-shard-size", "1MB", "--json")


@pytest.fixture(autouse=True)
def _signed_in_with_a_short_temporary_folder(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", ALICE)
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


def on_one_machine(hub):
    hubconv.convert("lab/model", "fp8", max_shard_size="1MB", push=True)
    files = hub.repos.pop(REPO).files
    hub.objects.clear()
    hub.calls.clear()
    return files


@pytest.mark.slow
def test_a_lost_worker_costs_one_shard_and_one_commit_has_the_same_bytes(hub, cluster, route):
    address, session, logs = cluster
    model = long_model(hub)
    expected = on_one_machine(hub)

    def kill_a_worker(_call):
        os.kill(wait_until(lambda: busy_workers(session, "convert_file"))[0], signal.SIGKILL)

    # The source moves on as soon as the job has looked at it.
    hub.fail("repos/create", lambda _: model.update({"model.safetensors": b"replaced"}))
    kill = hub.fail("preupload", kill_a_worker, skip=3)
    result = cli(*JOB, "--push", "--ray", address)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["outputs"][0]["status"] == "published"
    assert kill.fired and hub.repos[REPO].files == expected
    assert len(hub.matching("/commit/")) == 1
    reads = Counter(call.headers["range"] for call in hub.matching("GET /cdn/") if call.sent > 100_000)
    assert sum(reads.values()) - len(reads) <= 1
    assert not [name for name, data in contents(logs).items() if ALICE.encode() in data]


@pytest.mark.slow
def test_a_failed_job_goes_on_from_the_shards_that_arrived(hub, cluster):
    long_model(hub)
    expected = on_one_machine(hub)
    hub.fail("objects/batch", 403, times=99, skip=5)
    failed = cli(*JOB, "--push", "--ray", cluster[0])
    assert re.search("Error: The Hub refused while uploading model-0.* was kept in", failed.stderr)
    hub.faults.clear()
    result = hubconv.convert("lab/model", "fp8", max_shard_size="1MB", push=True)
    assert result.fetch_bytes < 0.7 * source_size()
    assert hub.repos[REPO].files == expected


@pytest.mark.slow
@pytest.mark.usefixtures("ray_home", "watched")
def test_a_local_model_and_a_measured_imatrix_to_a_shared_disk():
    save_model("tiny", "llama", hidden_size=256, intermediate_size=256)
    options = {"imatrix": "auto", "text": short_text()}
    hubconv.convert("tiny", "gguf:q4_k_m,q3_k_m", output="alone", **options)
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    result = cli("convert", "tiny", "--to", "gguf:q4_k_m,q3_k_m", "-o", "out", *words, "--ray", "local")
    assert result.returncode == 0, result.stderr
    assert contents("out") == contents("alone")


@pytest.mark.slow
def test_a_worker_that_sees_another_model_is_refused(hub, cluster):
    long_model(hub)
    hub.fail("repos/create", lambda _: Path("source/model.safetensors").touch())
    result = cli("convert", "source", "--to", "fp8", "--push", "--ray", cluster[0])
    assert "A Ray worker would write other bytes for model.safetensors" in result.stderr
    assert not hub.matching("/commit/")


def test_a_dry_run_needs_no_cluster_and_a_server_takes_none(upstream):
    assert hubconv.convert("lab/model", "fp8", ray="127.0.0.1:1", dry_run=True).outputs[0].status == "planned"
    with failing("does not take --ray", hubconv.UsageError):
        hubconv.convert("lab/model", "fp8", ray="local", hub_only=True)
