"""`--evaluate`, judged by the loaders that run the written files."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

import hubconv
from hubconv.cli.reports import conversion_report
from tests.hub import ALICE
from tests.support.cards import first_table
from tests.support.files import ltx2, refused, save
from tests.support.language_models import CASES
from tests.support.llama_cpp import run, save_model
from tests.support.measuring import CHUNK, SHORT_CONTEXT, chunks_of, measured, short_text, stages_of

pytestmark = pytest.mark.usefixtures("_library_in_this_process")


@pytest.fixture
def model():
    return save_model("source", "llama", **SHORT_CONTEXT)


def evaluated(to, source="source", **options):
    return hubconv.convert(
        source, to, **{"evaluate": True, "text": short_text(), "output": "out", **options}
    ).outputs


def chunks():
    return chunks_of(AutoTokenizer.from_pretrained("source").encode(short_text().read_text()))


@torch.no_grad()
def assert_figures(evaluation, model, logits):
    expected, found = (each[:, CHUNK // 2 : -1].log_softmax(-1) for each in (model(chunks()).logits, logits))
    assert evaluation.tokens == expected.shape[0] * expected.shape[1]
    assert evaluation.kl == pytest.approx(
        (expected.exp() * (expected - found)).sum(-1).mean().item(), rel=0.02
    )
    agreement = (expected.argmax(-1) == found.argmax(-1)).float().mean().item()
    assert evaluation.top_token_agreement == pytest.approx(agreement, abs=0.006)


@pytest.mark.parametrize(("case", "to"), [("llama", "w4a16"), ("llama", "nvfp4"), ("qwen3_moe", "w4a16")])
def test_the_figures_are_those_of_transformers_for_the_written_folder(case, to):
    model_type, settings = CASES[case]
    model = save_model("source", model_type, **settings | SHORT_CONTEXT | {"moe_intermediate_size": 64})
    (output,) = evaluated(to)
    loaded = AutoModelForCausalLM.from_pretrained("out")
    with torch.no_grad():
        # compressed-tensors expands the weights at the first pass.
        loaded(chunks()[:1])
        assert_figures(output.evaluation, model, torch.nn.Module.float(loaded)(chunks()).logits)


def test_the_figures_are_those_of_mlx(model):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    (output,) = evaluated("mlx:4bit")
    loaded, _ = load_model(Path("out"))
    loaded.set_dtype(mx.float32)
    assert_figures(output.evaluation, model, torch.tensor(np.array(loaded(mx.array(chunks().numpy())))))


@pytest.mark.parametrize("case", ["llama", "gemma2"])
def test_the_figures_are_those_of_llama_perplexity(case):
    model_type, settings = CASES[case]
    save_model("source", model_type, **settings | SHORT_CONTEXT)
    hubconv.convert("source", "gguf:f32", output="wide.gguf")
    (output,) = evaluated("gguf:q4_0", output="small.gguf")
    common = ("-c", CHUNK, "-b", CHUNK, "-t", 1, "--kl-divergence-base", "logits")
    run("llama-perplexity", "-m", "wide.gguf", "-f", "text.txt", *common)
    printed = run("llama-perplexity", "-m", "small.gguf", "--kl-divergence", *common).stdout
    assert output.evaluation.kl == pytest.approx(
        float(re.search(r"Mean +KLD: +([\d.]+)", printed)[1]), rel=0.05
    )
    agreement = float(re.search(r"Same top p: +([\d.]+)", printed)[1]) / 100
    assert output.evaluation.top_token_agreement == pytest.approx(agreement, abs=0.04)


@pytest.mark.parametrize(
    ("case", "to", "options"),
    [
        ("gemma3", "gguf:f32", {"max_shard_size": "100KB"}),
        ("gemma3", "fp32", {"loader": "mlx"}),
        ("mixtral", "fp32", {"max_shard_size": "100KB"}),
        ("llama", "fp32", {"output": "one.safetensors"}),
    ],
)
def test_an_exact_output_differs_in_nothing(case, to, options):
    model_type, settings = CASES[case]
    save_model("source", model_type, **settings)
    (output,) = evaluated(to, **options)
    assert output.evaluation.kl < 1e-5
    assert output.evaluation.top_token_agreement == 1


def test_the_result_the_receipt_and_the_card_lead_with_kl(model):
    result = hubconv.convert("source", "gguf:q8_0,q5_0,q4_0", evaluate=True, output="out")
    found = [output.evaluation for output in result.outputs]
    assert found[0].kl < found[1].kl < found[2].kl
    receipt = json.loads(Path("out/hubconv.json").read_text())
    assert [output["evaluation"]["kl"] for output in receipt["outputs"]] == [each.kl for each in found]
    assert re.search(
        rf"KL {found[2].kl:.3g}, same top token .*%, weight error", "\n".join(conversion_report(result))
    )
    card = Path("out/README.md").read_text()
    rows = first_table(card)
    assert list(rows[0])[-4:-1] == ["KL", "Same top token", "Weight error"]
    assert [float(row["KL"]) for row in rows] == pytest.approx([each.kl for each in found], rel=0.01)
    assert "![KL against size]" in card and "tokens of hubconv's evaluation text" in card
    assert Image.open("out/hubconv-error.png").size == (880, 500)


def test_it_never_evaluates_on_the_text_that_was_measured_on(model):
    (auto,) = evaluated("gguf:q4_0", imatrix="auto")
    (given,) = evaluated("gguf:q4_0", imatrix=measured().path, output="given")
    assert auto.evaluation == given.evaluation
    assert auto.evaluation.text is None
    assert "was measured on that text" in given.notes[-1]


def test_evaluating_a_published_output_adds_its_figures_once(model, hub):
    hub.add("lab/model", Path("source"))
    options = {"push": True, "token": ALICE}
    hubconv.convert("lab/model", "int8", **options)
    options |= {"evaluate": True, "text": short_text()}
    _, (output,) = stages_of("lab/model", "int8", **options)
    assert f"KL {output.evaluation.kl:.3g}" in hub.repos["alice/model-INT8"].files["README.md"].decode()
    stages, (again,) = stages_of("lab/model", "int8", **options)
    assert (stages, again.status, again.evaluation) == ([], "up to date", output.evaluation)


def test_what_cannot_be_run_is_refused_or_left_out(model):
    save("denoiser.safetensors", ltx2())
    refused("only language models", "denoiser.safetensors", evaluate=True)
    refused("cannot be run a layer at a time.*Leave --evaluate out", to="png", evaluate=True)
    picture, other = evaluated("png,int8")
    assert picture.evaluation is None and "was not evaluated" in picture.notes[-1]
    assert other.evaluation.kl > 0
