"""How an mmproj goes with the language model through each option and command."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import hubconv
from tests.hub import ALICE
from tests.support.files import load_all, randn, refused, save, write
from tests.support.llama_cpp import fields_of, tensors_of, types_of
from tests.support.vision_models import CASES, errors_in_llama_cpp, save_model

CASE = CASES["smolvlm"]
MMPROJ = "mmproj-source-F16.gguf"
UP = "model.vision_model.encoder.layers.0.mlp.fc1"


@pytest.fixture(autouse=True)
def model(_library_in_this_process):
    return save_model("source", CASE)


def convert(to="gguf:q8_0", output="out", source="source", **options):
    return hubconv.convert(source, to, output=output, **options).outputs[0]


def ggufs(folder="out"):
    return sorted(path.name for path in Path(folder).glob("*.gguf"))


def usual_mmproj():
    convert(output="usual")
    return Path("usual", MMPROJ).read_bytes()


def test_all_quantized_types_share_one():
    convert("gguf:q8_0,gguf:q4_0,gguf:f16")
    convert("gguf:q5_0")
    assert ggufs() == [MMPROJ, *(f"source-{dtype}.gguf" for dtype in ("F16", "Q4_0", "Q5_0", "Q8_0"))]
    assert fields_of(f"out/{MMPROJ}")["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    assert set(types_of(f"out/{MMPROJ}").values()) == {"F16", "F32"}
    assert hubconv.verify("out", "source").problems == []
    assert f"--mmproj {MMPROJ}" in Path("out/README.md").read_text()


def test_the_language_model_and_its_figures_are_as_without_it():
    both = convert()
    alone = convert(output="alone", component="Backbone")
    assert ggufs("alone") == ["source-Q8_0.gguf"]
    assert Path("out/source-Q8_0.gguf").read_bytes() == Path("alone/source-Q8_0.gguf").read_bytes()
    assert (both.error, both.source_bytes) == (alone.error, alone.source_bytes)
    hints = [
        json.loads(Path(f"{each}/hubconv.json").read_text())["outputs"][0]["hints"]
        for each in ("out", "alone")
    ]
    assert hints[0] == hints[1] | {"roles": "backbone,mmproj", "takes": "pictures"}
    assert not any("Only the language model" in note for note in both.notes)
    assert hubconv.verify("alone", "source").problems == []


def test_one_file_holds_the_language_model():
    output = convert(output="model.gguf")
    assert ggufs(".") == ["model.gguf"]
    assert any("give a folder to --output" in note for note in output.notes)
    assert hubconv.verify("model.gguf", "source").problems == []


def test_an_output_from_before_there_was_one_verifies_and_gains_it():
    shutil.move("source/preprocessor_config.json", "aside.json")
    convert()
    shutil.move("aside.json", "source/preprocessor_config.json")
    assert ggufs() == ["source-Q8_0.gguf"]
    assert hubconv.verify("out", "source").problems == []
    convert("gguf:f16", component="mmproj")
    convert("gguf:q4_0")
    assert ggufs() == [MMPROJ, "source-Q4_0.gguf", "source-Q8_0.gguf"]
    assert hubconv.verify("out", "source").problems == []


def test_verify_compares_it_with_the_source():
    convert("gguf:f16")
    tensors = load_all("source")
    tensors[f"{UP}.weight"][0, 0] += 0.01
    shutil.copytree("source", "other")
    save("other/model.safetensors", tensors)
    write("other/preprocessor_config.json", CASE.preprocessor | {"image_mean": [0.5] * 3})
    (tensor, key) = hubconv.verify("out", "other").problems
    assert "v.blk.0.ffn_up.weight" in tensor
    assert "clip.vision.image_mean" in key


def test_options_that_are_meant_for_the_language_model_leave_it_alone():
    convert(tensor_type="*.ffn_down=q4_0", keep="*.attn_v", exclude="*.0.attn_k", max_shard_size="100kB")
    assert len(ggufs()) > 2
    assert Path("out", MMPROJ).read_bytes() == usual_mmproj()
    assert hubconv.verify("out", "source").problems == []


def test_globs_that_name_only_its_tensors():
    convert(tensor_type="v.*.ffn_down=q8_0", keep="mm.*")
    types = types_of(f"out/{MMPROJ}")
    assert [types[f"{name}.weight"] for name in ("v.blk.0.ffn_down", "mm.model.fc")] == ["Q8_0", "F32"]
    assert hubconv.verify("out", "source").problems == []


def test_excluding_the_tower_leaves_the_language_model():
    convert(exclude=["model.vision_model", "model.connector"])
    assert ggufs() == ["source-Q8_0.gguf"]
    assert hubconv.verify("out", "source").problems == []


def test_an_importance_matrix_is_for_the_language_model():
    writer = gguf.GGUFWriter("imatrix.gguf", "imatrix")
    writer.add_type("imatrix")
    writer.add_tensor("blk.0.attn_q.weight.in_sum2", np.linspace(1, 9, 64, dtype=np.float32)[None])
    writer.add_tensor("blk.0.attn_q.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    convert("gguf:q4_0", imatrix="imatrix.gguf")
    assert Path("out", MMPROJ).read_bytes() == usual_mmproj()
    assert hubconv.verify("out", "source").problems == []
    alone = convert("gguf:q4_0", "alone", component="mmproj", imatrix="imatrix.gguf")
    assert any("describes only the language model" in note for note in alone.notes)


def test_a_value_beyond_f16_is_refused_with_a_remedy_that_works():
    tensors = load_all("source")
    tensors[f"{UP}.weight"][0, 0] = 1e5
    save("source/model.safetensors", tensors)
    refused("v.blk.0.ffn_up.weight has values too large for F16.*--tensor-type", to="gguf")
    convert(tensor_type="v.blk.0.ffn_up=f32")
    assert tensors_of(f"out/{MMPROJ}")["v.blk.0.ffn_up.weight"].data[0, 0] == 1e5


def test_a_lora_reaches_the_tower(model):
    down, up = randn(2, 32, dtype=torch.float32), randn(64, 2, dtype=torch.float32)
    pair = {f"base_model.model.{UP}.lora_A.weight": down, f"base_model.model.{UP}.lora_B.weight": up}
    save("tuned/adapter_model.safetensors", pair)
    write("tuned/adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    language_model, mmproj = convert("gguf:f32", lora="tuned").files[:2]
    assert mmproj.path == f"mmproj-{language_model.path}" != "mmproj-source-F32.gguf"
    paths = f"out/{language_model.path}", f"out/{mmproj.path}"
    assert not errors_in_llama_cpp(model, CASE, *paths).are_within(CASE.tolerances)
    model.get_submodule(UP).weight.data += up @ down
    assert errors_in_llama_cpp(model, CASE, *paths).are_within(CASE.tolerances)


def test_a_quantized_source(model):
    convert("fp8", "narrow", weights_only=True)
    convert("gguf:f32", source="narrow")
    errors = errors_in_llama_cpp(model, CASE, "out/narrow-F32.gguf", "out/mmproj-narrow-F32.gguf")
    assert errors.embeddings < 0.1 < errors.control_embeddings
    assert hubconv.verify("out", "narrow").problems == []


def test_a_model_in_a_folder_with_its_processor_in_another():
    shutil.move("source", "pipeline/text_encoder")
    Path("pipeline/processor").mkdir()
    shutil.move("pipeline/text_encoder/preprocessor_config.json", "pipeline/processor")
    convert(source="pipeline", component="text_encoder")
    assert ggufs() == ["mmproj-pipeline-text_encoder-F16.gguf", "pipeline-text_encoder-Q8_0.gguf"]
    assert hubconv.verify("out", "pipeline").problems == []


def test_pushes_upload_it_once(hub):
    hub.add("lab/model", Path("source"))
    for targets in ("gguf:q8_0,gguf:q4_0", "gguf:q5_0"):
        hubconv.convert("lab/model", targets, push=True, repo="model-GGUF", token=ALICE)
    names = [name for name in hub.repos["alice/model-GGUF"].files if name.endswith(".gguf")]
    assert sorted(names) == ["mmproj-model-F16.gguf", "model-Q4_0.gguf", "model-Q5_0.gguf", "model-Q8_0.gguf"]
    assert hubconv.verify("alice/model-GGUF", token=ALICE).problems == []


def test_inspect_and_the_wrong_kinds_of_target():
    sizes = {each.target: each.bytes for each in hubconv.inspect("source", component="mmproj").targets}
    assert sizes["gguf:f16"] == len(usual_mmproj())
    refused("a component only in GGUF", to="bf16", component="mmproj")
    save_model("qwen", CASES["qwen2_5_vl"])
    refused("as one file, with no mmproj", "qwen", "gguf", component="mmproj", loader="comfyui")


class TestAGgufRepoAsTheSource:
    @pytest.fixture(autouse=True)
    def repo(self, model):
        convert("gguf:f16,gguf:f32", "made")
        Path("repo").mkdir()
        shutil.copy("made/source-F32.gguf", "repo/source-F32.gguf")
        shutil.copy("made/mmproj-source-F32.gguf", "repo/mmproj-F32.gguf")
        shutil.copy(f"made/{MMPROJ}", "repo/mmproj-F16.gguf")

    def test_its_mmproj_is_carried_along(self, hub):
        hub.add("lab/repo", Path("repo"))
        convert("gguf:q8_0,gguf:q4_0", source="lab/repo")
        assert ggufs() == ["mmproj-F16.gguf", "source-Q4_0.gguf", "source-Q8_0.gguf"]
        assert Path("out/mmproj-F16.gguf").read_bytes() == Path("repo/mmproj-F16.gguf").read_bytes()
        assert hubconv.verify("out").problems == []

    def test_so_is_a_quantized_one(self):
        for path in Path("repo").glob("mmproj*"):
            path.unlink()
        convert(output="repo/source.mmproj-Q8_0.gguf", component="mmproj")
        convert("gguf:f16", source="repo")
        assert ggufs() == ["source-F16.gguf", "source.mmproj-Q8_0.gguf"]
        assert hubconv.verify("out", "repo").problems == []

    def test_unless_only_the_language_model_is_wanted(self):
        convert(source="repo", file="source-F32.gguf", component="backbone")
        convert(source="repo", output="one.gguf")
        assert (ggufs(), ggufs(".")) == (["source-Q8_0.gguf"], ["one.gguf"])
        assert hubconv.verify("out", "repo").problems == []

    def test_another_models_is_not(self):
        Path("repo/mmproj-F32.gguf").rename("repo/mmproj-other-F32.gguf")
        narrower = gguf.GGUFReader("repo/mmproj-F16.gguf", "r+")
        narrower.fields["clip.vision.projection_dim"].parts[-1][0] = 32
        narrower.data.flush()
        convert(source="repo")
        assert ggufs() == ["source-Q8_0.gguf"]

    def test_more_types_can_join_the_repo_itself(self, hub):
        hub.add("alice/repo", Path("repo"))
        (output,) = hubconv.convert("alice/repo", "gguf:q8_0", pr=True, token=ALICE).outputs
        assert (output.status, output.replaced) == ("published", [])

    def test_an_mmproj_can_be_requantized_itself(self):
        case = CASES["gemma3"]
        model = save_model("gemma", case)
        convert("gguf:f32", "wide", "gemma")
        convert("gguf:q8_0", "narrow.gguf", "wide/mmproj-gemma-F32.gguf")
        assert errors_in_llama_cpp(model, case, "wide/gemma-F32.gguf", "narrow.gguf").embeddings < 0.06
