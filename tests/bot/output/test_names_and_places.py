"""Where the targets for servers and Macs go, under any spelling, and what their receipts say."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import hubconv
from hubconv.batch.jobs_file import read_jobs
from hubconv.batch.overlaps import Footprint
from hubconv.cli import action, app
from tests.hub import ALICE
from tests.released import sources
from tests.support.files import contents, failing, refused, write

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture
def small(hub):
    sources.add_to_hub(hub, "small")
    return "lab/small"


def options_in(folder):
    return json.loads(Path(folder, "hubconv.json").read_text())["outputs"][0]["options"]


def test_a_guessed_name_gives_the_same_files_as_the_usual_one():
    sources.build("small")
    hubconv.convert("small", "INT4", loader="mlx-lm", output="guessed")
    hubconv.convert("small", "mlx:4bit", output="usual")
    assert contents("guessed") == contents("usual")


def test_each_mlx_width_has_a_folder_and_lm_studio_takes_both_formats():
    sources.build("small")
    outputs = hubconv.convert("small", "q8_0,f16,mlx:4bit,8bit", loader="lmstudio").outputs
    assert [(output.loader, output.path.name) for output in outputs] == [
        ("llama.cpp", "small-GGUF"),
        ("llama.cpp", "small-GGUF"),
        ("mlx", "small-MLX-4bit"),
        ("mlx", "small-MLX-8bit"),
    ]
    hubconv.convert("small", "mlx:4bit,8bit", output="out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["mlx-4bit", "mlx-8bit"]
    assert not [path for path in Path().rglob("*") if ":" in path.name]


def test_each_width_and_loader_has_its_own_repo_or_folder_on_the_hub(hub, small):
    hubconv.convert(small, "mlx:4bit,8bit", push=True, token=ALICE)
    assert hubconv.verify("alice/small-MLX-4bit").ok
    assert hubconv.push(hubconv.convert(small, "mlx:8bit").outputs[0].path, token=ALICE).outputs[
        0
    ].status == ("up to date")
    paths = []
    for to, loader in [("mlx:4bit,8bit", None), ("fp8", None), ("fp8", "vllm")]:
        outputs = hubconv.convert(small, to, loader=loader, pr=True, token=ALICE).outputs
        paths += [file.path for output in outputs for file in output.files if file.part]
    assert paths == [f"{name}/model.safetensors" for name in ("mlx-4bit", "mlx-8bit", "fp8", "fp8-vllm")]


@pytest.mark.parametrize(
    ("to", "loader", "advice"),
    [
        ("bf16", "ollama", "nearest that it reads is --to gguf:bf16"),
        ("w4a16", "mlx", "nearest that it reads is --to mlx:4bit"),
        ("q4_k_m", "sglang", r"nearest that it reads is --to w4a16\. It works with --for llama.cpp\.$"),
        ("w4a8", None, "works with --for transformers and --to w4a16; --for vllm and --to w4a16; [^,]*$"),
    ],
)
def test_a_wrong_pair_names_the_nearest_that_works(to, loader, advice):
    refused(advice, sources.build("small"), to, loader=loader)


@pytest.mark.parametrize(
    ("to", "options"),
    [("w4a16", {"group_size": 32}), ("mlx", {"group_size": 32}), ("fp8", {"weights_only": True})],
)
def test_the_cards_command_repeats_an_option_and_only_then_the_receipt_has_it(small, to, options):
    hubconv.convert(small, to, output="out", **options)
    hubconv.convert(small, to, output="plain")
    assert options_in("out") == options_in("plain") | options
    assert not options_in("plain").keys() & {"group_size", "weights_only"}
    command = re.search(r"hubconv convert (.*)", Path("out/README.md").read_text())[1]
    parsed = (
        typer.main.get_command(app).commands["convert"].make_context("convert", shlex.split(command)).params
    )
    del parsed["as_json"], parsed["verbose"]
    hubconv.convert(**parsed | {"output": "again"})
    assert contents("again") == contents("out")
    assert hubconv.verify("out").problems == []


def test_a_released_fp8_is_up_to_date_only_as_weights_only(small):
    shutil.copytree(sources.FROZEN / "outputs/transformers/fp8", "out")
    (same,) = hubconv.convert(small, "fp8", weights_only=True, output="out", skip_done=True).outputs
    assert same.status == "up to date"
    with failing("already exists.*--overwrite"):
        hubconv.convert(small, "fp8", output="out", skip_done=True)


def test_a_released_fp8_on_the_hub_is_updated(hub, small):
    hub.add("alice/small-FP8", sources.FROZEN / "published/alice/small-FP8")
    (output,) = hubconv.convert(small, "fp8", push=True, token=ALICE).outputs
    assert output.outcome == "updated"
    config = json.loads(hub.repos["alice/small-FP8"].files["config.json"])
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"]
    with failing("made with another --weights-only"):
        hubconv.convert(small, "fp8", weights_only=True, push=True, token=ALICE)


def test_a_jobs_file_takes_guesses_and_two_widths_do_not_wait_for_each_other():
    jobs = "[{to: mlx, group-size: 32}, {to: 8bit, for: mlx}, {to: [Q4_K_M, f16]}, {to: q8_0}]"
    requests = read_jobs(write("jobs.yaml", f"defaults: {{source: lab/model}}\njobs: {jobs}"))
    assert [each.to for each in requests[:3]] == [("mlx:4bit",), ("mlx:8bit",), ("gguf:q4_k_m", "gguf:f16")]
    assert requests[0].group_size == 32
    four, eight, first_gguf, second_gguf = map(Footprint, requests)
    assert (eight.must_wait_for(four), second_gguf.must_wait_for(first_gguf)) == (False, True)


def test_the_action_takes_guesses_and_the_options(monkeypatch):
    inputs = {"SOURCE": sources.build("small"), "TO": "int4\nFP8_DYNAMIC", "FOR": "sglang", "OUTPUT": "out"}
    for name, value in (inputs | {"GROUP_SIZE": "32", "WEIGHTS_ONLY": "true"}).items():
        monkeypatch.setenv(f"INPUT_{name}", str(value))
    for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
        monkeypatch.setenv(name, name)
    monkeypatch.setattr(action, "prepare_process", lambda: None)
    assert action.main() == 0
    assert (options_in("out/w4a16")["group_size"], options_in("out/fp8")["weights_only"]) == (32, True)
    assert "| `w4a16` | vllm |" in Path("GITHUB_STEP_SUMMARY").read_text()
