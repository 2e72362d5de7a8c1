"""Real models of each kind do their job through their card's snippets, as the original does."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.files import cli, relative_error, snippets

pytestmark = pytest.mark.network


def run_card(card, folder, monkeypatch, capsys):
    """Runs the card's code as written, in that folder. Gives its variables and what it printed."""
    monkeypatch.chdir(folder)
    scope = {}
    capsys.readouterr()
    with torch.no_grad():
        for code in snippets(card):
            exec(code, scope)
    return scope, capsys.readouterr().out


@pytest.mark.parametrize(
    ("repo", "target", "result", "limit"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "fp8", "embeddings", 0.1),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "int8", "scores", 0.05),
        ("google/flan-t5-small", "int8", None, None),
        ("openai/whisper-tiny", "fp8", None, None),
        ("facebook/dinov2-small", "fp8", "features", 0.3),
        ("facebook/wav2vec2-base-960h", "int8", None, None),
    ],
)
def test_the_cards_snippets_do_the_job(repo, target, result, limit, real_environment, monkeypatch, capsys):
    done = cli(
        "convert", repo, "--to", f"{target},fp16,safetensors", "-o", "out", "--json", env=real_environment
    )
    assert done.returncode == 0, done.stderr
    small, half, original = (Path(output["path"]) for output in json.loads(done.stdout)["outputs"])
    assert (small / "model.safetensors").stat().st_size < (half / "model.safetensors").stat().st_size
    card = (small / "README.md").read_text()
    assert ("library_name: sentence-transformers" in card) == ("MiniLM" in repo)
    found, printed = run_card(card, small, monkeypatch, capsys)
    expected, printed_by_original = run_card(card, original, monkeypatch, capsys)
    assert printed == printed_by_original
    if result:
        assert 0 < relative_error(torch.as_tensor(found[result]), torch.as_tensor(expected[result])) < limit
    else:
        assert printed
