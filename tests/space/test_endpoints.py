"""The Space as a public server, through gradio_client."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import httpx2
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from huggingface_hub import SpaceCard, snapshot_download
from uv import find_uv_bin

import hubconv
from tests.hub import ALICE, BOB
from tests.support.files import blocks, contents, llama_folder, save, write
from tests.support.loras import pair
from tests.support.programs import ROOT, free_port, wait_until, web_server
from tests.support.space import Gate, running_space

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def space(_server, tmp_path_factory):
    limits = {"HUBCONV_MAX_SOURCE_SIZE": "5MB", "HUBCONV_MAX_DISK": "2MB", "HUBCONV_WAITING_JOBS": "1"}
    with running_space(_server, tmp_path_factory.mktemp("space"), **limits) as running:
        yield running


def client(url, token=None):
    return Client(
        url,
        oauth_token=token,
        token=False,
        verbose=False,
        analytics_enabled=False,
        download_files=os.getcwd(),
    )


def convert(space, source="lab/model", token=None, **options):
    return client(space.url, token).submit(source=source, **options, api_name="/convert")


def result(job):
    job.result(timeout=90)
    return job.outputs()[-1]


def refusal(job):
    with pytest.raises(AppError) as caught:
        job.result(timeout=90)
    return str(caught.value)


def test_two_visitors_at_once_each_publish_under_their_own_token(hub, space, upstream):
    gate = Gate(hub)
    jobs = {"alice": convert(space, token=ALICE), "bob": convert(space, token=BOB)}
    wait_until(lambda: len(gate.waiting) == 2)
    gate.open()
    for name, job in jobs.items():
        assert result(job)["outputs"][0]["url"] == f"{hub.url}/{name}/model-FP8"
        assert {call.account.name for call in hub.matching(f"/{name}/model-FP8")} == {name}
    assert not space.job_folders


def test_an_endpoint_takes_guessed_names_and_a_group_size(space, upstream):
    outcome = result(convert(space, destination="download", to="INT4", loader="hf", group_size=32))
    assert Path(outcome["download"]).name == "model-W4A16.zip"
    config = json.loads(zipfile.ZipFile(outcome["download"]).read("config.json"))
    assert config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] == 32
    assert "The nearest is" in refusal(convert(space, destination="download", to="awq"))


def test_an_anonymous_visitor_downloads_with_no_token_at_all(hub, space, upstream):
    outcome = result(convert(space, destination="download", to="fp8,fp16"))
    zipfile.ZipFile(outcome["download"]).extractall("got")
    assert hubconv.verify("got/fp8", token=False).ok
    assert "Sign in" in refusal(convert(space))
    assert {call.token for call in hub.calls} == {None}
    assert not space.job_folders


def test_the_servers_token_and_cache_open_nothing(hub, space):
    hub.add("acme/private", llama_folder("source"), private=True)
    hub.add("acme/gated", Path("source"), gated="auto")
    snapshot_download("acme/gated", token=ALICE, cache_dir=space.folder / "hub")
    assert "not found" in refusal(convert(space, "acme/private", destination="download"))
    assert "is gated" in refusal(convert(space, "acme/gated", token=BOB))


def test_a_restricted_result_is_never_left_on_the_server(hub, space):
    hub.add("acme/private", llama_folder("source"), private=True)
    before = contents(space.folder)
    assert "keeps no such weights for download" in refusal(
        convert(space, "acme/private", ALICE, destination="download")
    )
    assert result(convert(space, "acme/private", ALICE))["download"] is None
    assert hub.repos["alice/private-FP8"].private
    assert contents(space.folder) == before


def test_a_loras_component_and_skipping_reach_the_worker(hub, space):
    for level in ("high", "low"):
        save(f"experts/{level}_noise_model/model.safetensors", blocks())
    hub.add("lab/experts", Path("experts"))
    lora = pair("blocks.0.fc", (64, 64)) | pair("blocks.9.fc", (64, 64))
    hub.add("lab/style", save("style/x.safetensors", lora).parent)
    options = {"to": "fp32", "destination": "download", "lora": ["lab/style:0.5:low"]}
    outcome = result(convert(space, "lab/experts", **options, skip_unmatched=True))
    assert [(each["strength"], each["component"]) for each in outcome["loras"]] == [(0.5, "low")]
    assert any("blocks.9.fc" in note for note in outcome["outputs"][0]["notes"])


def test_sources_are_hub_repos_only(hub, space, upstream):
    local = llama_folder(space.folder / "models/local")
    for source in (local, "models/local", "./models/local", local.as_uri(), "~", f"{hub.cdn}/lab/model"):
        assert any(
            word in refusal(convert(space, str(source), BOB))
            for word in ("not a Hub model", "not found", "not the Hugging")
        )
    for field in ({"onto": str(local)}, {"lora": [f"{local}:0.5"]}):
        assert "not a Hub model" in refusal(convert(space, token=BOB, **field))
    assert "is not in lab/model" in refusal(convert(space, token=BOB, file=str(local / "model.safetensors")))
    assert "no component" in refusal(convert(space, token=BOB, component="../../models/local"))
    assert "not the Hugging Face Hub" in refusal(convert(space, token=BOB, repo=f"{hub.cdn}/bob/x"))
    assert not hub.matching("^POST")
    assert httpx2.get(f"{space.url}/gradio_api/file={local / 'LICENSE'}").status_code == 403


def test_pickles_are_refused(hub, space):
    hub.add("lab/old", {"pytorch_model.bin": b"x", "config.json": b"{}"})
    save("source/transformer/transformer.safetensors", blocks())
    hub.add("lab/mixed", write("source/vae/vae.pth", "x").parents[1])
    for source in ("lab/old", "lab/mixed"):
        assert "pickles" in refusal(convert(space, source, BOB))
    assert not hub.matching(r"\.(bin|pth)$")


def test_a_model_that_is_too_big_gets_the_command(hub, space):
    hub.add("lab/huge", llama_folder("huge", width=1200))
    hub.add("lab/large", llama_folder("large", width=1000))
    message = refusal(convert(space, "lab/huge", BOB, keep=["*.0.*"], visibility="private"))
    assert "limit here is 5.0 MB" in message
    assert "hubconv convert lab/huge --to fp8 --push --private --keep '*.0.*'" in message
    assert "of disk" in refusal(convert(space, "lab/large", destination="download"))
    assert hub.bytes_served("GET /cdn/") < 5000


def test_one_job_each_and_a_bounded_queue(hub, space, upstream):
    gate = Gate(hub)
    running = [convert(space, token=token) for token in (ALICE, BOB)]
    wait_until(lambda: len(gate.waiting) == 2)
    assert "You have a job here already" in refusal(convert(space, token=BOB, to="fp16"))
    waiting = convert(space, destination="download")
    wait_until(lambda: waiting.outputs() and waiting.outputs()[-1]["place_in_line"] == 1)
    assert "queue is full" in refusal(convert(space, destination="download"))
    gate.open()
    assert all(result(job)["outputs"] for job in (*running, waiting))


def test_a_failed_job_leaves_no_files_and_no_token(hub, space, upstream):
    hub.fail("/commit/", 400)
    message = refusal(convert(space, token=BOB))
    assert "refused while committing" in message
    assert BOB not in message
    assert not space.job_folders


def test_a_single_file_is_still_a_zip_and_takes_its_size_of_disk_once(hub, space, wide):
    outcome = result(convert(space, "lab/wide", to="gguf:f16", destination="download"))
    assert Path(outcome["download"]).name == "wide-GGUF.zip"
    assert zipfile.ZipFile(outcome["download"]).getinfo("wide-F16.gguf").file_size > 1_400_000


def test_an_expired_link_says_so(hub, space, wide):
    def link():
        caller = Client(space.url, token=False, verbose=False, analytics_enabled=False, download_files=False)
        options = {"source": "lab/wide", "to": "gguf:f16", "destination": "download"}
        return result(caller.submit(**options, api_name="/convert"))["download"]["url"]

    first = link()
    assert httpx2.get(first).content.startswith(b"PK")
    # The second download needs the room.
    link()
    answer = httpx2.get(first)
    assert (answer.status_code, answer.text) == (410, "This download has expired. Convert the model again.")


def test_a_caller_who_cancels_stops_the_job(hub, space, upstream):
    gate = Gate(hub)
    job = convert(space, token=BOB)
    wait_until(lambda: gate.waiting)
    job.cancel()
    wait_until(lambda: not space.job_folders)
    gate.open()
    assert "bob/model-FP8" not in hub.repos


@pytest.mark.network
def test_the_deployed_folder_starts_by_itself_from_its_requirements(hub, upstream, real_environment):
    deploy = [sys.executable, ROOT / "space/deploy.py", "hubconv"]
    subprocess.run(deploy, env={**os.environ, "HF_TOKEN": ALICE}, check=True)
    repo = hub.repos["alice/hubconv"]
    repo.update({"hubconv/removed.py": b"", "notes.txt": b"mine"})
    subprocess.run(deploy, env={**os.environ, "HF_TOKEN": ALICE}, check=True)
    assert {"hubconv/removed.py", "notes.txt"} & repo.files.keys() == {"notes.txt"}
    for name, data in repo.files.items():
        write(f"space/{name}", data)
    card = SpaceCard.load("space/README.md").data
    assert not {"write-repos", "manage-repos"} & set(card["hf_oauth_scopes"])
    # As a Space's builder does, which adds Gradio's own extras.
    gradio = f"gradio[oauth,mcp]=={card.sdk_version}"
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, "env"], check=True)
    install = [
        find_uv_bin(),
        "pip",
        "install",
        "-q",
        "--python",
        "env/bin/python",
        "-r",
        "space/requirements.txt",
        gradio,
    ]
    subprocess.run(install, env=real_environment, check=True)
    port = free_port()
    settings = {**os.environ, "GRADIO_SERVER_PORT": str(port), "TMPDIR": os.getcwd()}
    with web_server(
        [Path("env/bin/python").absolute(), card.app_file], port, cwd="space", env=settings
    ) as url:
        for path in re.findall(r'"(/page/[^"]+)"', httpx2.get(url).raise_for_status().text):
            httpx2.get(url + path).raise_for_status()
        assert client(url).predict(source="lab/model", api_name="/inspect")["targets"][0]["target"] == "fp8"
        assert (
            result(client(url, BOB).submit(source="lab/model", api_name="/convert"))["outputs"][0]["status"]
            == "published"
        )
    assert json.loads(hub.repos["bob/model-FP8"].files["hubconv.json"])["outputs"]


def test_the_spaces_requirements_are_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = (ROOT / "space/requirements.txt").read_text().splitlines()[1:]
    assert listed == project["dependencies"] + project["optional-dependencies"]["space"]
