"""`--fit`: sizes, the quality for them, names, and what it does without sensitivities."""

import json
import re
from pathlib import Path

import pytest
import torch

import hubconv
from hubconv import UsageError
from hubconv.batch.jobs_file import read_jobs
from hubconv.batch.running import run_batch
from hubconv.cli.reports import conversion_report
from hubconv_core.source.gguf_names import type_in
from tests.hub import ALICE
from tests.support import mlx_models, vision_models
from tests.support.cards import commands_in, first_table
from tests.support.files import failing, ltx2, refused, save, write
from tests.support.gguf_models import imatrix_for
from tests.support.language_models import CASES, WIDE, error_in_llama_cpp
from tests.support.llama_cpp import run, save_model, save_tokenizer, tensors_of, types_of
from tests.support.measuring import SHORT_CONTEXT, measured, short_text, stages_of

pytestmark = pytest.mark.usefixtures("_library_in_this_process")


@pytest.fixture
def model():
    """Its second block hardly matters, which no rule could know from the tensors' names or values."""
    model = save_model("source", "llama", **WIDE, **SHORT_CONTEXT, initializer_range=0.05)
    with torch.no_grad():
        model.model.layers[1].input_layernorm.weight.mul_(0.02)
        model.model.layers[1].post_attention_layernorm.weight.mul_(0.02)
    model.save_pretrained("source")
    return model


def fitted(to="gguf", source="source", **options):
    if "imatrix" not in options:
        options["text"] = short_text()
    return hubconv.convert(source, to, **{"output": "out", **options}).outputs


def main_file(output):
    return output.path / next(file.path for file in output.files if file.part)


@pytest.mark.parametrize("imatrix", ["auto", "none"])
@pytest.mark.parametrize("to", ["gguf", "mlx"])
def test_each_size_is_met_within_a_hundredth_and_verifies(model, to, imatrix):
    sizes = {"600KB": 600_000, "0.7MB": 700_000, "800KiB": 819_200, "1000000B": 1_000_000}
    outputs = fitted(to, fit=" 600kb,0.70 MB\n800KiB,1000000", imatrix=imatrix)
    assert [output.fit for output in outputs] == list(sizes)
    for output in outputs:
        assert 0.99 * sizes[output.fit] <= main_file(output).stat().st_size <= sizes[output.fit]
        assert any("standard mixes" in note for note in output.notes) == (imatrix == "none")
    for folder in {output.path for output in outputs}:
        assert hubconv.verify(folder, "source").problems == []


def test_bits_for_each_weight_count_the_tensors(model):
    (output,) = fitted(fit="4.5 BPW")
    tensors = tensors_of(main_file(output)).values()
    assert (
        4.455 <= 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors) <= 4.5
    )


def test_llama_cpp_finds_it_better_than_llama_quantizes_file_of_that_size(model):
    measured()
    hubconv.convert("source", "gguf:f32", output="wide.gguf")
    run("llama-quantize", "--imatrix", "imatrix.gguf", "wide.gguf", "theirs.gguf", "Q3_K_M")
    (output,) = fitted(fit=f"{Path('theirs.gguf').stat().st_size}B", imatrix="imatrix.gguf")
    assert error_in_llama_cpp(main_file(output), model) < 0.6 * error_in_llama_cpp("theirs.gguf", model)
    assert output.types.items() <= types_of(main_file(output)).items()
    assert output.types["blk.1.ffn_up.weight"].startswith("IQ2")


def test_mlx_loads_the_choice_and_finds_it_better_than_one_width(model):
    (plain,) = hubconv.convert("source", "mlx:4bit", imatrix=measured().path, output="plain").outputs
    (output,) = fitted("mlx", fit=f"{plain.weight_bytes}B", imatrix="imatrix.gguf")
    expected = mlx_models.logits_in_transformers(model)
    ours, theirs = (
        mlx_models.distance(mlx_models.logits_in_mlx(each), expected) for each in ("out", "plain")
    )
    assert ours < 0.7 * theirs
    bits = mlx_models.bits_by_layer("out")
    assert bits == {name.removesuffix(".weight"): int(kind[0]) for name, kind in output.types.items()}
    assert bits["model.layers.1.mlp.up_proj"] < 4 < bits["lm_head"]


@pytest.mark.parametrize(
    "case", ["llama, tied, with biases", "mixtral", "deepseek_v3", "gemma3", "qwen3_5_moe"]
)
def test_other_kinds_of_model_compute_rightly_in_llama_cpp(case):
    model_type, settings = CASES[case]
    model = save_model("source", model_type, **settings)
    (widest,) = hubconv.convert("source", "gguf:q8_0", output="widest").outputs
    size = int(main_file(widest).stat().st_size * 0.95)
    (output,) = fitted(fit=f"{size}B")
    assert 0.99 * size <= main_file(output).stat().st_size <= size
    assert error_in_llama_cpp(main_file(output), model) < 0.2


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3_text", "deepseek_v3", "gpt_oss"])
def test_other_kinds_of_model_compute_rightly_in_mlx(model_type):
    model = mlx_models.build(model_type, vocab_size=608)
    model.save_pretrained("source")
    save_tokenizer("source")
    (output,) = fitted("mlx", fit="7.5bpw")
    assert len(set(output.types.values())) > 2
    found = mlx_models.logits_in_mlx("out")
    assert mlx_models.distance(found, mlx_models.logits_in_transformers(model)) < 0.15


@pytest.mark.parametrize("imatrix", ["auto", "none"])
@pytest.mark.parametrize(("to", "size"), [("gguf", "10KB"), ("gguf", "1bpw"), ("mlx", "10KB")])
def test_a_size_out_of_reach_is_refused_with_the_smallest_that_works(model, to, size, imatrix):
    states = []
    with failing(f"cannot be as small as {size}") as caught:
        fitted(to, fit=size, imatrix=imatrix, progress=states.append)
    assert states == []
    smallest, unit = re.search(r"can be is ([\d.]+)(\w+)", str(caught.value)).groups()
    assert fitted(to, fit=smallest + unit, imatrix=imatrix)[0].status == "converted"
    with failing("cannot be as small"):
        fitted(to, fit=f"{float(smallest) * 0.99:.2f}{unit}", imatrix=imatrix, output="other")


def test_with_room_for_8_bits_nothing_is_measured(model):
    stages, (output,) = stages_of("source", "gguf", fit="12GB")
    assert (stages, set(output.types.values())) == (["converting"], {"Q8_0"})
    assert "more bits would gain nothing" in output.notes[0]


def test_a_size_with_room_for_8_bits_is_the_same_output_beside_a_measured_one(model):
    fitted("mlx", fit="12GB", output="out/mlx-12GB")
    outputs = fitted("mlx", fit="12GB,5bpw", skip_done=True)
    assert [output.status for output in outputs] == ["up to date", "converted"]


def test_a_vision_models_mmproj_comes_on_top():
    vision_models.save_model("source", vision_models.CASES["smolvlm"])
    (output,) = fitted(fit="7bpw")
    assert output.projector_bytes > 0
    assert any("Those beside it add" in note for note in output.notes)
    refused("only a companion", to="gguf", fit="1MB", component="mmproj", output="other")


def test_keep_and_tensor_type_hold_and_the_rest_makes_room(model):
    (output,) = fitted(fit="0.9MB", keep="blk.1.attn_k.*", tensor_type="blk.1.ffn_up.*=q8_0")
    types = types_of(main_file(output))
    assert (types["blk.1.attn_k.weight"], types["blk.1.ffn_up.weight"]) == ("F32", "Q8_0")
    assert 891_000 <= main_file(output).stat().st_size <= 900_000


def test_shards_count_together(model):
    (output,) = fitted(fit="0.8MB", max_shard_size="300KB")
    shards = [path.stat().st_size for path in Path("out").glob("*-of-*.gguf")]
    assert len(shards) > 2
    assert 792_000 <= sum(shards) <= 800_000
    assert error_in_llama_cpp(main_file(output), model) < 0.2


def test_a_plain_imatrix_or_no_torch_moves_between_the_standard_mixes(model, monkeypatch):
    hubconv.convert("source", "gguf:f16", output="wide.gguf")
    (plain,) = fitted(source="wide.gguf", fit="3bpw", imatrix=imatrix_for("wide.gguf", "plain.gguf"))
    assert re.search("standard mixes: gguf:iq2.* and gguf:", " ".join(plain.notes))
    monkeypatch.setattr("hubconv.measuring.subject.find_spec", lambda _: None)
    (output,) = hubconv.convert("source", "gguf", fit="5bpw", output="bare").outputs
    assert re.search(r"standard mixes.*Nothing was measured.*\[measure\]", " ".join(output.notes))
    refused("needs the measure extra", to="gguf:q4_0", imatrix="auto", output="other")


def test_a_denoiser_moves_between_the_standard_mixes():
    save("source.safetensors", ltx2(width=256))
    (output,) = hubconv.convert("source.safetensors", "gguf", fit="6bpw", output="out").outputs
    assert len(set(output.types.values())) > 1
    assert float(output._record.hints.bits_per_weight) <= 6
    assert "standard mixes" in " ".join(output.notes)
    assert hubconv.verify("out", "source.safetensors").problems == []


def test_a_dry_run_shows_the_choice_once_there_is_a_measurement(model):
    stages, (guess,) = stages_of("source", "gguf", fit="0.7MB", text=short_text(), dry_run=True)
    assert stages == []
    assert "A dry run measures nothing" in guess.notes[-1]
    measured()
    plan = hubconv.convert("source", "gguf", fit="0.7MB", text=short_text(), dry_run=True)
    (output,) = fitted(fit="0.7MB")
    assert plan.outputs[0].types == output.types != guess.types
    assert [file.bytes for file in plan.outputs[0].files] == [file.bytes for file in output.files]
    assert re.search(r"blk\.\*\.ffn_up\.weight +1 x \w+, 1 x IQ2", "\n".join(conversion_report(plan)))


def test_names_end_in_a_type_and_the_cards_command_makes_the_same_files(model, hub):
    hub.add("lab/model", Path("source"))
    hubconv.convert(
        "lab/model", "gguf,q8_0,mlx", fit="4.8bpw,4.9bpw", text=short_text(), push=True, token=ALICE
    )
    assert {"alice/model-MLX-4.8bpw", "alice/model-MLX-4.9bpw"} < hub.repos.keys()
    files = hub.repos["alice/model-GGUF"].files
    names = ["model-Q8_0.gguf", "model-fit4.9bpw-Q4_K_M.gguf", "model-fit4.8bpw-Q4_K_S.gguf"]
    assert [type_in(name) for name in names if name in files] == ["Q8_0", "Q4_K_M", "Q4_K_S"]
    card = files["README.md"].decode()
    assert [row["Format"] for row in first_table(card)][1:3] == ["gguf in 4.9bpw", "gguf in 4.8bpw"]
    assert ["ollama", "run", f"hf.co/alice/model-GGUF:{names[1]}"] in commands_in(card)
    imatrix = re.search(r"--to gguf --fit 4.8bpw,4.9bpw --for llama.cpp --imatrix (\S+)", card)[1]
    fitted(source="lab/model", fit="4.9bpw", imatrix=imatrix)
    assert Path("out", names[1]).read_bytes() == files[names[1]]


def test_a_jobs_file_fits_and_evaluates_and_a_rerun_skips_it(model):
    job = {
        "source": "source",
        "to": "gguf",
        "fit": ["0.7MB", "0.9MB"],
        "evaluate": True,
        "text": str(short_text()),
    }
    write("jobs.yaml", json.dumps({"jobs": [job]}))
    for status in ("converted", "up to date"):
        (done,) = run_batch(read_jobs("jobs.yaml"), None, None, print).jobs
        assert [output.status for output in done.outputs] == [status] * 2, done.error
        assert done.outputs[0].evaluation.kl > done.outputs[1].evaluation.kl


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("without a type. Use --to gguf", {"to": "gguf:q4_k_m", "fit": "1MB"}),
        ("--fit is for MLX, GGUF", {"to": "fp8", "fit": "1MB"}),
        ("with its unit", {"to": "gguf", "fit": "12"}),
        ("with its unit", {"to": "gguf", "fit": "4,5bpw"}),
        ("Several sizes do not fit in one file", {"to": "gguf", "fit": "1MB,2MB", "output": "one.gguf"}),
    ],
)
def test_an_unclear_request_is_refused(message, options):
    refused(message, kind=UsageError, **options)
