"""A GGUF turned back into a folder, judged by transformers against the model that it was made from."""

from pathlib import Path

import gguf
import pytest
import torch
import transformers as hf

import hubconv
from hubconv_core.blob import LocalBlob
from hubconv_core.formats import gguf as headers
from tests.support.files import load_all, refused, relative_error, write
from tests.support.language_models import CASES, LLAMA3, NEWER_CASES, QWEN4, TEXT, WIDE, YARN
from tests.support.llama_cpp import run, save_model

RESTORED = {name: case for name, case in (CASES | NEWER_CASES).items() if name != "mistral4"}
RESTORED |= {
    "qwen4_exp": ("qwen4_exp_text", QWEN4 | {"ple_layer_ids": []}),
    "gpt_oss": ("gpt_oss", CASES["gpt_oss"][1] | {"rope_parameters": YARN | {"truncate": False}}),
    "llama 3.1": (
        "llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5}},
    ),
}


@torch.no_grad()
def error_of(folder, model):
    back, report = hf.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not report["missing_keys"]
    tokens = hf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return relative_error(back(input_ids=tokens).logits, model(input_ids=tokens).logits)


def with_keys(path, changed):
    """Writes the file again as `changed.gguf`, with further keys. A None removes one."""
    stored = headers.read(LocalBlob(path, Path(path)))
    fields = {key: value for key, value in stored.fields.items() if key not in changed}
    fields |= headers.fields_of({key: value for key, value in changed.items() if value is not None})
    start = min(tensor.extent.offset for tensor in stored.tensors.values())
    head = headers.header(fields, list(stored.tensors.values()))
    return write("changed.gguf", head + Path(path).read_bytes()[start:])


@pytest.mark.parametrize("case", RESTORED)
def test_transformers_computes_what_the_original_does(case):
    model = save_model("source", RESTORED[case][0], **RESTORED[case][1])
    hubconv.convert("source", "gguf:f32", output="model.gguf")
    hubconv.convert("model.gguf", "fp32", loader="transformers", output="back")
    assert error_of("back", model) < 1e-4


@pytest.mark.parametrize("case", ["llama", "qwen3_5_text", "gpt2", "deepseek_v3"])
def test_a_file_that_llama_quantize_made_on_the_hub(case, hub):
    settings = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}
    model = save_model("source", CASES[case][0], **CASES[case][1] | settings)
    hubconv.convert("source", "gguf:f16", output="wide.gguf")
    Path("repo").mkdir()
    run("llama-quantize", "wide.gguf", "repo/model-Q6_K.gguf", "Q6_K", 1)
    write("repo/config.json", {"model_type": "bert"})
    hub.add("lab/model-GGUF", Path("repo"))
    (output,) = hubconv.convert("lab/model-GGUF:Q6_K", "bf16", loader="transformers", output="back").outputs
    assert error_of("back", model) < 0.1
    assert any("no more precise" in note for note in output.notes)
    assert hubconv.verify("back").problems == []


def test_the_folder_chats_and_samples_as_the_original_does():
    save_model("source", "llama")
    write("source/chat_template.jinja", "{{ messages[0].content }}</s>")
    write("source/generation_config.json", {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6})
    hubconv.convert("source", "gguf:f16", output="model.gguf")
    hubconv.convert("model.gguf", "fp16", loader="transformers", output="back")
    prompt = hf.AutoTokenizer.from_pretrained("back").apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False
    )
    assert prompt == "Hi</s>"
    generation = hf.GenerationConfig.from_pretrained("back")
    assert (generation.eos_token_id, generation.temperature, generation.do_sample) == ([2, 7], 0.6, True)


@pytest.mark.parametrize(("target", "loader"), [("fp8", "vllm"), ("w4a16", None), ("mlx:8bit", None)])
def test_the_other_loaders_that_need_a_config_take_a_gguf_too(target, loader):
    save_model("source", "llama", **WIDE)
    hubconv.convert("source", "gguf:f32", output="model.gguf")
    hubconv.convert("source", target, loader=loader, output="direct")
    hubconv.convert("model.gguf", target, loader=loader, output="restored")
    direct = load_all("direct")
    restored = load_all("restored")
    assert direct.keys() == restored.keys()
    assert all(
        torch.equal(direct[name].view(torch.uint8), restored[name].view(torch.uint8)) for name in direct
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "of the architecture rwkv7"),
        ({"llama.attention.clamp_kqv": 2.0}, "attention.clamp_kqv = 2.0, which that config cannot state"),
        ({"llama.block_count": None}, "no key block_count"),
        ({"llama.block_count": 10**9}, "no valid num_hidden_layers"),
        ({"llama.block_count": 3}, "lacks blk.2"),
        ({"llama.block_count": 1}, "blk.1"),
        ({"llama.attention.head_count": 0}, "describe no model"),
        ({"llama.embedding_length": "wide"}, "describe no model"),
        ({gguf.Keys.Tokenizer.PRE: "viking"}, "pre-tokenizer viking"),
    ],
)
def test_a_file_that_no_config_describes_is_refused(keys, message):
    save_model("source", "llama")
    hubconv.convert("source", "gguf:f32", output="model.gguf")
    refused(message, with_keys("model.gguf", keys), "bf16", loader="transformers")
