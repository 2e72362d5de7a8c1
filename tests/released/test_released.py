"""What the released version wrote still opens, what it offered is still there, and its bytes repeat."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hubconv
from hubconv.batch.jobs_file import read_jobs
from hubconv_core.tables.targets import TARGETS
from tests.hub import ALICE
from tests.released import golden, sources, surface
from tests.released.sources import FROZEN
from tests.support.denoisers import all_cases
from tests.support.files import contents, failing, load_all, relative_error
from tests.support.space import running_space
from tests.support.transformers_models import output_of

RECEIPTS = sorted(path.relative_to(FROZEN).as_posix() for path in FROZEN.rglob("*hubconv.json"))


@pytest.fixture
def released(hub):
    """The disk and the Hub as the release left them, after it had run the frozen jobs file."""
    for name in ("small", "small-dit", "unknown"):
        sources.add_to_hub(hub, name)
    for repo in FROZEN.glob("published/*/*"):
        hub.add(f"{repo.parent.name}/{repo.name}", repo)
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("case", "hashes"), golden.expected().items(), ids=golden.expected())
def test_golden_hashes(case, hashes):
    found = golden.hashes_of(case)
    assert found == hashes, f"The weights now hash to {found}. See tests/released/README.md."


def test_every_target_has_a_golden_hash():
    assert {case.split()[2] for case in golden.expected()} >= TARGETS.keys()


@pytest.mark.slow
def test_nothing_public_is_gone_or_changed(hub, tmp_path):
    with running_space(hub, tmp_path) as space:
        today = set(surface.everything(space.url))
    assert [line for line in (FROZEN / "surface.txt").read_text().splitlines() if line not in today] == []


@pytest.mark.parametrize("receipt", [path for path in RECEIPTS if "family" not in path])
def test_outputs_verify_and_can_be_pushed(hub, released, receipt):
    output = receipt.replace(".hubconv.json", ".safetensors").removesuffix("/hubconv.json")
    result = hubconv.verify(output, "small" if output.endswith(("local", "GGUF")) else None)
    assert (result.problems, result.compared) == ([], True)
    pushed = hubconv.push(output, repo="copy", token=ALICE).outputs
    assert all(file.path in hub.repos["alice/copy"].files for each in pushed for file in each.files)


@pytest.mark.parametrize("family", ["flux-2", "krea-2"])
def test_a_gguf_that_kept_the_sources_names_still_verifies(family):
    case = next(each for each in all_cases().values() if each.family == family)
    case.random_model().save_pretrained("folder")
    source = hubconv.convert("folder", "comfy", output="source.safetensors").outputs[0].files[0].path
    # Without a table of names, the release wrote what the generic rules still write.
    hubconv.convert(source, "gguf:f32", loader="diffusers", family="generic", output="out")
    receipt = json.loads(Path("out/hubconv.json").read_text())
    (record,) = receipt["outputs"]
    record["options"] = {}
    record["hints"]["family"] = {"flux-2": "Flux 2", "krea-2": "unknown model"}[family]
    Path("out/hubconv.json").write_text(json.dumps(receipt))
    assert hubconv.verify("out", source).problems == []


def test_the_jobs_file_finds_all_its_work_done(hub, released):
    before = contents("outputs")
    for request in read_jobs("jobs.yaml"):
        # The release's fp8 of a text generator was what this option now gives.
        weights_only = "fp8" in request.to and "dit" not in request.source and not request.calibration
        options = vars(request) | {"weights_only": weights_only}
        result = hubconv.convert(**options, skip_done=True, token=ALICE)
        assert {output.status for output in result.outputs} == {"up to date"}, request.as_command()
    assert contents("outputs") == before
    assert not hub.matching("/commit/")
    assert max(call.sent for call in hub.matching("GET /cdn/")) < 2000, "Only headers are read."


def test_fp8_without_input_scaling_is_renewed_with_the_same_weights(hub, released):
    folder = Path("outputs/transformers/fp8")
    before = contents(folder)
    with failing("without input scaling, which now takes --weights-only.*--overwrite"):
        hubconv.convert("lab/small", "fp8", output=folder, skip_done=True)
    assert contents(folder) == before
    weights = (folder / "model.safetensors").read_bytes()
    hubconv.convert("lab/small", "fp8", output=folder, overwrite=True)
    assert (folder / "model.safetensors").read_bytes() == weights
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert settings["config_groups"]["group_0"]["input_activations"]["dynamic"] is True
    assert hubconv.convert("lab/small", "fp8", push=True, token=ALICE).outputs[0].updated


def test_a_receipt_that_names_a_built_in_family_still_matches(released):
    options = {"family": "llm", "output": "out", "weights_only": True}
    shutil.copytree("outputs/transformers/fp8", "out")
    shutil.copy("receipts/fp8-with-the-llm-family.json", "out/hubconv.json")
    (output,) = hubconv.convert("lab/small", "fp8", skip_done=True, **options).outputs
    assert output.status == "up to date"


def test_a_new_type_joins_a_released_folder(released):
    hubconv.convert("lab/small", "gguf:q5_0", output="outputs/llama-cpp")
    result = hubconv.verify("outputs/llama-cpp")
    assert (result.problems, result.files) == ([], 3)


def test_the_picture_is_a_source(released):
    hubconv.convert("outputs/png", "fp32", output="out")
    found = load_all("out")
    expected = load_all("unknown")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name].float(), expected[name].float()) for name in expected)


def test_the_family_file_gives_the_same_weights(released):
    hubconv.convert("unknown", "comfy", family="family.toml", output="out")
    name = "blocks_comfy.safetensors"
    assert contents("out")[name] == contents("outputs/family")[name]


def test_the_checkpoint_and_the_calibration_give_the_same_logits(released):
    expected = load_file("checkpoint-logits.safetensors")["logits"]
    hubconv.calibrate(
        "small",
        restore_from="calibration.safetensors",
        model_dtype="Float",
        quantized_torch_ckpt_save_path="again.pt",
    )
    for checkpoint in ("checkpoint.pt", "again.pt"):
        assert relative_error(output_of(hubconv.load_quantized(checkpoint))[:, -1], expected) < 0.001
