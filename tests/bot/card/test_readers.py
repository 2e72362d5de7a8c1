"""A card names only the loaders that read its files."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import hubconv
from hubconv.card.render import CARD_NAME, pull_request_description, render_documents
from hubconv_core.loaders.snippets import Location
from hubconv_core.receipt.records import OutputRecord
from tests.support.cards import commands_in
from tests.support.files import llama_folder, write

FROZEN = Path(__file__).parents[2] / "released/frozen/outputs"


def record_in(folder, **hints):
    stored = json.loads((Path(folder) / "hubconv.json").read_text())["outputs"][0]
    return OutputRecord.model_validate_json(json.dumps(stored | {"hints": stored["hints"] | hints}))


def converted(target="fp8", **options):
    hubconv.convert(llama_folder("source", width=128), target, output="out", overwrite=True, **options)
    return record_in("out")


def card_of(record, location=None):
    return render_documents([record], location)[CARD_NAME].decode()


@pytest.mark.parametrize("loader", ["transformers", "vllm"])
def test_files_that_both_read_get_both_snippets(loader):
    card = card_of(converted(loader=loader), Location("acme/model-FP8"))
    assert commands_in(card) == [["vllm", "serve", "acme/model-FP8"]]
    assert "LlamaForCausalLM.from_pretrained" in card
    assert ModelCard(card).data.library_name == "transformers"


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("fp8", {}, "from Ada on"),
        ("fp8", {"weights_only": True}, "multiplied in 16 bits"),
        ("fp8-block", {}, "from Hopper on"),
        ("w8a8", {}, "multiply in INT8"),
        ("w4a16", {}, "multiplied in 16 bits"),
        ("nvfp4", {}, "multiplied in 16 bits"),
    ],
)
def test_the_card_says_which_gpus_gain(target, options, words):
    assert words in card_of(converted(target, loader="vllm", **options))


def test_a_folder_of_a_repo_is_downloaded_first_whatever_its_name():
    folder = "--x; $(rm) [a]"
    record = converted(loader="vllm").model_copy(update={"folder": folder})
    description = pull_request_description([record], Location("acme/model"))
    assert commands_in(description) == [
        ["hf", "download", "acme/model", "--include=--x; $(rm) [[]a]/*", "--local-dir", "."],
        ["vllm", "serve", f"./{folder}"],
    ]
    assert "--revision refs/pr/" in description


@pytest.mark.parametrize("folder", ["transformers/fp8", "transformers/nvfp4", "modelopt"])
def test_an_output_of_the_released_version_claims_no_server(folder):
    assert not re.search("vllm|sglang", card_of(record_in(FROZEN / folder)), re.IGNORECASE)


def test_a_receipt_cannot_put_other_text_on_the_card():
    converted()
    card = card_of(record_in("out", also_read_by="<script>,llama.cpp,transformers"))
    assert "reads the same files" not in card and "<script>" not in card


def test_the_sources_tags_for_other_loaders_stay_behind():
    tags = ["chat", "vllm", "mlx", "Ollama", "sentence-transformers"]
    write(llama_folder("source") / "README.md", f"---\ntags: {tags}\n---\n")
    hubconv.convert("source", "fp8", output="out")
    assert set(ModelCard.load("out/README.md").data.tags) & set(tags) == {
        "chat",
        "vllm",
        "sentence-transformers",
    }


def test_an_architecture_that_was_not_seen_to_run_is_called_so():
    converted(loader="vllm")
    assert "does not list this architecture" in card_of(record_in("out", **{"class": "HeliumForCausalLM"}))
    assert "Check its answers" in card_of(record_in("out", **{"class": "ChatGLMModel"}))
    assert "architecture" not in card_of(record_in("out"))
