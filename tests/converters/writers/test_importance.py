"""Which entry of an importance matrix each weight gets."""

from pathlib import Path

import numpy as np
import pytest

import hubconv
from hubconv_core.tensor import Reader
from tests.support.files import failing, randn, save, write
from tests.support.importance import InputSums, distance, importances_of, run_imatrix, uneven, write_imatrix
from tests.support.language_models import CASES
from tests.support.llama_cpp import save_model

# With three value heads to a key head, llama.cpp's order is not its own inverse.
SIX_HEADS = {"linear_num_value_heads": 6}


@pytest.mark.usefixtures("_library_in_this_process")
@pytest.mark.parametrize(
    ("case", "changes", "form"),
    [
        ("llava", {}, "gguf"),
        ("mixtral", {}, "dat"),
        ("qwen3_5_moe", SIX_HEADS, "gguf"),
        ("qwen3_5_moe, fused", SIX_HEADS, "dat"),
        ("gemma4", {}, "gguf"),
        ("gemma4_text, moe", {}, "gguf"),
        ("lfm2", {}, "gguf"),
    ],
)
def test_each_matrix_gets_the_inputs_that_transformers_gives_it(case, changes, form):
    model_type, settings = CASES[case]
    model = save_model("source", model_type, **settings | changes)
    hubconv.convert("source", "gguf:f32", output="model.gguf")
    seen = InputSums(model, run_imatrix("model.gguf", "imatrix", form))
    importances, tensors = importances_of("source", Path("imatrix"))
    compared = 0
    for name, tensor in tensors.items():
        if len(tensor.shape) != 2 or ".layers." not in name:
            continue
        expected = seen.of(tensor.values(Reader(), range(tensor.count)).reshape(tensor.shape))
        found = importances.of(tensor)
        if "vision" in name:
            assert found is None, name
        elif expected is not None:
            assert distance(found.of_matrix(0, tensor.shape[1]), expected) < 0.01, name
            compared += 1
    assert compared >= 12


def looked_up(shapes, entries, **config):
    """Gives each weight's importance, with a row for each matrix in it, and the notes."""
    save("source/model.safetensors", {name: randn(*shape) for name, shape in shapes.items()})
    write("source/config.json", config)
    importances, tensors = importances_of("source", write_imatrix(Path("imatrix.gguf"), entries))
    found = {}
    for name, tensor in tensors.items():
        if importance := importances.of(tensor):
            matrices = range(int(np.prod(tensor.shape[:-2])))
            found[name] = np.stack([importance.of_matrix(each, tensor.shape[-1]) for each in matrices])
    return found, importances.notes()


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("layers.0.self_attn.k_proj", "attn_qkv"),
        ("model.layers.0.self_attn.qkv_proj", "attn_q"),
        ("model.language_model.layers.0.mlp.gate_up_proj", "ffn_gate"),
        ("language_model.model.layers.0.mlp.gate_proj", "ffn_up"),
        ("thinker.model.layers.0.mlp.shared_experts.down_proj", "ffn_down_shexp"),
        ("transformer.h.0.self_attention.query_key_value", "attn_qkv"),
        ("gpt_neox.layers.0.mlp.dense_4h_to_h", "ffn_down"),
        ("backbone.layers.0.mixer.out_proj", "ssm_out"),
        ("model.layers.0.self_attn.q_b_proj", "attn_q_b"),
        ("model.layers.0.self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
        ("model.layers.0.linear_attn.in_proj_z", "attn_qkv_gate"),
    ],
)
def test_a_layer_takes_the_entry_for_its_input(name, role):
    entries = {f"blk.0.{role}": uneven(16), "blk.0.attn_output": uneven(16, seed=1)}
    found, notes = looked_up({f"{name}.weight": (8, 16)}, entries)
    assert np.array_equal(found[f"{name}.weight"], [uneven(16)])
    assert notes == []


@pytest.mark.parametrize("stack", ["mlp.switch_mlp", "experts.switch_glu"])
def test_each_expert_of_a_stack_has_its_own_and_an_idle_one_has_ones(stack):
    sums = uneven(3, 16)
    sums[1] = 0
    name = f"language_model.model.layers.0.{stack}.up_proj.weight"
    found, _ = looked_up({name: (3, 8, 16)}, {"blk.0.ffn_gate_up_exps": sums})
    assert np.array_equal(found[name], [sums[0], np.ones(16), sums[2]])


@pytest.mark.parametrize("text", ["model", "a_new_wrapper.lm"])
def test_other_stacks_of_blocks_take_no_entry(text):
    stacks = (text, "model.audio_tower", "vision_tower.transformer", "mtp")
    shapes = {f"{stack}.layers.0.mlp.up_proj.weight": (8, 16) for stack in stacks}
    found, [note] = looked_up(shapes | {f"{text}.embed_tokens.weight": (8, 16)}, {"blk.0.ffn_up": uneven(16)})
    assert list(found) == [f"{text}.layers.0.mlp.up_proj.weight"]
    assert "imatrix.gguf has nothing for" in note
    assert "audio_tower" in note
    assert "embed_tokens" not in note


@pytest.mark.parametrize(
    ("names", "entry", "config", "expected"),
    [
        (["lm_head", "model.embed_tokens"], "output", {}, ["lm_head.weight"]),
        (["model.embed_tokens"], "output", {"tie_word_embeddings": True}, ["model.embed_tokens.weight"]),
        (["model.embed_tokens"], "token_embd", {}, ["model.embed_tokens.weight"]),
        (["model.embed_tokens"], "output", {"tie_word_embeddings": False}, []),
    ],
)
def test_the_head_or_else_a_tied_embedding_takes_the_output_entry(names, entry, config, expected):
    shapes = {f"{name}.weight": (8, 16) for name in [*names, "model.layers.0.mlp.up_proj"]}
    found, _ = looked_up(shapes, {"blk.0.ffn_up": uneven(16, seed=1), entry: uneven(16)}, **config)
    assert [name for name in found if np.array_equal(found[name], [uneven(16)])] == expected


def test_qwen3_next_keeps_the_order_of_its_value_heads():
    shapes = {f"model.layers.0.linear_attn.{name}.weight": (8, 24) for name in ("in_proj_qkvz", "out_proj")}
    found, _ = looked_up(shapes, {"blk.0.ssm_out": uneven(24)}, linear_num_key_heads=2, **SIX_HEADS)
    assert np.array_equal(found["model.layers.0.linear_attn.out_proj.weight"], [uneven(24)])


def up_projections(layers):
    return {f"model.layers.{layer}.mlp.up_proj.weight": (8, 16) for layer in range(layers)}


def up_entries(layers, width=16):
    return {f"blk.{layer}.ffn_up": uneven(width) for layer in range(layers)}


TWO_EXPERTS = {f"model.layers.0.mlp.experts.{number}.up_proj.weight": (8, 16) for number in range(2)}


@pytest.mark.parametrize(
    ("shapes", "entries", "message"),
    [
        (
            up_projections(2),
            up_entries(2, width=32),
            "32 values for .* and not 16, so it was made for another",
        ),
        (up_projections(2), up_entries(3), "measures 3 layers and .* has 2, so it was made for another"),
        (up_projections(3), up_entries(2), "measures 2 layers and .* has 3"),
        (TWO_EXPERTS, {"blk.0.ffn_up_exps": uneven(4, 16)}, "64 values for .* and not 32"),
        (up_projections(1), {"blk.0.attn_q": uneven(16)}, "nothing for any layer.*Measure this model"),
        ({"vision.layers.0.mlp.up_proj.weight": (8, 16)}, up_entries(1), "finds none.*Leave --imatrix out"),
        (up_projections(1), {"blk.0.ffn_up": -uneven(16)}, "negative or non-finite"),
    ],
)
def test_a_file_for_another_model_is_refused(shapes, entries, message):
    with failing(message):
        looked_up(shapes, entries)


def test_blocks_that_predict_further_tokens_may_be_on_either_side():
    found, [note] = looked_up(up_projections(3), up_entries(2), num_hidden_layers=2)
    assert len(found) == 2
    assert "model.layers.2.mlp.up_proj.weight, which got the plain fit" in note
    found, notes = looked_up(up_projections(2), up_entries(3) | {"blk.2.nextn.eh_proj": uneven(32)})
    assert (len(found), notes) == (2, [])
