"""Each tensor's type in each GGUF mix, judged by llama-quantize."""

import re
from pathlib import Path

import numpy as np
import pytest

import hubconv
from hubconv.job.access import Access
from hubconv.job.opening import open_source
from hubconv.job.request import Request
from hubconv_core.blob import LocalBlob
from hubconv_core.tables.mixes import MIXES
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS
from tests.support.gguf_models import ATTENTION, FEED_FORWARD, imatrix_for, write_gguf
from tests.support.language_models import GEMMA4, WIDE
from tests.support.llama_cpp import run, save_model

# A line of a dry run. It ends with the new type, if there is one.
_PLANNED = re.compile(r"\] (\S+) +- \[[^]]*\], type = +(\w+),(?s:.*?)size = [^(\n]*(?:\((\w+)\))?")
QUANTIZED_MIXES = [mix for mix in MIXES if mix.base.quantizes]


def matrices(names, *shape, dtype=np.float16):
    return {f"{name}.weight": np.zeros(shape or (2, 256), dtype) for name in names}


def in_layers(layers, tensors, prefix="blk"):
    return {f"{prefix}.{layer}.{name}": tensor for layer in layers for name, tensor in tensors.items()}


def experts(count):
    stacks = matrices([f"{name}_exps" for name in FEED_FORWARD], count, 2, 256)
    return stacks | matrices(["ffn_gate_inp"], count, 256, dtype=np.float32)


DENSE = matrices([*ATTENTION, *FEED_FORWARD])
UNTIED = matrices(["token_embd", "output"])
SHARED = matrices(f"{name}_shexp" for name in FEED_FORWARD)
LATENT = matrices(["attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_output"])
T5_BLOCK = matrices(["attn_q", "attn_k", "attn_v", "attn_o", *FEED_FORWARD])
MLA_KEYS = {
    "block_count": 17,
    "leading_dense_block_count": 1,
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 256,
    "attention__q_lora_rank": 256,
    "attention__kv_lora_rank": 256,
}
MLA_REST = UNTIED | in_layers([0], matrices(FEED_FORWARD)) | in_layers(range(1, 17), experts(4) | SHARED)
# llama-quantize reads a model's keys and its tensors' names, and never checks that they agree.
OUTLINES = {
    "few key heads": (
        "llama",
        UNTIED | in_layers(range(17), DENSE),
        {"block_count": 17, "attention__head_count_kv": 1},
    ),
    "tied, with misfit rows": (
        "llama",
        matrices(["token_embd"], 2, 96)
        | in_layers(range(8), matrices([*ATTENTION, "ffn_down"], 2, 96) | matrices(["ffn_up"])),
        {"block_count": 8},
    ),
    "70B": (
        "qwen2",
        UNTIED | in_layers(range(80), matrices(["attn_v"])),
        {"block_count": 80, "attention__head_count_kv": 1},
    ),
    "8 experts": (
        "llama",
        UNTIED | in_layers(range(9), matrices(ATTENTION) | experts(8)),
        {"block_count": 9, "expert_count": 8, "expert_used_count": 2},
    ),
    "latent attention": (
        "deepseek2",
        MLA_REST | in_layers(range(17), LATENT | matrices(["attn_kv_b"])),
        MLA_KEYS,
    ),
    "absorbed latent attention": (
        "deepseek2",
        MLA_REST
        | in_layers(range(17), LATENT | matrices(["attn_k_b"], 4, 2, 128) | matrices(["attn_v_b"], 4, 2, 256))
        | in_layers(range(17), matrices(["indexer.attn_k", "indexer.attn_q_b"]))
        | in_layers(range(17), matrices(["indexer.proj"], dtype=np.float32)),
        MLA_KEYS | {"attention__head_count_kv": 1},
    ),
    "falcon": (
        "falcon",
        UNTIED | in_layers(range(17), matrices(["attn_qkv", "attn_output", "ffn_up", "ffn_down"])),
        {"block_count": 17},
    ),
    "t5": (
        "t5",
        UNTIED
        | in_layers(range(12), T5_BLOCK, "enc.blk")
        | in_layers(range(12), T5_BLOCK | matrices(["cross_attn_k", "cross_attn_v"]), "dec.blk")
        | matrices(["enc.blk.0.attn_rel_b"], 32, 4, dtype=np.float32),
        {"block_count": 12, "attention__relative_buckets_count": 32},
    ),
    "layers of one kind each, and tensors outside them": (
        "llama",
        matrices(["token_embd", "cls", "dense_2", "altup_proj", "blk.0.laurel_l", "blk.0.time_mix_key"])
        | matrices(["position_embd", "token_types", "blk.0.ssm_norm", "blk.0.ssm_conv1d"], dtype=np.float32)
        | {"blk.0.ssm_a": np.zeros((2, 256), np.float32)}
        | in_layers(range(0, 24, 3), matrices(["ssm_in", "ssm_out"]))
        | in_layers(range(1, 24, 3), matrices(ATTENTION))
        | in_layers(range(2, 24, 3), matrices(["ffn_up", "ffn_down"])),
        {"block_count": 24},
    ),
}


def their_types(model, mix, imatrix):
    """Gives None if llama-quantize would demand an importance matrix."""
    options = ("--imatrix", imatrix) if imatrix else ()
    name = mix.file_type.removeprefix("MOSTLY_") if mix.file_type else mix.name.upper()
    result = run("llama-quantize", "--dry-run", *options, model, name)
    if not imatrix and "will require an imatrix" in result.stderr:
        return None
    return {name: (new or old).upper() for name, old, new in _PLANNED.findall(result.stderr)}


def our_types(planner, mix, imatrix):
    recipe = Recipe(imatrix=imatrix and LocalBlob(imatrix.name, imatrix))
    try:
        output = planner.plan(TARGETS[f"gguf:{mix.name}"], None, recipe)
    except hubconv.HubconvError as refusal:
        if "without an importance matrix" in str(refusal):
            return None
        raise
    return {
        item.tensor.name: item.specs[0].dtype for file in output.files if file.part for item in file.items
    }


def assert_same_types(model, source, imatrices):
    planner = open_source(Request(source=source, to=("gguf",)), Access()).planner
    for mix in QUANTIZED_MIXES:
        for imatrix in imatrices:
            theirs = their_types(model, mix, imatrix)
            if mix.beside_experts:
                if not any("_exps." in name for name in theirs):
                    continue
                # b9222 takes these for experts, since they have three axes. Later versions do not.
                theirs |= {name: "Q8_0" for name in theirs if re.search(r"attn_[kv]_b\.", name)}
            assert our_types(planner, mix, imatrix) == theirs, (mix.name, imatrix)


@pytest.mark.slow
@pytest.mark.parametrize("outline", OUTLINES)
def test_each_mix_picks_llama_quantizes_types(outline):
    architecture, tensors, keys = OUTLINES[outline]
    model = write_gguf("model.gguf", architecture, tensors, **keys)
    imatrices = [imatrix_for(model, Path("imatrix.gguf"))]
    # No rule asks about both an importance matrix and the architecture.
    if architecture == "llama":
        imatrices.append(None)
    assert_same_types(model, model, imatrices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_5_moe_text", {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}),
        ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 64}),
        ("lfm2", {}),
    ],
)
def test_so_does_a_model_from_transformers(model_type, settings):
    save_model("source", model_type, **WIDE | settings)
    hubconv.convert("source", "gguf:f16", output="model.gguf")
    assert_same_types("model.gguf", "source", [imatrix_for("model.gguf", Path("imatrix.gguf"))])
