"""Text files from other editors, and paths in other scripts, give what the clean forms do."""

import shutil
from pathlib import Path

import pytest

import hubconv
from tests.support.files import cli, contents, llama_folder, load_all, write
from tests.support.llama_cpp import save_model


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_from_windows(encoding):
    save_model("clean/model", "llama")
    write("clean/model/tokenizer_config.json", '{"chat_template": "Café {{ messages }}"}')
    shutil.copytree("clean/model", "windows/model")
    for path in Path("windows/model").glob("*.json"):
        path.write_bytes(f"\r\n{path.read_text(encoding='utf-8')}\n\n".replace("\n", "\r\n").encode(encoding))
    for name in ("clean", "windows"):
        hubconv.convert(f"{name}/model", "gguf,fp8", output=f"{name}/out")
    for file in ("gguf/model-Q8_0.gguf", "fp8/model.safetensors", "fp8/config.json"):
        assert Path("windows/out", file).read_bytes() == Path("clean/out", file).read_bytes()


def test_paths_with_spaces_and_other_scripts():
    source, out = llama_folder("мои модели/模型 é [1]"), Path("résultats (new)/出力 #1")
    assert cli("convert", source, "--to", "fp8", "-o", out, encoding="utf-8").returncode == 0
    assert hubconv.verify(out, source).problems == []
    assert len(load_all(out)) == 5
    assert "模型 é" in contents(out)["README.md"].decode()


def test_names_that_are_one_file_on_windows_and_macos(hub):
    hub.add(
        "lab/model", contents(llama_folder("source")) | {"Tokenizer.json": b"other", "CONFIG.json": b"{}"}
    )
    hubconv.convert("lab/model", "fp8", output="out")
    assert {name for name in contents("out") if name != name.lower()} == {"LICENSE", "README.md"}
    assert contents("out")["tokenizer.json"] == b"{}"
