"""An output counts as up to date by its content and its plan, never by names or file times."""

import json
import os
import shutil
from pathlib import Path

import pytest

import hubconv
from hubconv_core.models.family import Family
from hubconv_core.schemes.fp8 import RowScaledFp8
from tests.hub import ALICE
from tests.released import sources
from tests.support.files import cli, contents, failing, llama_folder, llama_lora, load_all, randn, save, write
from tests.support.llama_cpp import save_model

WEIGHTS = "model.safetensors"
pytestmark = pytest.mark.usefixtures("scratch")


def push(source="lab/model", to="fp8", **options):
    return hubconv.convert(source, to, push=True, token=ALICE, **options).outputs[0]


def rerun(source, to="fp8", **options):
    return hubconv.convert(source, to, output="out", skip_done=True, **options).outputs[0]


def weights_of(source, **options):
    shutil.rmtree("fresh", ignore_errors=True)
    hubconv.convert(source, "fp8", output="fresh", **options)
    return contents("fresh")[WEIGHTS]


def backdated(folder):
    for path in Path(folder).iterdir():
        os.utime(path, (1, 1))
    return folder


def test_two_runs_with_one_name_each_publish_their_own_weights(hub):
    runs = [llama_folder(f"run{number}/final", seed=number * 10) for number in (1, 2)]
    push(runs[0], output="out", repo="one")
    with failing("already exists, and holds fp8 weights of final"):
        push(runs[1], output="out", repo="two")
    assert "alice/two" not in hub.repos
    push(runs[1], output="out", repo="two", overwrite=True)
    assert [hub.repos[f"alice/{name}"].files[WEIGHTS] for name in ("one", "two")] == [*map(weights_of, runs)]


@pytest.mark.parametrize("source", ["source", "lab/model"])
def test_two_loras_with_one_name_are_told_apart(hub, upstream, source):
    cats = llama_lora("cats/checkpoint-500", seed=1)
    dogs = llama_lora("dogs/checkpoint-500", seed=5)
    first = push(source, lora=cats, output="out")
    assert push(source, lora=cats, output="out").status == "up to date"
    for options in ({"output": "out", "repo": "dogs"}, {}):
        with failing("made with another checkpoint-500"):
            push(source, lora=dogs, **options)
    push(source, lora=dogs, output="out", repo="dogs", overwrite=True)
    assert hub.repos["alice/dogs"].files[WEIGHTS] == weights_of(source, lora=dogs)
    assert hub.repos[first.url.removeprefix(f"{hub.url}/")].files[WEIGHTS] == weights_of(source, lora=cats)


def test_a_batch_of_two_such_loras_does_not_pass_one_off_as_the_other(upstream):
    llama_lora("cats/checkpoint-500", seed=1)
    llama_lora("dogs/checkpoint-500", seed=5)
    jobs = "jobs: [{lora: cats/checkpoint-500}, {lora: dogs/checkpoint-500}]"
    result = cli("batch", write("jobs.yaml", f"defaults: {{source: lab/model, to: fp8}}\n{jobs}"), "--json")
    cats, dogs = json.loads(result.stdout)["jobs"]
    assert (result.returncode, cats["outputs"][0]["status"]) == (1, "converted")
    assert "made with another checkpoint-500" in dogs["error"]


def test_a_batch_that_would_push_two_models_under_one_name_is_refused(hub):
    for run in ("run1", "run2"):
        llama_folder(f"{run}/final")
    jobs = write("jobs.yaml", "defaults: {to: fp8, push: true}\njobs: [run1/final, run2/final]")
    result = cli("batch", jobs)
    assert (result.returncode, hub.calls) == (2, [])
    assert "Give it its own repo" in result.stderr


def test_a_model_that_was_moved_into_place_is_not_the_old_one():
    backdated(llama_folder("new", seed=7))
    rerun(llama_folder("model"))
    shutil.rmtree("model")
    Path("new").rename("model")
    with failing("already exists"):
        rerun("model")
    rerun("model", overwrite=True)
    assert contents("out")[WEIGHTS] == weights_of("model")


def test_one_changed_value_in_a_large_model_is_noticed():
    """It lies between the windows of the sample by which unequal models are told apart quickly."""
    tensors = {"a.weight": randn(4096, 4096)}
    source = save("model/weights.safetensors", tensors).parent
    rerun(source, "fp16")
    before = json.loads(contents("out")["hubconv.json"])["outputs"][0]["contents"]
    tensors["a.weight"][2051, 0] = 1
    backdated(save("model/weights.safetensors", tensors).parent)
    with failing("already exists"):
        rerun(source, "fp16")
    rerun(source, "fp16", overwrite=True)
    assert json.loads(contents("out")["hubconv.json"])["outputs"][0]["contents"] == before
    assert load_all("out")["a.weight"][2051, 0] == 1


def test_new_file_times_alone_change_nothing():
    rerun(llama_folder("source"))
    before = contents("out")
    llama_folder("source")
    assert (rerun("source").status, contents("out")) == ("up to date", before)


def test_a_damaged_output_is_not_up_to_date(upstream):
    rerun("lab/model")
    write(f"out/{WEIGHTS}", contents("out")[WEIGHTS][:-1] + b"\1")
    with failing(r"differs from its receipt.*--overwrite"):
        rerun("lab/model")


def test_adding_a_gguf_type_does_not_make_its_sibling_look_new():
    save_model("tiny", "llama")
    rerun("tiny", "gguf:q8_0")
    save_model("tiny", "llama", initializer_range=0.2)
    assert "may be out of date: tiny-Q8_0.gguf" in rerun("tiny", "gguf:q4_0").notes[-1]
    with failing("already exists"):
        rerun("tiny", "gguf:q8_0")


def test_a_new_revision_of_an_encoder_republishes_once(hub, upstream, monkeypatch):
    push()
    push(to="fp16")
    monkeypatch.setattr(RowScaledFp8, "revision", 2)
    assert [push().outcome, push().outcome, push(to="fp16").outcome] == ["updated", *["up to date"] * 2]


def test_a_new_built_in_rule_republishes(hub, upstream, monkeypatch):
    before = push().weight_bytes
    usual = Family.reason_to_keep
    monkeypatch.setattr(
        Family,
        "reason_to_keep",
        lambda self, tensor, prefix: "sensitive" if ".0." in tensor.name else usual(self, tensor, prefix),
    )
    after = push()
    assert (after.outcome, after.weight_bytes > before) == ("updated", True)


def test_a_released_receipt_stops_matching_when_its_encoder_is_revised(hub, monkeypatch):
    sources.add_to_hub(hub, "small")
    hub.add("alice/small-FP8", sources.FROZEN / "published/alice/small-FP8")
    assert push("lab/small", weights_only=True).outcome == "up to date"
    monkeypatch.setattr(RowScaledFp8, "revision", 2)
    assert push("lab/small", weights_only=True).outcome == "updated"


@pytest.mark.parametrize(
    "options",
    [{"output": "out"}, {"push": True}, {"pr": True}, {"push": True, "output": "out"}],
    ids=lambda options: "-".join(options),
)
def test_overwrite_always_does_the_work(hub, upstream, options):
    hubconv.convert("lab/model", "fp8", token=ALICE, **options)
    hub.calls.clear()
    (output,) = hubconv.convert(
        "lab/model", "fp8", token=ALICE, overwrite=True, skip_done=True, **options
    ).outputs
    assert output.outcome == "updated"
    assert hub.bytes_served("GET /cdn/") >= len(upstream.files[WEIGHTS])


@pytest.mark.parametrize("options", [{"output": "out"}, {"push": True}, {"pr": True}], ids=lambda o: str(*o))
def test_a_new_readme_upstream_calls_for_no_work(hub, upstream, options):
    def run():
        return hubconv.convert("lab/model", "fp8", token=ALICE, skip_done=True, **options).outputs[0]

    run()
    upstream.update({"README.md": upstream.files["README.md"] + b"A typo less."})
    hub.calls.clear()
    assert run().status == "up to date"
    assert hub.bytes_served("GET /cdn/") < 1000
    upstream.update({"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"})
    assert "licence on the card of lab/model has changed" in run().notes[-1]


@pytest.mark.parametrize("path", ["tokenizer.json", "LICENSE", "config.json"])
def test_a_new_side_file_upstream_is_published(hub, upstream, path):
    push()
    upstream.update({path: upstream.files[path].replace(b"{", b'{"new": 1,', 1) + b" "})
    assert push().outcome == "updated"
    assert hubconv.verify("alice/model-FP8").problems == []


@pytest.mark.parametrize(
    "change", [{"initializer_range": 0.2}, {"rms_norm_eps": 0.01}], ids=lambda c: str(*c)
)
def test_siblings_from_an_older_source_are_named_until_they_are_renewed(hub, change):
    save_model("tiny", "llama")
    upstream = hub.add("lab/tiny", write("tiny/LICENSE", "Terms.").parent)
    push("lab/tiny", "gguf:q8_0,gguf:q4_0")
    repo = hub.repos["alice/tiny-GGUF"]
    save_model("tiny", "llama", **change)
    upstream.update(contents("tiny") | {"LICENSE": b"New terms."})
    note = push("lab/tiny", "gguf:q8_0").notes[-1]
    assert note.endswith("may be out of date: tiny-Q4_0.gguf. Convert again with --to gguf:q4_0.")
    assert b"out of date" in repo.files["README.md"]
    assert push("lab/tiny", "gguf:q8_0").notes[-1] == note
    renewed = push("lab/tiny", "gguf:q4_0")
    assert "out of date" not in " ".join([*renewed.notes, repo.files["README.md"].decode()])
    assert hubconv.verify(repo.id).problems == []
