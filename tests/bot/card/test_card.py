"""The card, as the Hub's library and a Markdown renderer read it."""

import re
import shlex
from pathlib import Path

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

import hubconv
from tests.support.files import blocks, cli, contents, llama_folder, randn, save, write

SOURCE_CARD = """---
license: other
license_name: acme-1
license_link: LICENSE
language: [no, en]
tags: [chat, onnx]
base_model: acme/older
base_model_relation: finetune
extra_gated_prompt: Sign here
---
"""


def test_metadata_credits_the_source_and_carries_its_licence(hub):
    write(llama_folder("source") / "README.md", SOURCE_CARD)
    hub.add("acme/model", Path("source"))
    hubconv.convert("acme/model", "fp8")
    assert ModelCard.load("model-FP8/README.md").data.to_dict() == {
        "license": "other",
        "license_name": "acme-1",
        "license_link": "LICENSE",
        "language": ["no", "en"],
        "base_model": "acme/model",
        "base_model_relation": "quantized",
        "library_name": "transformers",
        "tags": ["chat", "fp8", "compressed-tensors", "quantized", "hubconv"],
    }
    assert Image.open("model-FP8/hubconv-error.png").width < 1000


def test_the_command_in_the_card_reproduces_the_folder(hub):
    hub.add("acme/model", llama_folder("source"))
    hubconv.convert("acme/model", "fp8", output="first", keep="*.0.*", max_shard_size="9kB", family="LLM")
    (command,) = re.findall(r"```sh\n(hubconv .*)\n```", Path("first/README.md").read_text())
    assert cli(*shlex.split(command)[1:], "-o", "second").returncode == 0
    assert contents("first") == contents("second")


def test_outputs_hold_no_local_path(tmp_path):
    hubconv.convert(llama_folder(tmp_path / "private-folder/model"), "fp8", output=tmp_path / "private-out")
    assert not [name for name, data in contents("private-out").items() if b"private-" in data]


def test_a_strangers_text_stays_text():
    attack = "<script>x</script> [a](http://evil.test) ![b](c) | `\n# h ```"
    save("<img src=x> [y](z).safetensors", {**blocks(), f"{attack}.weight": randn(64, 64) / 50})
    hubconv.convert("<img src=x> [y](z).safetensors", "fp8", output="out", exclude="ste[p\n`]s")
    page = MarkdownIt("commonmark").enable("table").render(ModelCard.load("out/README.md").text)
    assert "&lt;script&gt;" in page
    assert re.findall(r"<(script|img|a|h1)\b", page) == ["h1", "img"]


def test_invalid_front_matter_is_reported():
    write(llama_folder("source") / "README.md", "---\nlicense: [\n---\n")
    assert "licence fields were not carried" in hubconv.convert("source", "fp8").outputs[0].notes[0]
