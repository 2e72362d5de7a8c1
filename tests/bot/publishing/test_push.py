"""`--push` and `hubconv push`, against the test Hub."""

import json
import shutil
import time
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import hubconv
from hubconv import UsageError
from tests.hub import ALICE, BOB
from tests.support import diffusers_models, transformers_models
from tests.support.files import (
    blocks,
    contents,
    failing,
    llama_folder,
    ltx2,
    relative_error,
    save,
    snippets,
    write,
)

REPO = "alice/model-FP8"
pytestmark = pytest.mark.usefixtures("scratch")


def push(source="lab/model", to="fp8", token=ALICE, **options):
    return hubconv.convert(source, to, push=True, token=token, **options).outputs[0]


def our_commits(repo):
    return [commit for commit in repo.commits if commit.author]


def new_weights(repo, seed=9):
    return repo.update(
        {"model.safetensors": contents(llama_folder("newer", 4, seed=seed))["model.safetensors"]}
    )


def test_one_commit_lands_weights_card_and_receipt(hub, upstream, scratch):
    output = push()
    repo = hub.repos[REPO]
    assert (output.status, output.url, output.path) == ("published", f"{hub.url}/{REPO}", None)
    assert (len(our_commits(repo)), repo.private, repo.files["LICENSE"]) == (1, False, b"Terms.")
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "lab/model")
    assert hubconv.verify(REPO).model_dump(include={"ok", "compared"}) == {"ok": True, "compared": True}
    assert ([path.name for path in Path().iterdir()], list(scratch.iterdir())) == (["source"], [])


def test_the_same_command_twice_reads_no_weights_and_makes_no_commit(hub, upstream):
    first = push()
    hub.calls.clear()
    second = push()
    assert (second.status, second.url, second.files) == ("up to date", first.url, first.files)
    assert hub.bytes_served("GET /cdn/") == 8 + int.from_bytes(
        upstream.files["model.safetensors"][:8], "little"
    )
    assert {call.method for call in hub.calls} == {"GET"}


def test_a_local_source_is_compared_by_content(hub):
    llama_folder("model")
    assert [push("model").status, push("model").status] == ["published", "up to date"]
    llama_folder("model", seed=3)
    assert push("model").status == "published"
    assert len(our_commits(hub.repos[REPO])) == 2


def test_an_update_removes_its_own_stale_shards_and_nothing_else(hub, upstream):
    push(max_shard_size=5000)
    repo = hub.repos[REPO]
    repo.update({"notes.txt": b"mine", "extra/model-00001-of-00002.safetensors": b"mine"})
    commit = new_weights(upstream)
    assert push().status == "published"
    assert {path for path in repo.files if "model" in path} == {
        "model.safetensors",
        "extra/model-00001-of-00002.safetensors",
    }
    assert (len(our_commits(repo)), repo.files["notes.txt"]) == (2, b"mine")
    assert [entry["source"]["commit"] for entry in json.loads(repo.files["hubconv.json"])["outputs"]] == [
        commit
    ]
    assert hubconv.verify(REPO).ok


def test_a_deleted_file_is_published_again(hub, upstream):
    push()
    hub.repos[REPO].update({"model.safetensors": None})
    assert push().status == "published"
    assert hubconv.verify(REPO).ok


def test_single_files_join_one_repo_and_one_card(hub):
    hub.add("lab/ltx", write(save("ltx/ltx.safetensors", ltx2()).with_name("LICENSE"), "Terms.").parent)
    push("lab/ltx", repo="all")
    results = hubconv.convert(
        "lab/ltx", ["fp8", "fp16", "fp32"], push=True, repo=f"{hub.url}/alice/all", token=ALICE
    )
    assert [output.status for output in results.outputs] == ["up to date", "published", "published"]
    repo = hub.repos["alice/all"]
    assert len(our_commits(repo)) == 2
    assert all(
        f"`ltx_{to}.safetensors`" in repo.files["README.md"].decode() for to in ("fp8", "fp16", "fp32")
    )
    assert hubconv.verify("alice/all").ok


def test_variants_with_a_config_get_a_repo_each_or_a_subfolder(hub):
    model = transformers_models.build("llama")
    model.save_pretrained("source")
    hub.add("lab/model", Path("source"))
    push(to=["fp8", "bf16"])
    assert {REPO, "alice/model-BF16"} < hub.repos.keys()
    for _ in range(2):
        push(to=["fp8", "bf16"], repo="acme/both")
        hub.repos["lab/model"].update({"notes.txt": b"a new commit"})
    files = hub.repos["acme/both"].files
    assert {path for path in files if path.endswith(".safetensors")} == {
        "model.safetensors",
        "bf16/model.safetensors",
    }
    assert len(snippets(files["README.md"].decode())) == 2
    for snippet in snippets(files["README.md"].decode()):
        exec(snippet, scope := {})
        assert relative_error(*map(transformers_models.output_of, (scope["model"], model))) < 0.2


def test_components_join_one_repo_in_their_own_folders(hub):
    pipeline, _ = diffusers_models.flux_pipeline()
    pipeline.save_pretrained("source")
    hub.add("lab/flux", Path("source"))
    push("lab/flux", "fp16", component="transformer")
    push("lab/flux", "fp16", component="vae")
    loaded = []
    for snippet in snippets(hub.repos["alice/flux-FP16"].files["README.md"].decode()):
        exec(snippet, scope := {})
        loaded.append(type(scope["model"]))
    assert loaded == [type(pipeline.transformer), type(pipeline.vae)]
    assert hubconv.verify("alice/flux-FP16").ok


@pytest.mark.parametrize(
    "path", ["README.md", "config.json", "hubconv.json", "model-00001-of-00002.safetensors"]
)
def test_foreign_files_are_replaced_only_with_overwrite(hub, upstream, path):
    repo = hub.add(REPO, {path: b"mine", "other.txt": b"mine"})
    with failing(f"did not write: {path}.*--overwrite"):
        push()
    assert not hub.matching("^(POST|PUT)")
    push(overwrite=True)
    assert [name for name, data in repo.files.items() if data == b"mine"] == ["other.txt"]


def test_the_owners_edits_survive_an_update(hub, upstream):
    push()
    repo = hub.repos[REPO]
    repo.update({"README.md": b"My own card"})
    for seed in (5, 6):
        new_weights(upstream, seed)
        assert "README.md was edited" in push().notes[0]
    repo.update({"tokenizer.json": b"[]"})
    assert push().status == "up to date"
    new_weights(upstream)
    with failing(r"did not write: tokenizer\.json"):
        push()
    assert (repo.files["README.md"], repo.files["tokenizer.json"]) == (b"My own card", b"[]")


def test_another_model_of_the_same_name_and_the_source_itself_are_not_replaced(hub, upstream):
    push()
    hub.add("acme/model", Path("source"))
    with failing("already holds fp8 weights of lab/model"):
        push("acme/model")
    with failing("is the source itself"):
        push("acme/model", repo="ACME/model", overwrite=True)


@pytest.mark.parametrize(
    ("source_settings", "flag", "expected"),
    [
        ({}, "private", (True, False)),
        ({"private": True}, None, (True, False)),
        ({"gated": "auto"}, None, (True, False)),
        ({"gated": "auto"}, "public", (False, False)),
        ({"private": True}, "gated", (False, "manual")),
    ],
)
def test_visibility_is_right_before_the_first_upload(hub, source_settings, flag, expected):
    hub.add("acme/model", llama_folder("source"), **source_settings)
    seen = []
    hub.fail("preupload", lambda _: seen.append((hub.repos[REPO].private, hub.repos[REPO].gated)), times=99)
    push("acme/model", **({flag: True} if flag else {}))
    assert set(seen) == {expected}


def test_a_restricted_source_never_lands_in_an_open_repo_by_default(hub):
    hub.add("acme/model", llama_folder("source"), gated="auto")
    hub.add(REPO, {"notes.txt": b"x"})
    with failing("is private or gated, but alice/model-FP8 is public"):
        push("acme/model")
    with failing("is public, not private"):
        push("acme/model", private=True)
    hubconv.convert("acme/model", "fp8", output="out", token=ALICE)
    hubconv.push("out", repo="later", token=ALICE)
    write("source/README.md", "---\nextra_gated_prompt: Agree first\n---\n")
    push("source")
    assert hub.repos["alice/later"].private
    assert hub.repos["alice/source-FP8"].private


def test_a_given_token_is_the_only_one_used(hub, upstream, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", ALICE)
    push(token=BOB)
    assert "bob/model-FP8" in hub.repos
    for anonymous in (False, ""):
        with failing("Publishing needs a token"):
            push(token=anonymous)
    assert {call.token for call in hub.calls} == {BOB, None}
    assert push(token=None).url.endswith(REPO)


@pytest.mark.parametrize("threads", [2, 16])
def test_eight_shards_pass_through_a_disk_that_holds_three(hub, scratch, threads):
    hub.add("lab/model", save("source/model.safetensors", blocks(8, width=512)).parent)
    on_disk = []

    def look(_call):
        time.sleep(0.1)
        on_disk.append(sum(path.stat().st_size > 200_000 for path in scratch.rglob("*.partial")))

    hub.fail("PUT /upload/", look, times=8)
    push(max_shard_size="300kB", threads=threads)
    assert sum("-of-00008" in path for path in hub.repos[REPO].files) == 8
    # Two: the next shard was written while this one was being uploaded.
    assert max(on_disk) == 2


def test_too_little_scratch_space_is_refused_before_a_repo_is_made(hub, monkeypatch):
    hub.add("lab/model", save("source/model.safetensors", blocks(8, width=1024)).parent)
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4_000_000))
    with failing(r"too little disk.*TMPDIR"):
        push()
    assert REPO not in hub.repos
    assert push(max_shard_size="1.1MB").status == "published"


def test_a_dry_run_names_the_repo_and_writes_nothing(hub, upstream):
    output = push(dry_run=True)
    assert (output.status, output.url) == ("planned", f"{hub.url}/{REPO}")
    assert {call.method for call in hub.calls} == {"GET"}


def test_a_local_output_outlives_a_failure_and_is_published_later(hub, upstream):
    hub.fail("/commit/", 500, times=99)
    with failing(r"kept failing.*`hubconv push \S*out --repo alice/model-FP8`"):
        push(output="out")
    hub.faults.clear()
    kept = contents("out")
    assert [hubconv.push("out", token=ALICE).outputs[0].status, push(output="out").status] == [
        "published",
        "up to date",
    ]
    assert contents("out") == kept
    assert f'model_id = "{REPO}"' in hub.repos[REPO].files["README.md"].decode()
    assert len(our_commits(hub.repos[REPO])) == 1


def test_a_damaged_folder_is_not_published(hub, upstream):
    hubconv.convert("lab/model", "fp8", output="out")
    write("out/model.safetensors", Path("out/model.safetensors").read_bytes()[:-1] + b"x")
    for attempt in (lambda: hubconv.push("out", token=ALICE), lambda: push(output="out")):
        with failing("differs from its receipt"):
            attempt()
    assert not hub.matching("/commit/")


def test_a_lone_file_is_published_with_a_card(hub):
    hubconv.convert(save("ltx.safetensors", ltx2()), "fp8", output="small.safetensors")
    hubconv.push("small.safetensors", token=ALICE)
    assert {"small.safetensors", "README.md", "hubconv.json"} < hub.repos["alice/ltx-FP8"].files.keys()


@pytest.mark.parametrize(
    "options",
    [
        {"push": True, "pr": True},
        {"repo": "a/b"},
        {"private": True},
        {"push": True, "private": True, "public": True},
    ]
    + [
        {"push": True, "repo": repo}
        for repo in ("a/b/c", "a/b--c", "a b", "https://example.org/a/b", "a/b@v1")
    ],
    ids=str,
)
def test_wrong_usage(hub, options):
    with pytest.raises(UsageError):
        hubconv.convert("lab/model", "fp8", token=ALICE, **options)
    assert not hub.calls
