"""`--pr`, against the test Hub."""

from functools import partial
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline

import hubconv
from tests.hub import ALICE, BOB
from tests.hub.state import Commit, PullRequest
from tests.support import diffusers_models, transformers_models
from tests.support.files import blocks, contents, failing, llama_folder, relative_error, save, snippets

pytestmark = pytest.mark.usefixtures("scratch")


def propose(source="lab/model", to="fp8", token=ALICE, **options):
    return hubconv.convert(source, to, pr=True, token=token, **options).outputs[0]


def changes(repo, number=1):
    files = repo.prs[number - 1].commits[-1].files
    return {path for path in files.keys() | repo.files.keys() if files.get(path) != repo.files.get(path)}


def test_a_pull_request_adds_a_folder_and_changes_nothing_that_loads_today(hub):
    model = transformers_models.build("llama")
    model.save_pretrained("source")
    repo = hub.add("lab/model", {**contents("source"), "README.md": b"The owner's card"})
    output = propose()
    assert output.url == f"{hub.url}/lab/model/discussions/1"
    assert {file.path for file in output.files} < changes(repo)
    assert all(path.startswith("fp8/") for path in changes(repo))
    assert "| Format | Loader | Before | After | Weight error |" in repo.prs[0].description
    repo.merge(1)
    expected = transformers_models.output_of(model)
    assert torch.equal(transformers_models.output_of(type(model).from_pretrained("lab/model")), expected)
    exec(snippets(repo.prs[0].description)[0], scope := {})
    assert 0 < relative_error(transformers_models.output_of(scope["model"]), expected) < 0.2
    assert hubconv.verify("hf://lab/model/fp8").ok


@pytest.mark.parametrize("shard_size", [None, "100kB"])
def test_a_pipelines_pull_request_holds_only_the_denoiser(hub, monkeypatch, shard_size):
    pipeline, absent = diffusers_models.flux_pipeline()
    pipeline.save_pretrained("source")
    repo = hub.add("lab/flux", Path("source"))
    propose("lab/flux", max_shard_size=shard_size)
    assert {path.rpartition("/")[0] for path in changes(repo)} == {"fp8", "fp8/transformer"}
    assert (
        hub.bytes_served("GET /cdn/.*/vae/") < len(repo.files["vae/diffusion_pytorch_model.safetensors"]) / 3
    )
    repo.merge(1)
    assert not list(Path(DiffusionPipeline.download("lab/flux")).glob("fp8/**/*.safetensors"))
    monkeypatch.setattr(
        DiffusionPipeline, "from_pretrained", partial(DiffusionPipeline.from_pretrained, **absent)
    )
    exec(snippets(repo.prs[0].description)[0], scope := {})
    assert 0 < relative_error(*map(diffusers_models.picture_from, (scope["pipe"], pipeline))) < 0.05
    assert hubconv.verify("hf://lab/flux/fp8").ok


def test_fp8_stays_out_of_the_folder_that_joyais_loader_searches(hub):
    repo = hub.add("lab/joy", save("source/transformer/transformer.safetensors", blocks()).parents[1])
    propose("lab/joy")
    assert "fp8-native/transformer/transformer_fp8.safetensors" in changes(repo)


def test_the_same_command_twice_makes_one_pull_request(hub, upstream):
    first = propose()
    upstream.prs[0].title = "Renamed by the owner"
    upstream.prs += [PullRequest(f"Other {n}", "", "bob", [Commit({})]) for n in range(20)]
    hub.calls.clear()
    second = propose()
    assert (second.status, second.url, len(upstream.prs)) == ("up to date", first.url, 21)
    assert {call.method for call in hub.calls} == {"GET"}
    assert hub.bytes_served("GET /cdn/") < 1000


def test_someone_elses_identical_pull_request_is_not_doubled(upstream):
    propose()
    second = propose(token=BOB)
    assert (second.status, len(upstream.prs)) == ("up to date", 1)
    assert "alice opened that" in second.notes[0]
    assert propose(token=BOB, overwrite=True).url.endswith("/2")


def test_a_new_source_commit_updates_the_pull_request(upstream):
    first = propose(max_shard_size=5000)
    commit = upstream.update(contents(llama_folder("newer", seed=4)))
    second = propose()
    (pr,) = upstream.prs
    assert (second.status, second.url, len(pr.commits)) == ("published", first.url, 2)
    assert commit in pr.description
    assert not [path for path in pr.commits[-1].files if "-of-" in path]


def test_merging_it_does_not_call_for_another_but_new_weights_do(hub, upstream):
    propose()
    upstream.merge(1)
    assert (propose().status, propose().url, len(upstream.prs)) == ("up to date", f"{hub.url}/lab/model", 1)
    upstream.update(contents(llama_folder("newer", seed=4)))
    assert propose().url.endswith("/2")
    assert not [path for path in changes(upstream, 2) if path.startswith("fp8/fp8")]


def test_each_target_gets_its_own_pull_request(upstream):
    propose(to=["fp8", "fp16"])
    assert [{path.partition("/")[0] for path in changes(upstream, n)} for n in (1, 2)] == [{"fp8"}, {"fp16"}]


def test_the_owners_own_folder_is_left_alone(upstream):
    upstream.update({"fp8/consolidated.safetensors": b"theirs"})
    with failing(r"did not write: fp8/consolidated\.safetensors"):
        propose()


def test_a_private_source_is_not_proposed_to_a_public_repo(hub, upstream):
    hub.add("acme/secret", Path("source"), private=True)
    with failing("is private or gated, but lab/model is public"):
        propose("acme/secret", repo="lab/model")
    assert propose("acme/secret").status == "published"


def test_a_local_output_needs_a_repo(upstream):
    hubconv.convert("source", "fp8", output="out")
    with failing("Name one with --repo"):
        hubconv.push("out", pr=True, token=ALICE)
    statuses = [
        hubconv.push("out", pr=True, repo="lab/model", token=ALICE).outputs[0].status for _ in range(2)
    ]
    assert (statuses, len(upstream.prs)) == (["published", "up to date"], 1)
