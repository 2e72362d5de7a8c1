"""The metadata of a language model's GGUF, against llama.cpp's own tools."""

import json
import re
import struct
from pathlib import Path

import gguf
import pytest

import hubconv
from tests.released import sources
from tests.support.cards import language_model
from tests.support.files import write
from tests.support.importance import run_imatrix
from tests.support.llama_cpp import fields_of, run

CARD = """---
license: other
license_name: acme-1
license_link: https://acme.test/terms
language: [en, "no"]
pipeline_tag: text-generation
tags: [chat]
base_model: [acme/Wren-0.5M-v2, "https://huggingface.co/acme/finch"]
datasets: acme/bird-songs
---
"""
SAMPLING = {"temperature": 0.625, "top_k": 17, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}


def converted(source, to="gguf:q8_0", output="out", **options):
    (result,) = hubconv.convert(source, to, output=output, **options).outputs
    return result.path / result.files[0].path


def starting_with(prefix, path):
    return {
        key.removeprefix(prefix): value for key, value in fields_of(path).items() if key.startswith(prefix)
    }


def test_the_keys_are_those_that_llama_cpps_library_derives():
    source = language_model(folder="Wren-0.7M-Instruct-v0.1")
    write(source / "README.md", CARD)
    found = fields_of(converted(source))
    writer = gguf.GGUFWriter(None, "llama")
    parameters = hubconv.inspect(source).parts[0].parameters
    gguf.Metadata.load(None, source, source.name, parameters).set_gguf_meta_model(writer)
    expected = {key: each.value for key, each in writer.kv_data[0].items()}
    assert {key: found.get(key) for key in expected} == expected
    assert (found["general.finetune"], found["general.base_model.count"]) == ("Instruct", 2)
    assert hubconv.verify("out", source).problems == []


@pytest.mark.parametrize(("name", "pattern"), [("wide", r"\d+K"), ("mixtral-lm", r"\dx\d+K")])
def test_a_size_that_the_name_lacks_is_counted(name, pattern):
    path = converted(language_model(name))
    writer = gguf.GGUFWriter(None, "llama")
    for tensor in gguf.GGUFReader(path).tensors:
        writer.add_tensor_info(
            tensor.name, tensor.shape[::-1].tolist(), "float32", 0, gguf.GGMLQuantizationType.F32
        )
    label = fields_of(path)["general.size_label"]
    assert label == gguf.size_label(*writer.get_total_parameter_count()) and re.fullmatch(pattern, label)


def test_llama_cpp_samples_with_the_authors_settings():
    write(language_model() / "generation_config.json", SAMPLING)
    log = run("llama-completion", "-m", converted("wide"), "-p", "a", "-n", 1, "-t", 1).stderr
    for setting in ("temp = 0.625", "top_k = 17", "top_p = 0.750", "min_p = 0.125", "repeat_penalty = 1.250"):
        assert setting in log
    assert hubconv.verify("out", "wide").problems == []


@pytest.mark.parametrize("value", ["0.7", True, [1], {"a": 1}, -5, 1e300, 10**400, float("nan")])
def test_a_setting_that_llama_cpp_could_not_use_is_left_out(value):
    settings = {"temperature": value, "top_k": value, "sequence": value, "top_p": 1, "min_p": None}
    write(language_model() / "generation_config.json", settings)
    (output,) = hubconv.convert("wide", "gguf", output="out").outputs
    assert starting_with("general.sampling.", "out/wide-Q8_0.gguf") == {"top_p": 1.0}
    assert "could not use sequence, top_k, temperature" in output.notes[-1]


@pytest.mark.parametrize(
    "fields",
    [
        "license: {a: b}\ntags: 7\nlanguage: [[en]]\nbase_model: [{name: x}]\ndatasets: {}",
        "base_model: /home/me/secret\ndatasets: ['./secret', 'C:\\secret', ../secret, ~/secret]",
        f"license: [a, b]\nlicense_link: {'x' * 5000}\ntags: {list(map(str, range(3000)))}",
        "tags: [transformers, safetensors, FP8, 4-bit, mlx, secret-GGUF-my-repo]",
    ],
    ids=["types", "paths", "sizes", "formats"],
)
def test_any_card_gives_a_file_that_loads(fields):
    write(language_model() / "README.md", f"---\n{fields}\n---\n")
    path = converted("wide")
    run("llama-tokenize", "-m", path, "-p", "a")
    described = json.dumps(starting_with("general.", path))
    assert not re.search("secret|transformers|FP8", described) and len(described) < 5000


def test_new_sampling_settings_call_for_work_and_a_new_card_does_not(hub):
    repo = hub.add("lab/wide", language_model())

    def status():
        return (
            hubconv.convert("lab/wide", "gguf", output="out", skip_done=True, dry_run=True).outputs[0].status
        )

    converted("lab/wide")
    repo.update({"README.md": CARD.encode()})
    assert (status(), hubconv.verify("out", "lab/wide").problems) == ("up to date", [])
    repo.update({"generation_config.json": json.dumps(SAMPLING).encode()})
    assert status() == "planned"
    assert "general.sampling.temp" in hubconv.verify("out", "lab/wide").problems[0]


def test_a_local_models_released_file_is_up_to_date():
    for file in (sources.FROZEN / "published/alice/small-GGUF").iterdir():
        write(f"out/{file.name}", file.read_bytes())
    sources.build("small")
    assert (
        hubconv.convert("small", "gguf:q4_0", output="out", skip_done=True).outputs[0].status == "up to date"
    )


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_the_matrix_is_named_as_llama_quantize_names_it(form):
    wide = converted(language_model(), "gguf:f16", "f16")
    imatrix = Path(f"imatrix.{form}")
    run_imatrix(wide, imatrix, form)
    run("llama-quantize", "--imatrix", imatrix, wide, "theirs.gguf", "Q4_K_M", 1)
    guided = converted(wide, "gguf:q4_k_m", imatrix=imatrix.absolute())
    assert starting_with("quantize.", guided) == starting_with("quantize.", "theirs.gguf") != {}
    # Those keys are not true of a file that is made from this one.
    again = converted("theirs.gguf", "gguf:q4_0", "again")
    assert starting_with("quantize.", again) == {}
    assert fields_of(again)["general.size_label"] == fields_of(wide)["general.size_label"]
    assert hubconv.verify("again", "theirs.gguf").problems == []


@pytest.mark.parametrize("path", ["/home/me/wiki.txt", "C:\\Users\\me\\wiki.txt"])
def test_the_matrixs_text_is_named_without_its_folder(path):
    sources.write_imatrix("imatrix.dat", {"blk.0.attn_q.weight": 256})
    write("imatrix.dat", Path("imatrix.dat").read_bytes() + struct.pack("<II", 9, len(path)) + path.encode())
    found = starting_with(
        "quantize.imatrix.", converted(language_model(), "gguf:q4_0", imatrix="imatrix.dat")
    )
    assert found == {"file": "imatrix.dat", "dataset": "wiki.txt", "entries_count": 1, "chunks_count": 9}
