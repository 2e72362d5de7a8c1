"""The IQ and MXFP4 targets from end to end: what llama.cpp computes with them, and what is refused."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import hubconv
from hubconv_core.blob import LocalBlob
from hubconv_core.formats import safetensors
from hubconv_core.schemes.imported.mxfp4_experts import layers_in
from hubconv_core.tables.mixes import MIXES
from hubconv_core.tables.schemes import GGUF_SCHEMES, GridBounds, LevelBounds
from hubconv_core.tensor_views import constant, edited, joined, reordered, transposed
from tests.support.files import ltx2, refused, relative_error, save, write
from tests.support.gguf_models import imatrix_for, small_llama, write_gguf
from tests.support.llama_cpp import fields_of, last_logits, tensors_of, types_of
from tests.support.tampering import awkward_rows, problems_after_rehashing

IQ_AND_MXFP4 = [mix.name for mix in MIXES if mix.name.startswith(("iq", "mx"))]
BLOCK_TYPES = [
    dtype for dtype, scheme in GGUF_SCHEMES.items() if isinstance(scheme.tolerance, LevelBounds | GridBounds)
]


def convert(source, mix, **options):
    (output,) = hubconv.convert(source, f"gguf:{mix}", output="out.gguf", overwrite=True, **options).outputs
    assert hubconv.verify("out.gguf", source).problems == []
    return " ".join(output.notes)


def values_of(path, name):
    tensor = tensors_of(path)[name]
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def test_llama_cpp_runs_each_and_hubconv_reads_it_back():
    source = small_llama("tiny-F16.gguf", experts=2)
    targets = [f"gguf:{mix}" for mix in IQ_AND_MXFP4]
    hubconv.convert(source, targets, imatrix=imatrix_for(source, "imatrix.gguf"), output="out")
    assert hubconv.verify("out", source).problems == []
    original = last_logits(source, "hi")[0]
    name = "blk.0.ffn_up_exps.weight"
    for mix in IQ_AND_MXFP4:
        path = f"out/tiny-{mix.upper()}.gguf"
        assert mix.upper() in gguf.LlamaFileType(fields_of(path)["general.file_type"]).name
        convert(path, "f32")
        assert np.array_equal(values_of("out.gguf", name), values_of(path, name))
        logits = last_logits(path, "hi")[0]
        # llama.cpp rounds the inputs of a quantized layer to 8 bits.
        assert relative_error(logits, last_logits("out.gguf", "hi")[0]) < 0.06, mix
        # Random weights lose much, but unrelated logits would be 1.4 apart.
        assert relative_error(logits, original) < (0.25 if "4" in mix else 1), mix
    assert "IQ2_XXS" in hubconv.inspect("out/tiny-IQ2_XXS.gguf").parts[0].dtypes


def test_the_coarsest_types_need_an_entry_for_each_layer():
    source = small_llama("tiny.gguf", layers=2)
    advice = "would ruin this model without an importance matrix. Add --imatrix auto"
    refused(advice, source, "gguf:iq2_m")
    refused(advice, source, "gguf:q8_0", tensor_type="*.ffn_up=iq3_xxs")
    refusals = {each.target: each.refusal for each in hubconv.inspect(source).targets}
    assert refusals["gguf:iq3_m"] is None
    assert "importance matrix" in refusals["gguf:iq3_xs"]
    partial = imatrix_for(source, "imatrix.gguf", without=["blk.1.ffn_up"])
    remedy = "blk.1.ffn_up.weight=q4_k"
    refused(
        f"nothing for blk.1.ffn_up.weight.* --tensor-type {remedy}", source, "gguf:iq2_m", imatrix=partial
    )
    convert(source, "iq2_m", imatrix=partial, tensor_type=remedy)
    assert types_of("out.gguf")["blk.1.ffn_up.weight"] == "Q4_K"


def test_layers_that_only_draft_tokens_get_a_type_that_needs_no_entry():
    source = small_llama("tiny.gguf", layers=2, nextn_predict_layers=1)
    notes = convert(source, "iq2_xs", imatrix=imatrix_for(source, "imatrix.gguf", without=["blk.1."]))
    assert "No importance matrix measures blk.1." in notes
    assert [types_of("out.gguf")[f"blk.{layer}.ffn_up.weight"] for layer in (0, 1)] == ["IQ2_XS", "Q4_K"]


def test_mxfp4_is_refused_for_a_model_without_experts_unless_a_tensor_is_to_have_it():
    source = small_llama("tiny.gguf")
    refused("has none, so the file would be all Q8_0. Use --to gguf:iq4_xs", source, "gguf:mxfp4")
    convert(source, "mxfp4", tensor_type="*.ffn_up=mxfp4")
    assert [types_of("out.gguf")[f"blk.0.ffn_{name}.weight"] for name in ("up", "down")] == ["MXFP4", "Q8_0"]


def test_experts_that_are_mxfp4_stay_so():
    source = small_llama("tiny.gguf", experts=2, has_mxfp4_experts=True)
    name = "blk.0.ffn_up_exps.weight"
    for mix in ("f16", "bf16", "q8_0", "q2_k"):
        assert "3 tensors of experts kept the source's MXFP4" in convert(source, mix)
        assert np.array_equal(tensors_of("out.gguf")[name].data, tensors_of(source)[name].data)
    assert types_of("out.gguf")["blk.0.attn_q.weight"] == "Q2_K"
    for mix, options, dtype in (("f32", {}, "F32"), ("f16", {"tensor_type": "*_exps=q4_0"}, "Q4_0")):
        assert "kept the source's" not in convert(source, mix, **options)
        assert types_of("out.gguf")[name] == dtype


def test_views_of_gpt_oss_experts_are_known_as_mxfp4_until_other_values_join_them():
    stored = {"up_proj_blocks": (2, 4, 1, 16), "up_proj_scales": (2, 4, 1)}
    path = save(
        "x.safetensors", {name: torch.ones(shape, dtype=torch.uint8) for name, shape in stored.items()}
    )
    (decoded,) = layers_in(safetensors.read(LocalBlob(path.name, path)).tensors, {}, "BF16")
    expert = transposed(joined("expert", (32, 4), [(decoded.weight, range(128))]))
    view = reordered(expert, 32, np.array([0, 2, 1, 3]))
    assert view.is_decoded_from("MXFP4")
    assert not view.is_decoded_from("Q4_0")
    changed = edited(view, "sum", [constant("bias", [1.0])], lambda values, _rows, bias: values + bias)
    assert not changed.is_decoded_from("MXFP4")


@pytest.mark.parametrize(
    ("loader", "reason"), [("comfyui", "only on the CPU"), ("diffusers", "but not the IQ2")]
)
def test_a_denoiser_gets_only_the_types_that_its_loader_unpacks(loader, reason):
    source = save("in.safetensors", ltx2(256))
    for mix in ("iq3_m", "mxfp4"):
        refused(f"unpacks the K and IQ4 types.*{reason}", source, f"gguf:{mix}", loader=loader)
    refused("Only llama.cpp unpacks IQ3_S", source, "gguf", loader=loader, tensor_type="*.to_q=iq3_s")


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_verify_passes_awkward_values_and_finds_damaged_ones(dtype):
    rows = awkward_rows(np.random.default_rng(0)).numpy().astype(np.float16)
    Path("source").mkdir()
    # Only the second has an entry.
    tensors = {"output.weight": rows, "blk.0.ffn_up.weight": rows}
    source = write_gguf("source/tiny.gguf", "llama", tensors, block_count=1)
    imatrix = imatrix_for(source, "imatrix.gguf")
    for options in ({"tensor_type": f"*={dtype}", "imatrix": imatrix}, {"tensor_type": f"output={dtype}"}):
        hubconv.convert("source", "gguf:f16", output="out", overwrite=True, **options)
        assert hubconv.verify("out", "source").problems == []
    path = Path("out/tiny-F16.gguf")
    intact = path.read_bytes()
    start = tensors_of(path)["output.weight"].data_offset
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]][1]
    block = np.frombuffer(intact[start : start + size], np.uint8)
    for damaged in (block * 0, np.r_[block[:8], ~block[8:]]):
        write(path, intact[:start] + damaged.tobytes() + intact[start + size :])
        assert "output.weight" in problems_after_rehashing()
