"""`hubconv imatrix` and `--imatrix auto`: texts, refusals, progress, and the file that is kept."""

import json
import shutil
import threading
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import hubconv
from hubconv import Cancelled, UsageError
from hubconv.measuring import texts
from hubconv.measuring.running.tokens import rendered
from tests.hub import ALICE
from tests.support import diffusers_models
from tests.support.files import cli, contents, failing, refused, write
from tests.support.llama_cpp import PROSE, fields_of, save_model
from tests.support.measuring import SHORT_CONTEXT, arrays_in, measured, short_text, stages_of

pytestmark = pytest.mark.usefixtures("_library_in_this_process")
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"


@pytest.fixture
def model():
    return save_model("source", "llama", **SHORT_CONTEXT)


def test_the_command_shows_progress_and_names_the_file_after_the_model(model):
    done = cli("imatrix", "source", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (Path(result["path"]).name, result["tokens"], result["device"]) == (
        "source-imatrix.gguf",
        3072,
        "cpu",
    )
    assert "Measuring: 100%, 0 s left" in done.stderr
    fields = fields_of("source-imatrix.gguf")
    assert (fields["general.type"], fields["hubconv.imatrix.version"]) == ("imatrix", 1)
    assert fields["imatrix.datasets"] == ["hubconv's measuring text"]


def test_progress_is_steady_and_ends_at_its_total(model):
    states = []
    measured(progress=states.append)
    shares = [state.done / state.total for state in states if state.total > 1]
    assert shares == sorted(shares)
    assert shares[-2] > 0.95 and shares[-1] == 1


def test_the_own_texts_are_long_varied_and_apart(model):
    tokenizer = AutoTokenizer.from_pretrained("source")
    tokenizer.chat_template = TEMPLATE
    text = rendered(texts.measuring_text(), tokenizer)
    # No tokenizer has more than about four bytes of such text in a token.
    assert len(text.encode()) > 4 * 16_000
    assert all(sign in text for sign in ("<|assistant|>", "<|tool|>", "def ", "的", "и"))
    lines = [line for line in rendered(texts.evaluation_text(), tokenizer).splitlines() if len(line) > 40]
    assert len(lines) > 30
    assert [line for line in lines if line in text] == []


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No system role') }}", "{{ 1 }}"])
def test_a_chat_that_the_template_cannot_take_stays_as_plain_text(model, template):
    tokenizer = AutoTokenizer.from_pretrained("source")
    tokenizer.chat_template = template
    assert "User: My sourdough" in rendered(texts.measuring_text(), tokenizer)


def test_a_text_gives_the_same_file_however_it_was_saved_or_fetched(model, hub):
    clean = "\n".join(PROSE.read_text().split(". ")[:9])
    hub.add("lab/texts", {"en/text.txt": clean.encode()})
    places = [
        write("clean/text.txt", clean),
        write("windows/text.txt", b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode()),
        "hf://lab/texts/en/text.txt",
        "hf://datasets/lab/texts/en/text.txt",
        f"{hub.url}/datasets/lab/texts/blob/main/en/text.txt",
    ]
    assert len({measured(text=place, overwrite=True).path.read_bytes() for place in places}) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "has only 0 tokens.*at least 32", id="empty"),
        pytest.param("Text.".encode("utf-16"), "is not UTF-8 text", id="utf-16"),
        pytest.param(b"a" * (texts.MAX_TEXT_BYTES + 1), "is over 8.0 MB.*smaller file", id="large"),
    ],
)
def test_an_unusable_text_is_refused(model, content, message):
    with failing(message):
        measured(text=write("bad.txt", content))
    assert not Path("imatrix.gguf").exists()


def test_nothing_is_replaced_unasked_and_no_input_at_all(model):
    write("imatrix.gguf", "Mine.")
    with failing("already exists.*--overwrite"):
        measured()
    before = contents(".")
    for output in ("source/model.safetensors", "text.txt"):
        with failing("would overwrite an input"):
            measured(output=output, overwrite=True)
    assert contents(".") == before


def test_cancelling_leaves_no_file_and_no_thread(model, scratch):
    cancel = threading.Event()
    threads = set(threading.enumerate())
    with pytest.raises(Cancelled):
        measured(cancel=cancel, progress=lambda state: state.done * 10 > state.total > 1 and cancel.set())
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    assert sorted(path.name for path in Path().iterdir()) == ["source", "text.txt"]
    assert list(scratch.glob("hubconv*")) == []


def test_scratch_space_is_checked_before_any_layer_runs(model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    states = []
    with failing("too little scratch space.*TMPDIR"):
        measured(progress=states.append)
    assert not any(state.done for state in states)


def test_what_cannot_be_run_is_refused_by_its_cause(model):
    with failing("no device 'cuda:7'.*--device cpu", UsageError):
        measured(device="CUDA:7")
    diffusers_models.build("flux")[0].save_pretrained("denoiser")
    save_model("encoder", "bert")
    for source in ("denoiser", "encoder"):
        with failing("only language models that continue a text"):
            measured(source)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    model.save_pretrained("source")
    with failing("computes NaN"):
        measured()
    Path("source/tokenizer.json").unlink()
    with failing("has no tokenizer"):
        measured()


def test_a_repos_own_code_is_not_run(model):
    write("source/evil.py", "open('ran', 'w')")
    for name, key in (("config", "AutoModelForCausalLM"), ("tokenizer_config", "AutoTokenizer")):
        path = Path(f"source/{name}.json")
        write(path, json.loads(path.read_text()) | {"auto_map": {key: ["evil.Own", None]}})
    assert measured().entries > 10
    assert not Path("ran").exists()


@pytest.mark.parametrize("target", ["gguf:q4_0", "mlx:4bit", "int8"])
def test_a_file_from_another_model_is_refused(model, target):
    measured()
    with torch.no_grad():
        model.model.embed_tokens.weight.add_(0.01 * torch.randn(model.model.embed_tokens.weight.shape))
    model.save_pretrained("source")
    assert hubconv.convert("source", target, imatrix="imatrix.gguf", dry_run=True).outputs
    with torch.no_grad():
        model.model.embed_tokens.weight.normal_()
    model.save_pretrained("source")
    refused("made for another model: its embedding", to=target, imatrix="imatrix.gguf")
    save_model("source", "llama", num_hidden_layers=3)
    refused("measures 2 layers.*another model", to=target, imatrix="imatrix.gguf")


def test_a_file_of_a_later_format_is_refused(model):
    content = measured().path.read_bytes()
    key = b"hubconv.imatrix.version\x04\x00\x00\x00"
    write("imatrix.gguf", content.replace(key + b"\x01", key + b"\x02"))
    refused("format 2, from a newer hubconv", to="gguf:q4_0", imatrix="imatrix.gguf")


def test_auto_measures_once_for_all_targets_and_keeps_the_file(model):
    options = {"to": "gguf:q4_0,mlx:4bit,int8", "imatrix": "Auto", "text": short_text()}
    stages, _ = stages_of("source", output="first", **options)
    assert stages == ["measuring", "converting"]
    assert stages_of("source", output="second", **options)[0] == ["converting"]
    assert contents("first") == contents("second")
    hubconv.convert("source", options["to"], imatrix=measured().path, output="given")
    for path in Path("given").rglob("*.safetensors"):
        assert path.read_bytes() == Path("first", path.relative_to("given")).read_bytes()
    assert arrays_in("first/gguf/source-imatrix.gguf").keys() == arrays_in("imatrix.gguf").keys()
    assert "--imatrix auto --text path/to/text.txt" in Path("first/int8/README.md").read_text()


def test_auto_works_without_a_cache_that_can_be_written(model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(write("a file", "")))
    stages, _ = stages_of("source", "gguf:q4_0", imatrix="auto", text=short_text(), output="out")
    assert stages == ["measuring", "converting"]
    assert Path("out/source-imatrix.gguf").read_bytes() == measured().path.read_bytes()


def test_a_kept_file_serves_only_its_own_model_and_text(model):
    def measures(**options):
        stages, _ = stages_of("source", "gguf:q4_0", imatrix="auto", overwrite=True, **options)
        return "measuring" in stages

    measured()
    assert not measures(text=short_text())
    assert measures(text=short_text(800))
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    model.save_pretrained("source")
    assert measures(text=short_text(800))


def test_a_new_machine_takes_the_published_file_and_finds_the_repo_up_to_date(model, hub, monkeypatch):
    hub.add("lab/model", Path("source"))
    options = {"fit": "6bpw", "evaluate": True, "text": short_text(), "push": True, "token": ALICE}
    assert stages_of("lab/model", "gguf", **options)[0][0] == "measuring"
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "empty")
    stages, (output,) = stages_of("lab/model", "gguf", **options)
    assert (stages, output.status) == (["choosing types"], "up to date")
    assert output.evaluation.kl > 0
    _, (added,) = stages_of("lab/model", "gguf", **options | {"fit": "7bpw"})
    assert (added.status, added.deleted) == ("published", [])
    assert sum("-fit" in path for path in hub.repos["alice/model-GGUF"].files) == 2


def test_a_job_that_would_be_refused_is_refused_before_it_measures(model):
    write("out/notes.txt", "Mine.")
    states = []
    for message, options in (("already exists", {}), ("matches no tensor", {"keep": "nothing"})):
        refused(message, to="gguf:q4_0", imatrix="auto", progress=states.append, **options)
    assert states == []


def test_auto_measures_nothing_that_no_target_would_use(model):
    stages, (output,) = stages_of("source", "gguf:q8_0", imatrix="auto")
    assert stages == ["converting"]
    assert "would change nothing" in output.notes[-1]


def test_a_server_runs_no_model(model, hub):
    hub.add("lab/model", Path("source"))
    refused("runs no model", "lab/model", "gguf:q4_0", imatrix="auto", hub_only=True)
    assert stages_of("lab/model", "gguf", fit="6bpw", hub_only=True)[0] == ["converting"]


def test_a_text_needs_something_to_be_run_for(model):
    refused("--text does nothing by itself.*--imatrix auto or --evaluate", kind=UsageError, text="text.txt")
