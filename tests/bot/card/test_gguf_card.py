"""The card of a language model's GGUF files. llama.cpp judges its figures and runs its commands."""

import json
import re
import subprocess
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

import hubconv
from hubconv.card.render import render_documents
from hubconv_core.blob import MemoryBlob
from hubconv_core.formats import gguf
from hubconv_core.receipt.records import Receipt
from hubconv_core.units import format_size
from tests.hub import ALICE
from tests.released.sources import FROZEN, write_imatrix
from tests.support.cards import CHATML, commands_in, first_table, language_model
from tests.support.files import write
from tests.support.language_models import CASES
from tests.support.llama_cpp import run, save_model
from tests.support.programs import free_port, program, wait_until

# A random model may answer with half a character, which llama-cli's parser crashes on.
ONE_TURN = ["-st", "-p", "Hello", "-n", 2, "--grammar", "root ::= [a-z]+"]


def card_for(source, to="gguf:q8_0", **options):
    hubconv.convert(source, to, output="out", **options)
    return Path("out/README.md").read_text()


def hints_in(folder):
    return json.loads(Path(folder, "hubconv.json").read_text())["outputs"][0]["hints"]


def run_commands(card, **options):
    """Runs each of llama.cpp's, and gives what it printed, or what a server answered to the card's `curl`."""
    printed = {}
    commands = commands_in(card)
    for name, *words in commands:
        if name == "llama-server":
            request = next((each[1:] for each in commands if each[0] == "curl"), None)
            printed[name] = served(words, request, **options)
        elif name.startswith("llama-"):
            one_turn = ONE_TURN if name == "llama-cli" else []
            printed[name] = run(name, *words, *one_turn, "-t", 1, stdin=subprocess.DEVNULL, **options).stdout
    return printed


def served(words, request, **options):
    port = free_port()
    command = [program("llama-server"), *words, "--port", str(port), "-t", "1"]

    def is_ready():
        assert server.poll() is None, "the server ended"
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx2.TransportError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            wait_until(is_ready)
            if request:
                url = request[0].replace("localhost:8080", f"127.0.0.1:{port}")
                return httpx2.post(url, content=request[2]).json()
            return httpx2.get(f"http://127.0.0.1:{port}/props").json()
        finally:
            server.kill()


def test_a_ladder_gets_one_table_one_set_of_commands_and_one_picture():
    write_imatrix("imatrix.dat", {"blk.0.attn_q.weight": 256})
    card = card_for(language_model(template=CHATML), "gguf:ladder", imatrix="imatrix.dat")
    *rows, imatrix = first_table(card)
    paths = [re.search(r"\]\((.*)\)", row["File"])[1] for row in (*rows, imatrix)]
    assert {Path("out", path) for path in paths} == {*Path("out").glob("*.gguf"), Path("out/imatrix.dat")}
    sizes = [Path("out", path).stat().st_size for path in paths[:-1]]
    assert len(sizes) > 10 and sizes == sorted(sizes, reverse=True)
    cache = int(hints_in("out")["cache_bytes"])
    assert [row["Memory"] for row in rows] == [format_size(size + cache) for size in sizes]
    assert [row["Format"] for row in rows if "Recommended" in row["Remark"]] == ["`gguf:q4_k_m`"]
    assert (card.count("llama-cli"), card.count("hubconv convert"), card.count("![")) == (1, 1, 1)
    assert len(re.sub(r"(?s)<details>.*?</details>", "", card).splitlines()) < 75 + len(rows)
    assert "context length is 2,048" in card and "<|im_start|>user\n{prompt}<|im_end|>" in card
    assert Image.open("out/hubconv-error.png").size == (880, 500)
    assert ModelCard(card).data.tags == ["gguf", "conversational", "imatrix", "quantized", "hubconv"]


@pytest.mark.parametrize(
    ("to", "best"), [("q2_k,q5_k_m,q8_0,f16", "q5_k_m"), ("q2_k,q3_k_m", "q3_k_m"), ("f32,f16", "f16")]
)
def test_without_the_usual_type_the_nearest_is_recommended(to, best):
    card = card_for(language_model(), f"gguf:{to}")
    assert [row["Format"] for row in first_table(card) if row["Remark"]] == [f"`gguf:{best}`"]
    assert f"wide-{best.upper()}.gguf" in commands_in(card)[0]


@pytest.mark.parametrize(
    "case",
    ["llama", "mistral", "gemma3", "gemma4", "gpt_oss", "deepseek_v3", "lfm2", "qwen3_5_text", "nemotron_h"],
)
def test_the_cache_is_as_large_as_llama_cpp_makes_it(case):
    model_type, settings = CASES[case]
    save_model("tiny", model_type, **settings | {"max_position_embeddings": 32768})
    card = card_for("tiny", "gguf:f16")
    (words,) = (each[1:] for each in commands_in(card) if each[0] == "llama-completion")
    log = run("llama-completion", *words, "-n", 1, "-t", 1, "-v", "--fit", "off", cwd="out").stderr
    sizes = re.findall(r"llama_(?:kv_cache|memory_recurrent): size = *([\d.]+) MiB", log)
    expected = sum(map(float, sizes))
    assert expected > 0.5 and "at 8,192 tokens" in card
    assert int(hints_in("out")["cache_bytes"]) / 2**20 == pytest.approx(expected, abs=0.005 * len(sizes))


def test_a_chat_models_commands_run():
    card = card_for(language_model(template=CHATML))
    printed = run_commands(card, cwd="out")
    assert printed.keys() == {"llama-cli", "llama-server"}
    assert "<|im_start|>" in printed["llama-server"]["chat_template"]


def test_a_base_models_commands_run_from_its_repo(hub, monkeypatch, scratch):
    hubconv.convert(language_model(), "gguf:q8_0,q4_k_m", push=True, token=ALICE)
    card = hub.repos["alice/wide-GGUF"].files["README.md"].decode()
    assert "(https://huggingface.co/alice/wide-GGUF/resolve/main/wide-Q8_0.gguf)" in card
    assert "conversational" not in card and "Prompt format" not in card
    # llama.cpp reads only the first page of a listing.
    hub.page_size = 100
    monkeypatch.setenv("LLAMA_CACHE", str(scratch))
    monkeypatch.setenv("MODEL_ENDPOINT", hub.url)
    printed = run_commands(card)
    assert "The capital of France is" in printed["llama-completion"]
    assert printed["llama-server"]["model_path"].endswith("wide-Q4_K_M.gguf")


def test_an_embedding_models_commands_run():
    source = language_model(template=CHATML)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    write(source / "modules.json", listed)
    write(source / "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
    card = card_for(source, "gguf:q8_0,q4_k_m")
    assert "embedding 0:" in run_commands(card, cwd="out")["llama-embedding"]
    assert "--embeddings" in card and "conversational" not in card
    assert hubconv.inspect(source, loader="ollama").groups[0].pick == "gguf:q8_0"
    assert first_table(card)[0]["Remark"] == "**Recommended**"


def test_a_template_is_shown_as_text_and_never_run():
    template = (
        "{% for _ in range(10**12) %}```\n</details><script>x</script>\n{{ cycler.__init__ }}{% endfor %}"
    )
    card = card_for(language_model(template=template))
    page = MarkdownIt("commonmark").render(ModelCard(card).text)
    assert "range(10**12)" in page and "<script>" not in page
    assert page.count("<details>") == page.count("</details>") == 3


def test_tags_describe_the_output():
    tags = ["transformers", "safetensors", "FP8", "mlx", "onnx", "4-bit", "awq", "imatrix", "conversational"]
    tags += ["text-generation-inference", "compressed-tensors", "vision", "code", "llama-3", "qwen2"]
    write(language_model() / "README.md", f"---\ntags: {tags}\npipeline_tag: image-text-to-text\n---\n")
    data = ModelCard(card_for("wide", "gguf:f16")).data
    assert (data.tags, data.pipeline_tag) == (
        ["code", "llama-3", "qwen2", "gguf", "hubconv"],
        "text-generation",
    )


def gguf_with(values):
    """A Llama's GGUF with other keys."""
    hubconv.convert(language_model(), "gguf:f16", output="first")
    content = Path("first/wide-F16.gguf").read_bytes()
    checkpoint = gguf.read(MemoryBlob("first", memoryview(content)))
    tensors = list(checkpoint.tensors.values())
    head = gguf.header(checkpoint.fields | gguf.fields_of(values), tensors)
    return write("odd.gguf", head + content[tensors[0].extent.offset :])


@pytest.mark.parametrize("value", ["text", [1.5], ["a"], 2**32 - 1, 0, -1.0], ids=str)
def test_keys_of_any_type_still_give_a_card(value):
    odd = ("context_length", "attention.head_count_kv", "attention.sliding_window", "attention.key_length")
    odd += ("attention.sliding_window_pattern", "attention.shared_kv_layers", "pooling_type")
    values = {f"llama.{key}": value for key in odd} | {"general.sampling.top_k": value}
    assert first_table(card_for(gguf_with(values)))[0]["Format"] == "`gguf:q8_0`"


@pytest.mark.parametrize(
    ("architecture", "pooling", "programs"),
    [
        ("bert", 4, ["llama-server", "curl"]),
        ("nomic-bert", 1, ["llama-embedding", "llama-server", "ollama"]),
        ("t5encoder", 0, ["llama-embedding"]),
        ("t5", 0, ["llama-completion"]),
    ],
)
def test_a_model_that_does_not_chat_gets_its_own_programs(architecture, pooling, programs):
    values = {f"{architecture}.pooling_type": pooling, f"{architecture}.context_length": 512}
    card = card_for(
        gguf_with({"general.architecture": architecture, "tokenizer.chat_template": CHATML, **values})
    )
    assert [words[0] for words in commands_in(card)] == programs
    assert "KV cache" not in card and "conversational" not in card


@pytest.mark.parametrize("path", sorted(FROZEN.rglob("*hubconv.json")), ids=lambda path: path.parent.name)
def test_a_released_receipt_renders(path):
    records = Receipt.model_validate_json(path.read_bytes()).outputs
    card = render_documents(records)["README.md"].decode()
    assert sorted(row["Format"] for row in first_table(card)) == sorted(
        f"`{each.target}`" for each in records
    )
    assert "Memory" not in card
