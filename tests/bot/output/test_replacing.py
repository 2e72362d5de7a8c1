"""Another recipe or another model never takes an output's place unasked, and results list what gave way."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import hubconv
from hubconv.output.staging import Staging
from tests.hub import ALICE
from tests.support.files import blocks, cli, contents, failing, llama_folder, llama_lora, save, write
from tests.support.llama_cpp import fields_of, save_model

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture
def tiny(hub):
    save_model("tiny", "llama", intermediate_size=64)
    hub.add("lab/tiny", Path("tiny"))
    hub.add("alice/chat", llama_lora("chat"))


def push(source="lab/tiny", to="gguf:q4_k_m", **options):
    return hubconv.convert(source, to, push=True, token=ALICE, **options).outputs[0]


def report(*arguments):
    result = cli("convert", "lab/model", "--to", "fp8", *arguments, env={**os.environ, "HF_TOKEN": ALICE})
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_another_recipe_under_its_own_name_joins_the_first(hub, tiny):
    push()
    repo = hub.repos["alice/tiny-GGUF"]
    first = repo.files["tiny-Q4_K_M.gguf"]
    second = push(tensor_type="token_embd=q8_0", output="tiny-Q4_K_L.gguf")
    assert (second.outcome, second.replaced, second.deleted) == ("published", [], [])
    assert repo.files["tiny-Q4_K_M.gguf"] == first
    assert all(name in repo.files["README.md"] for name in (b"tiny-Q4_K_M.gguf", b"tiny-Q4_K_L.gguf"))
    assert push().status == "up to date"
    verified = hubconv.verify(repo.id)
    assert (verified.problems, verified.files) == ([], 2)


@pytest.mark.parametrize("place", ["push", "pr", "output"])
@pytest.mark.parametrize(
    ("to", "first", "second", "cause"),
    [
        ("fp8", {"lora": "alice/chat"}, {"lora": "alice/chat:0.5"}, "LoRA strength"),
        ("fp8", {"keep": "*.up_proj"}, {"keep": "*.q_proj"}, "--keep"),
        ("fp8", {}, {"keep": "*.q_proj"}, "--keep"),
        ("gguf:q4_0", {}, {"tensor_type": "token_embd=f16"}, "--tensor-type"),
    ],
    ids=range(4),
)
def test_another_recipe_under_the_same_name_needs_overwrite(hub, tiny, place, to, first, second, cause):
    options = {place: "out" if place == "output" else True, "token": ALICE, "skip_done": True}
    hubconv.convert("lab/tiny", to, **first, **options)
    hub.calls.clear()
    with failing(f"made with another {cause}.*--overwrite"):
        hubconv.convert("lab/tiny", to, **second, **options)
    assert not hub.matching("^(POST|PUT)")
    (output,) = hubconv.convert("lab/tiny", to, **second, **options, overwrite=True).outputs
    assert output.outcome == "updated"
    assert output.files[0].path in output.replaced


@pytest.mark.parametrize("place", [["--push"], ["-o", "out", "--overwrite"]], ids=["repo", "folder"])
def test_dry_runs_and_results_list_all_that_gives_way(hub, upstream, place):
    def files():
        return contents("out") or dict(hub.repos["alice/model-FP8"].files)

    assert "updated" not in report(*place, "--max-shard-size", "9kB")
    before = files()
    upstream.update(contents(llama_folder("newer", seed=4)))
    plan = report(*place, "--dry-run")
    assert files() == before
    result = report(*place)
    gone = before.keys() - files().keys()
    assert len(gone) > 2
    for text, verbs in ((plan, ("Would delete", "Would replace")), (result, ("Deleted", "Replaced"))):
        assert "updated" in text
        assert {line.split()[-1] for line in text.splitlines() if verbs[0] in line} == gone
        assert f"{verbs[1]} config.json" in text


def test_overwrite_lists_the_owners_files_too(hub, upstream):
    hub.add("alice/model-FP8", {"README.md": b"Mine", "model-00001-of-00002.safetensors": b"x", "a.txt": b""})
    output = push("lab/model", "fp8", overwrite=True)
    assert (output.replaced, output.deleted) == (["README.md"], ["model-00001-of-00002.safetensors"])


def test_a_model_with_a_lora_has_its_own_repo_files_and_folder(hub, tiny):
    push()
    plain = dict(hub.repos["alice/tiny-GGUF"].files)
    merged = push(lora="alice/chat")
    assert (merged.url, merged.files[0].path) == (f"{hub.url}/alice/tiny-chat-GGUF", "tiny-chat-Q4_K_M.gguf")
    assert hub.repos["alice/tiny-GGUF"].files == plain
    card = ModelCard(hub.repos["alice/tiny-chat-GGUF"].files["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == (["lab/tiny", "alice/chat"], "merge")
    hubconv.convert("lab/tiny", "gguf", lora="alice/chat")
    assert fields_of("tiny-chat-GGUF/tiny-chat-Q8_0.gguf")["general.name"] == "tiny-chat"


def test_a_merge_that_is_sent_to_the_plain_models_repo_leaves_its_file_and_relation(hub, tiny):
    push()
    push(lora="alice/chat", repo="tiny-GGUF")
    files = hub.repos["alice/tiny-GGUF"].files
    assert {"tiny-Q4_K_M.gguf", "tiny-chat-Q4_K_M.gguf"} < files.keys()
    assert ModelCard(files["README.md"].decode()).data.base_model_relation == "quantized"


@pytest.mark.parametrize("flag", ["private", "gated"])
def test_a_repeated_push_does_not_pass_a_public_repo_off_as_restricted(hub, upstream, flag):
    assert push("lab/model", "fp8").visibility == "public"
    with failing(f"is public, not {flag}.*/alice/model-FP8/settings"):
        push("lab/model", "fp8", **{flag: True})
    setattr(hub.repos["alice/model-FP8"], flag, True)
    again = push("lab/model", "fp8", **{flag: True})
    assert (again.status, again.visibility) == ("up to date", flag)


def test_every_report_states_the_visibility(hub, upstream):
    link = f"{hub.url}/alice/model-FP8 (private)"
    assert f"Would publish to {link}" in report("--push", "--private", "--dry-run")
    assert f"Published to {link}" in report("--push", "--private")
    assert f"Already up to date: {link}" in report("--push")
    assert "/discussions/1 (public)" in report("--pr")


def test_two_lone_files_that_share_a_receipt_both_stay_in_it():
    save("source.safetensors", blocks())
    hubconv.convert("source.safetensors", "fp16", output="x.safetensors")
    hubconv.convert("source.safetensors", "gguf", arch="flux", output="x.gguf")
    assert len(json.loads(Path("x.hubconv.json").read_text())["outputs"]) == 2
    assert all(hubconv.verify(name, "source.safetensors").ok for name in ("x.safetensors", "x.gguf"))


def test_the_lock_holds_when_the_folder_appears_during_a_run():
    llama_folder("source")
    with Staging(Path("out").absolute()):
        Path("out").mkdir()
        with failing("Another hubconv is writing"):
            hubconv.convert("source", "fp8", output="out")


def test_a_file_that_appears_during_a_run_is_not_replaced():
    with failing(r"did not write model\.safetensors"):
        hubconv.convert(
            llama_folder("source"),
            "fp8",
            output="out",
            progress=lambda _: write("out/model.safetensors", "x"),
        )
    assert contents("out") == {"model.safetensors": b"x"}
