"""The table of models: entries that extend others, and a case for each."""

import json
from pathlib import Path

import pytest

import hubconv
from hubconv_core.models.family import built_in, load_family
from hubconv_core.models.recognition import recognise
from tests.released import sources
from tests.support.files import llama_folder, load_all, refused, write


@pytest.mark.parametrize("name", built_in())
def test_each_entry_is_recognised_by_all_that_it_lists(name):
    family = built_in()[name]
    found = [recognise((), {"model_type": model_type}).family for model_type in family.model_types]
    for signature in family.signatures:
        recognised = recognise(signature.present, {}).family
        # Where two models have the very same names in ComfyUI, either entry serves.
        is_shared = signature.loader == "comfyui" and signature in recognised.signatures
        found.append(family if is_shared else recognised)
    if not found and family.relatives:
        traits = recognise((), {"architectures": list(family.relatives)}).family
        assert traits.gguf_components == family.gguf_components != ()
    elif not found:
        configs = ({}, {"model_type": "unheard-of"}, {"model_type": "opt"})
        fallbacks = [recognise((), config).family for config in configs]
        assert family in fallbacks
    assert all(each is family for each in found)


def test_an_entry_adds_to_the_lists_and_tables_that_it_extends():
    text = 'extends = "LLM"\nlinear = ["*.mlp.third_proj"]\n[keep]\nembedding = ["*.wte"]\nfirst = ["*.0"]\n'
    family = load_family(str(write("own.toml", text)))
    parent = built_in()["llm"]
    assert (family.title, family.model_types) == (parent.title, ())
    assert family.linear == (*parent.linear, "*.mlp.third_proj")
    assert family.keep == {
        **parent.keep,
        "embedding": (*parent.keep["embedding"], "*.wte"),
        "first": ("*.0",),
    }


def test_an_output_holds_the_whole_entry_so_that_verify_needs_no_file():
    family = write("own.toml", 'extends = "llm"\n[keep]\n"first block" = ["*.layers.0"]\n')
    hubconv.convert(llama_folder("source"), "fp8", family=family, output="out")
    assert [name for name in load_all("out") if "scale" in name] == [
        "model.layers.1.mlp.up_proj.weight_scale"
    ]
    family.unlink()
    result = hubconv.verify("out", "source")
    assert (result.problems, result.not_compared) == ([], [])


@pytest.mark.parametrize("parent", ['"lama"', '"../families/llm"', "3"])
def test_only_a_built_in_entry_can_be_extended(parent):
    llama_folder("source")
    refused("extends must be one of: .*llm", family=write("own.toml", f"extends = {parent}"))


def test_chosen_layer_rules_do_not_hide_what_is_known_about_the_model():
    hubconv.convert(sources.build("gemma3_text-lm"), "fp16", family="generic-transformers", output="out")
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"
