"""Text files from other editors, and paths in other scripts, give what the clean forms do."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import hubconv
from tests.released.sources import FROZEN, write_imatrix
from tests.support.files import (
    blocks,
    cli,
    contents,
    llama_folder,
    llama_lora,
    load_all,
    refused,
    save,
    write,
)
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


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow only Unicode names.")
class TestLatin1Paths:
    NAME = os.fsdecode("modèle".encode("latin-1"))

    def test_folders_give_the_same_weights(self):
        save_model("clean", "llama", intermediate_size=64)
        shutil.copytree("clean", f"{self.NAME}/{self.NAME}")
        write_imatrix(f"{self.NAME}.dat", {"blk.0.ffn_up.weight": 64})
        inputs = [f"{self.NAME}/{self.NAME}", "--lora", llama_lora(f"{self.NAME}/lora-{self.NAME}")]
        options = ["--to", "fp8,gguf:q4_0", "--imatrix", f"{self.NAME}.dat", "-o", f"{self.NAME}/out"]
        result = cli("convert", *inputs, *options, "--json")
        assert result.returncode == 0, result.stderr
        paths = [Path(output["path"]) for output in json.loads(result.stdout)["outputs"]]
        for path in paths:
            assert cli("verify", path, "--against", *inputs).returncode == 0
        imatrix = shutil.copy(f"{self.NAME}.dat", "clean.dat")
        hubconv.convert("clean", "fp8", lora=llama_lora("lora"), imatrix=imatrix, output="out")
        assert contents(paths[0])["model.safetensors"] == contents("out")["model.safetensors"]
        assert "mod\ufffdle" in contents(paths[0])["README.md"].decode()

    def test_lone_files(self):
        source = save("x.safetensors", blocks()).rename(f"{self.NAME}.safetensors")
        family = shutil.copy(FROZEN / "family.toml", f"{self.NAME}.toml")
        hubconv.convert(source, "bf16", family=family, output="out")
        assert hubconv.verify("out", source).problems == []

    @pytest.mark.parametrize("option", ["keep", "file", "revision"])
    def test_other_options_name_the_cause(self, option):
        refused(f"--{option} is not UTF-8 text", **{option: self.NAME})

    def test_an_address_finds_nothing(self, upstream):
        refused("has no such revision", f"lab/model@{self.NAME}")
        refused("is not in lab/model", f"hf://lab/model/{self.NAME}.safetensors")


def test_names_that_are_one_file_on_windows_and_macos(hub):
    hub.add(
        "lab/model", contents(llama_folder("source")) | {"Tokenizer.json": b"other", "CONFIG.json": b"{}"}
    )
    hubconv.convert("lab/model", "fp8", output="out")
    assert {name for name in contents("out") if name != name.lower()} == {"LICENSE", "README.md"}
    assert contents("out")["tokenizer.json"] == b"{}"
