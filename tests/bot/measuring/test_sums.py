"""What `hubconv imatrix` measures, judged by llama-imatrix and by a whole model under plain autograd."""

import numpy as np
import pytest
import torch
from tokenizers import pre_tokenizers, processors
from transformers import AutoTokenizer

import hubconv
from hubconv.measuring.running import layers, passes
from hubconv_core.tensor import Reader
from tests.support.files import llama_lora, write
from tests.support.importance import distance, importances_of
from tests.support.language_models import CASES
from tests.support.llama_cpp import PROSE, byte_level_tokenizer, run, save_model, tensors_of
from tests.support.measuring import CHUNK, SHORT_CONTEXT, WholeModel, arrays_in, chunks_of, measured, sums_in

pytestmark = pytest.mark.usefixtures("_library_in_this_process")
# Each has a way of its own to store, stack, cut, order or multiply by its weights.
KINDS = [
    *(
        "llama, tied, with biases",
        "mixtral",
        "qwen3_5_moe",
        "qwen3_vl_moe",
        "qwen3_next",
        "gemma2",
        "gemma3n",
    ),
    *("gemma4_text, moe", "phi3", "gpt2", "gpt_neox", "gpt_oss", "llama4", "lfm2_moe", "nemotron_h"),
]


def tokens_in(folder):
    return AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text()[:900])


def saved(case, **changes):
    model_type, settings = CASES[case]
    return save_model("source", model_type, **settings | changes)


def assert_near(found, expected, tolerance=1e-3):
    assert np.linalg.norm(found.ravel() - np.ravel(expected)) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("case", KINDS)
def test_input_sums_are_those_of_llama_imatrix(case):
    saved(case)
    result = measured(text=write("text.txt", PROSE.read_text()[:1400]))
    hubconv.convert("source", "gguf:f32", output="wide.gguf")
    length = result.tokens // result.chunks
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", length, "-b", length)
    options = ("-o", "theirs.gguf", "--process-output", "--no-ppl")
    run("llama-imatrix", "-m", "wide.gguf", "-f", "text.txt", *exact, *options)
    for suffix in (".in_sum2", ".counts"):
        ours = sums_in("imatrix.gguf", suffix)
        theirs = sums_in("theirs.gguf", suffix)
        assert len(theirs) > 5
        for name, expected in theirs.items():
            assert ours[name].shape == expected.shape, name
            assert_near(ours[name], expected, 0.02)


@pytest.mark.parametrize(
    "case", ["llama, tied, with biases", "mixtral", "qwen3_moe", "gemma3_text", "phi3", "gpt_neox"]
)
def test_a_layer_at_a_time_equals_the_whole_model(case):
    model = saved(case, **SHORT_CONTEXT)
    measured()
    whole = WholeModel(model, chunks_of(tokens_in("source")))
    hubconv.convert("source", "gguf:f32", output="wide.gguf")
    stored = tensors_of("wide.gguf")
    stored.setdefault("output.weight", stored["token_embd.weight"])
    inputs = sums_in("imatrix.gguf", ".in_sum2")
    gradients = sums_in("imatrix.gguf", ".out_sum2")
    assert gradients.keys() == {name for name in stored if stored[name].data.ndim > 1} - {"token_embd.weight"}
    for name, sums in gradients.items():
        for expert, matrix in enumerate(stored[name].data.reshape(len(sums), sums.shape[1], -1)):
            assert_near(inputs[name][expert], whole.inputs[matrix[0].tobytes()])
            assert_near(sums[expert], [whole.gradients[row.tobytes()] for row in matrix])


@pytest.mark.parametrize("case", ["gemma4"])
def test_gradients_pass_through_what_a_model_does_between_its_layers(case):
    model = saved(case, **SHORT_CONTEXT)
    measured()
    whole = WholeModel(model, chunks_of(tokens_in("source")))
    down = model.get_decoder().layers[0].mlp.down_proj.weight.detach().numpy()
    found = sums_in("imatrix.gguf", ".out_sum2")["blk.0.ffn_down.weight"]
    assert_near(found, [whole.gradients[row.tobytes()] for row in down])


@torch.no_grad()
@pytest.mark.parametrize(
    ("entry", "weight", "least_share"),
    [
        ("blk.1.ffn_down", "model.layers.1.mlp.down_proj", 0.75),
        ("output", "lm_head", 0.75),
        ("token_embd", "model.embed_tokens", 0.75),
        # It counts each token apart, and these errors add up over the tokens that attention mixes.
        ("blk.0.attn_v", "model.layers.0.self_attn.v_proj", 0.4),
    ],
)
def test_a_sensitivity_foretells_the_kl_of_noise_in_that_weight(entry, weight, least_share):
    model = saved("llama", **SHORT_CONTEXT, tie_word_embeddings=False)
    measured()
    chunks = chunks_of(tokens_in("source"))
    before = model(chunks).logits.log_softmax(-1)
    values = model.get_submodule(weight).weight
    original = values.clone()
    generator = torch.Generator().manual_seed(0)
    divergences = []
    for _ in range(4):
        values.copy_(original * (1 + 0.05 * torch.randn(values.shape, generator=generator)))
        after = model(chunks).logits.log_softmax(-1)
        divergences.append((before.exp() * (before - after)).sum(-1).mean())
    foretold = arrays_in("imatrix.gguf")[f"{entry}.weight.sensitivity"].sum() * 0.05**2
    assert least_share < foretold / np.mean(divergences) < 1.25


@pytest.mark.parametrize("case", ["llama", "gemma4"])
def test_each_block_is_read_at_most_twice_and_alone(case, monkeypatch):
    saved(case, **SHORT_CONTEXT)
    loads = []
    fill = layers.LayeredModel._fill

    def watched(model, slots):
        holding = [
            block
            for block in model.blocks
            if any(each.stride(-1) for each in block.module.parameters() if each.ndim > 1)
        ]
        assert holding == []
        loads.extend(slots)
        fill(model, slots)

    monkeypatch.setattr(layers.LayeredModel, "_fill", watched)
    assert measured().chunks > 10
    assert max(map(loads.count, loads)) == 2


def test_the_text_is_cut_as_tokenizer_json_and_llama_imatrix_cut_it():
    saved("llama", **SHORT_CONTEXT)
    tokenizer = byte_level_tokenizer()
    # transformers' class for GPT-2 would drop this first step, which SmolLM2 has.
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save("source/tokenizer.json")
    write("source/tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>"})
    measured(text=write("text.txt", PROSE.read_text()[:600] + " It was 1234." * 30))
    hubconv.convert("source", "gguf:f32", output="wide.gguf")
    run("llama-imatrix", "-m", "wide.gguf", "-f", "text.txt", "-c", CHUNK, "-b", CHUNK, "-o", "theirs.gguf")
    ours, theirs = (
        sums_in(path, ".in_sum2")["blk.0.attn_q.weight"] for path in ("imatrix.gguf", "theirs.gguf")
    )
    assert_near(ours, theirs, 1e-4)


def test_several_passes_give_the_sums_of_one(monkeypatch):
    saved("mixtral", **SHORT_CONTEXT)
    measured(output="one.gguf")
    monkeypatch.setattr(passes, "_MOST_CHUNKS", 5)
    measured(output="three.gguf")
    three = arrays_in("three.gguf")
    for name, expected in arrays_in("one.gguf").items():
        assert_near(three[name], expected, 1e-5)


def test_it_measures_the_model_with_its_lora():
    saved("llama", **SHORT_CONTEXT, hidden_size=64, intermediate_size=64)
    hubconv.convert("source", "fp32", lora=llama_lora("style"), output="baked")
    measured(output="plain.gguf")
    measured(lora="style", output="with.gguf")
    measured("baked", output="baked.gguf")
    plain, found, baked = (sums_in(f"{name}.gguf", ".in_sum2") for name in ("plain", "with", "baked"))
    assert_near(found["blk.0.ffn_down.weight"], baked["blk.0.ffn_down.weight"], 1e-5)
    assert distance(found["blk.0.ffn_down.weight"], plain["blk.0.ffn_down.weight"]) > 0.03


def test_a_gguf_and_a_repo_on_the_hub_measure_as_the_folder_does(hub):
    saved("llama", **SHORT_CONTEXT)
    hub.add("lab/model", write("source/README.md", "A model.").parent)
    hubconv.convert("source", "gguf:f32", output="wide.gguf")
    expected = arrays_in(measured().path)
    for source in ("lab/model", "wide.gguf"):
        found = arrays_in(measured(source, output="other.gguf", overwrite=True).path)
        assert found.keys() == expected.keys()
        for name in expected:
            assert_near(found[name], expected[name], 1e-4)


@pytest.mark.parametrize("case", ["llama", "mixtral", "qwen3_moe"])
def test_a_model_that_has_no_gguf_still_serves_other_formats(case, monkeypatch):
    monkeypatch.setattr("hubconv.measuring.arrangement.architecture_for", refuse)
    model = saved(case, **SHORT_CONTEXT)
    result = measured()
    whole = WholeModel(model, chunks_of(tokens_in("source")))
    importances, tensors = importances_of("source", result.path)
    matrices = [each for name, each in tensors.items() if ".layers." in name and len(each.shape) == 2]
    assert len(matrices) >= 14
    for tensor in matrices:
        expected = whole.inputs[tensor.values(Reader(), range(tensor.shape[1])).tobytes()]
        assert_near(importances.of(tensor).of_matrix(0, tensor.shape[1]), expected)
        assert importances.sensitivity_of(tensor) > 0


def refuse(_config):
    raise hubconv.HubconvError("No GGUF.")


def test_experts_that_no_token_reached_are_reported():
    model = saved("deepseek_v3", **SHORT_CONTEXT)
    model.model.layers[1].mlp.gate.e_score_correction_bias[[2, 3]] = -100
    model.save_pretrained("source")
    result = measured()
    assert result.unreached_experts == {1: [2, 3]}
    assert "No token reached 2 of the experts: 2, 3 in layer 1." in result.notes[0]
    counts = arrays_in(result.path)["blk.1.ffn_down_exps.weight.counts"]
    assert counts.sum() == 3 * result.chunks * CHUNK


@pytest.mark.parametrize("case", ["llama, tied, with biases", "mixtral", "deepseek_v3"])
def test_llama_quantize_takes_the_file(case):
    saved(case, **SHORT_CONTEXT, hidden_size=256, intermediate_size=256)
    measured()
    hubconv.convert("source", "gguf:f16", output="wide.gguf")
    # It refuses this type for any matrix that has no importance.
    run("llama-quantize", "--imatrix", "imatrix.gguf", "wide.gguf", "small.gguf", "IQ2_XS")
    assert "IQ2_XS" in {tensor.tensor_type.name for tensor in tensors_of("small.gguf").values()}
