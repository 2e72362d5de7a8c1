"""A PEFT folder is one thing: it finds its base, and bakes to what peft computes."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import hubconv
from tests.hub import ALICE
from tests.support.files import failing, load_all, refused, relative_error, write
from tests.support.language_models import error_in_llama_cpp
from tests.support.llama_cpp import save_model
from tests.support.transformers_models import EXPERTS, SMALL, build, output_of

ATTENTION = ["q_proj", "v_proj"]
TIED = {"tie_word_embeddings": True}


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, **settings})


def trained(model, settings, *, kind=None, tokens=None, saving=None, **saving_adapter):
    """Saves the base and an adapter whose every value has moved. Gives the adapted model."""
    model.save_pretrained("base", **saving or {})
    model = (kind or type(model)).from_pretrained(Path("base").absolute())
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    tuned = peft.get_peft_model(model, settings).eval()
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    tuned.save_pretrained("adapter", **saving_adapter)
    return tuned


def assert_bakes(tuned, source="adapter", **options):
    hubconv.convert(source, "fp32", output="out", **options)
    assert not Path("out/adapter_config.json").exists()
    kind = getattr(hf, json.loads(Path("out/config.json").read_text())["architectures"][0])
    baked, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()), report
    assert relative_error(output_of(baked), output_of(tuned)) < 1e-4


ADAPTERS = {
    "dora": ("llama", {}, lora(use_dora=True, target_modules="all-linear")),
    "dora on conv1d": ("gpt2", {}, lora(use_dora=True, target_modules=["c_attn", "c_proj"])),
    "dora on an embedding": ("llama", {}, lora(use_dora=True, target_modules=["embed_tokens"])),
    "embedding and head": ("llama", {}, lora(target_modules=["embed_tokens", "lm_head"])),
    "a scaled embedding": ("gemma3_text", {}, lora(target_modules=["embed_tokens"])),
    "a tied head": ("llama", TIED, lora(target_modules=["lm_head"])),
    "gpt2's tied head": ("gpt2", {}, lora(target_modules=["lm_head", "c_fc"])),
    "a tied embedding": ("llama", TIED, lora(target_modules=["embed_tokens"])),
    "kept tied": ("llama", TIED, lora(target_modules=["embed_tokens"], ensure_weight_tying=True)),
    "saved modules": ("llama", {}, lora(modules_to_save=["lm_head", "norm"])),
    "a saved tied head": ("llama", TIED, lora(modules_to_save=["lm_head"])),
    "a saved tied embedding": ("llama", TIED, lora(modules_to_save=["embed_tokens"])),
    "both saved": ("llama", TIED, lora(modules_to_save=["embed_tokens", "lm_head"])),
    "saved and kept tied": ("llama", TIED, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "a saved head under a tower": ("gemma3", {}, lora(modules_to_save=["lm_head"])),
    "t5's saved head": ("t5", {}, lora(target_modules=["q", "v"], modules_to_save=["lm_head"])),
    "biases": ("qwen2", {}, lora(bias="all")),
    "tokens": ("llama", {}, lora(trainable_token_indices=[3, 7, 20])),
    "tied tokens": ("llama", TIED, lora(trainable_token_indices={"embed_tokens": [3, 7, 20]})),
    "only tokens": ("llama", TIED, peft.TrainableTokensConfig(token_indices=[4, 5])),
    "repeated layers": ("llama", {}, lora(layer_replication=[(0, 2), (1, 2)])),
    "renamed on load": ("vit", {}, lora(modules_to_save=["classifier"])),
    "under a tower": ("llava", {}, lora(target_modules="all-linear")),
    "stacked experts": (
        "qwen3_moe",
        {},
        lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ),
    "experts by their old names": ("mixtral", {}, lora(target_modules=["w1", "w2", "w3", "gate"])),
    "square transposed experts": (
        "gpt_oss",
        {"num_local_experts": 4, "intermediate_size": 64},
        lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ),
    "pissa": ("llama", {}, lora(init_lora_weights="pissa")),
    "olora": ("llama", {}, lora(init_lora_weights="olora")),
    "adalora": ("llama", {}, peft.AdaLoraConfig(init_r=6, target_modules=ATTENTION, total_step=9)),
    "ia3": (
        "qwen2",
        {},
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ),
    "ia3 on conv1d": ("gpt2", {}, peft.IA3Config(fan_in_fan_out=True)),
    "loha": ("llama", {}, peft.LoHaConfig(r=4, alpha=6, target_modules=ATTENTION)),
    "lokr": ("llama", {}, peft.LoKrConfig(r=2, alpha=6, decompose_both=True, target_modules=ATTENTION)),
    "whole lokr": ("llama", {}, peft.LoKrConfig(r=8, alpha=6, target_modules=ATTENTION)),
    "norms": ("llama", {}, peft.LNTuningConfig(target_modules=["input_layernorm"])),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_bakes_to_what_peft_computes(name):
    model_type, overrides, settings = ADAPTERS[name]
    model = build(model_type, **overrides)
    tuned = trained(model, settings)
    assert relative_error(output_of(model), output_of(tuned)) > 0.003
    assert_bakes(tuned)
    assert hubconv.verify("out", "adapter", onto="base").problems == []


@pytest.mark.parametrize("name", ["dora", "stacked experts", "pissa", "tied tokens"])
def test_an_adapter_streams_from_the_hub_with_its_base(name, hub):
    model_type, overrides, settings = ADAPTERS[name]
    tuned = trained(build(model_type, **overrides), settings, saving={"save_original_format": False})
    hub.add("lab/base", Path("base"))
    _name_base("lab/base")
    hub.add("me/my-adapter", Path("adapter"))
    assert_bakes(tuned, "me/my-adapter")
    assert hubconv.verify("out").problems == []
    (output,) = hubconv.convert("me/my-adapter", "fp8").outputs
    assert output.path.name == "my-adapter-FP8"
    assert "--onto hf://lab/base@" in (output.path / "README.md").read_text()


def _name_base(name):
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    write("adapter/adapter_config.json", {**settings, "base_model_name_or_path": name})


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_resized_embeddings_win(tied, saved):
    model = build("llama", tie_word_embeddings=tied)
    assert_bakes(trained(model, lora(modules_to_save=saved), tokens=100, save_embedding_layers=True))
    assert json.loads(Path("out/config.json").read_text())["vocab_size"] == 100


def test_an_embedding_that_outgrew_its_head_is_refused():
    trained(build("llama"), lora(modules_to_save=["embed_tokens"]), tokens=100, save_embedding_layers=False)
    refused("lm_head.weight is .96, 64.", "adapter")


@pytest.mark.parametrize(("model_type", "modules"), [("llama", ATTENTION), ("distilbert", ["q_lin"])])
def test_a_new_task_head_makes_another_class(model_type, modules):
    model = build(model_type, num_labels=5)
    settings = lora(task_type="SEQ_CLS", target_modules=modules)
    tuned = trained(model, settings, kind=hf.AutoModelForSequenceClassification)
    config = json.loads(Path("base/config.json").read_text())
    write("base/config.json", {key: value for key, value in config.items() if "label" not in key})
    assert_bakes(tuned)


def test_the_strength_goes_part_of_the_way_to_a_dora():
    trained(build("llama"), lora(use_dora=True))
    hubconv.convert("base", "fp32", lora="adapter", output="whole")
    hubconv.convert("base", "fp32", lora="adapter:0.5", output="half")
    base, whole = load_all("base"), load_all("whole")
    assert all(
        torch.allclose(t, (base[name] + whole[name]) / 2, atol=1e-6) for name, t in load_all("half").items()
    )


def _tokenizer(end, template):
    words = ["<pad>", "<s>", "</s>", "<end>", *"abcdefgh"]
    tokenizer = hf.GPT2Tokenizer(
        vocab={word: n for n, word in enumerate(words)}, merges=[], unk_token="<pad>"
    )
    tokenizer.add_special_tokens({"eos_token": end, "bos_token": "<s>"})
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("in_its_own_file", [True, False])
def test_the_adapters_tokenizer_template_and_end_token_win(in_its_own_file):
    trained(build("llama"), lora())
    _tokenizer("</s>", "the base's").save_pretrained("base")
    _tokenizer("<end>", "as trained").save_pretrained("adapter", save_jinja_files=in_its_own_file)
    hubconv.convert("base", "bf16", lora="adapter", output="out")
    tokenizer = hf.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<end>", "as trained")
    assert hf.GenerationConfig.from_pretrained("out").eos_token_id == [3, SMALL["eos_token_id"]]
    assert hubconv.verify("out", "base", lora="adapter").problems == []


def test_an_end_token_that_the_adapters_tokenizer_does_not_number_leaves_the_bases():
    trained(build("llama"), lora())
    Path("adapter/tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    Path("adapter/tokenizer.json").write_text('{"added_tokens": 5}')
    hubconv.convert("base", "bf16", lora="adapter", output="out")
    assert hf.GenerationConfig.from_pretrained("out").eos_token_id == SMALL["eos_token_id"]


@pytest.mark.parametrize("name", ["/content/llama", "./gone", "lab/gone", "base"])
def test_the_remedies_for_a_base_that_is_not_found_work(name):
    tuned = trained(build("llama"), lora())
    _name_base(name)
    refused("is an adapter for .*--onto.*--lora.*--for native", "adapter")
    assert all("--onto" in target.refusal for target in hubconv.inspect("adapter").targets)
    assert_bakes(tuned, onto="base")
    hubconv.convert("adapter", "bf16", loader="native", output="cast")
    assert {each.dtype for each in load_file("cast/adapter_model.safetensors").values()} == {torch.bfloat16}
    assert hubconv.verify("cast", "adapter").problems == []
    cast = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), "cast")
    assert relative_error(output_of(cast), output_of(tuned)) < 0.02


def test_a_base_is_found_by_a_relative_path_and_by_its_folder_in_the_hub_cache(hub):
    tuned = trained(build("llama"), lora())
    _tokenizer("</s>", None).save_pretrained("base")
    commit = hub.add("lab/base", Path("base")).commits[-1].sha
    for name in ("base", f"/root/.cache/huggingface/hub/models--lab--base/snapshots/{commit}"):
        _name_base(name)
        assert_bakes(tuned, overwrite=True)


def test_a_repo_cannot_choose_a_folder_on_this_machine(hub):
    trained(build("llama"), lora())
    hub.add("stranger/adapter", Path("adapter"))
    with failing("is an adapter for"):
        hubconv.convert("stranger/adapter", "bf16")


def test_an_adapter_that_names_no_base_is_cast_and_not_quantized():
    trained(build("llama"), lora())
    _name_base(None)
    refused("--lora", "adapter", "gguf:q8_0")
    hubconv.convert("adapter", "bf16", output="out")
    peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), "out")


def test_a_method_that_is_no_change_of_weights_is_refused():
    trained(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    refused("peft_type = PROMPT_TUNING", "adapter")


def test_an_adapter_beside_merged_weights_is_left_out():
    tuned = trained(build("qwen3_moe", **EXPERTS), lora())
    merged = tuned.merge_and_unload()
    merged.save_pretrained("adapter")
    assert_bakes(merged)
    assert "adapter beside the model was left out" in Path("out/README.md").read_text()


def test_an_adapter_in_a_pickle_becomes_a_gguf_that_is_named_after_it():
    tuned = trained(save_model("base", "llama"), lora(use_dora=True), safe_serialization=False)
    assert Path("adapter/adapter_model.bin").exists()
    (output,) = hubconv.convert("adapter", "gguf:f32").outputs
    assert error_in_llama_cpp(output.path / "adapter-F32.gguf", tuned) < 2e-3


def test_a_pushed_adapter_is_a_merge_of_both_and_is_not_converted_again(hub):
    trained(build("llama"), lora())
    hub.add("lab/base", Path("base"))
    _name_base("lab/base")
    hub.add("me/my-adapter", Path("adapter"))
    (first,) = hubconv.convert("me/my-adapter", "int8", push=True, token=ALICE).outputs
    (second,) = hubconv.convert("me/my-adapter", "int8", push=True, token=ALICE).outputs
    assert (first.status, second.status) == ("published", "up to date")
    card = ModelCard.load("alice/my-adapter-INT8").data
    assert (card.library_name, set(card.base_model)) == ("transformers", {"lab/base", "me/my-adapter"})
    assert hubconv.verify("alice/my-adapter-INT8").problems == []


def test_the_adapter_at_the_top_is_chosen_over_one_in_a_folder():
    tuned = trained(build("llama"), lora())
    tuned.add_adapter("ref", lora())
    tuned.save_pretrained("adapter")
    assert Path("adapter/ref/adapter_model.safetensors").exists()
    assert_bakes(tuned)
