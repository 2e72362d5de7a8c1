"""GGUF files, judged by gguf-py, diffusers and llama.cpp."""

import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from diffusers import GGUFQuantizationConfig

import hubconv
from hubconv_core.tables.mixes import MIXES
from hubconv_core.tables.schemes import ONLY_FOR_LLAMA_CPP
from hubconv_core.tables.targets import TARGETS
from tests.hub import ALICE
from tests.support import diffusers_models
from tests.support.files import (
    blocks,
    load_all,
    ltx2,
    randn,
    refused,
    relative_error,
    save,
    snippets,
    write,
)
from tests.support.gguf_models import small_llama
from tests.support.llama_cpp import fields_of, last_logits, tensors_of, types_of

BLOCK = "transformer_blocks.0."


def to_gguf(source, dtype, **options):
    hubconv.convert(source, f"gguf:{dtype}", output="out.gguf", overwrite=True, **options)
    assert hubconv.verify("out.gguf", source).problems == []
    return "out.gguf"


@pytest.mark.parametrize("family", ["flux", "wan", "ltx-video", "sd3", "qwen-image"])
def test_diffusers_runs_them(family):
    small, inputs = diffusers_models.build(family)
    wider = {
        "num_attention_heads": 16,
        "ffn_dim": 256,
        "caption_projection_dim": 256,
        "cross_attention_dim": 256,
    }
    wider |= {"attention_head_dim": 16}
    model = (
        type(small)
        .from_config({**small.config, **{k: v for k, v in wider.items() if k in small.config}})
        .eval()
    )
    model.save_pretrained("source")
    expected = diffusers_models.output_of(model, inputs)
    errors = []
    limits = {"f16": 0.0003, "q8_0": 0.005, "q6_k": 0.013, "q4_k_s": 0.055, "q4_0": 0.094}
    if family == "flux":
        limits |= {"iq4_xs": 0.06, "iq4_nl": 0.06}
    for dtype, limit in limits.items():
        path = to_gguf("source", dtype, loader="diffusers")
        stored = tensors_of(path).values()
        assert (
            sum(t.n_elements for t in stored if t.tensor_type.name == TARGETS[f"gguf:{dtype}"].scheme.dtype)
            > 0.5 * model.num_parameters()
        )
        settings = GGUFQuantizationConfig(compute_dtype=torch.float32)
        loaded = type(model).from_single_file(
            path, config="source", quantization_config=settings, dtype=torch.float32
        )
        errors.append(relative_error(diffusers_models.output_of(loaded, inputs), expected) / limit)
    assert 0 < min(errors) <= max(errors) <= 1


def test_every_type_from_one_read_into_one_repo(hub, scratch):
    size = (
        save("source/ltx-2-bf16.safetensors", ltx2(width=256), {"config": '{"transformer": {}}'})
        .stat()
        .st_size
    )
    hub.add("lab/ltx", Path("source"))
    mixes = [mix.name for mix in MIXES if mix.base not in ONLY_FOR_LLAMA_CPP]
    plan = hubconv.convert("lab/ltx", [f"GGUF:{name}" for name in mixes], dry_run=True)
    hub.calls.clear()
    hubconv.convert("lab/ltx", [f"GGUF:{name}" for name in mixes], push=True, token=ALICE)
    assert hub.bytes_served("GET /cdn/.*safetensors") < size
    files = hub.repos["alice/ltx-GGUF"].files
    for name, planned in zip(mixes, plan.outputs, strict=True):
        path = write("x.gguf", files[f"ltx-2-{name.upper()}.gguf"])
        fields = fields_of(path)
        assert (fields["general.architecture"], fields["config"]) == ("ltxv", '{"transformer": {}}')
        assert gguf.LlamaFileType(fields["general.file_type"]).name.endswith(name.upper())
        assert path.stat().st_size == planned.weight_bytes
        assert f"| `gguf:{name}` | comfyui |" in files["README.md"].decode()
    assert "Bits per weight" in files["README.md"].decode()
    assert hubconv.verify("alice/ltx-GGUF").problems == []
    assert hubconv.convert("lab/ltx", "gguf", push=True, token=ALICE).outputs[0].status == "up to date"


def test_mixes_fallbacks_and_overrides():
    extra = {
        "attn1.to_v": (256, 256),
        "odd": (64, 96),
        "odder": (64, 50),
        "conv": (8, 8, 2, 3, 3),
        "tiny": (4, 256),
    }
    source = {
        **ltx2(256, prefix=""),
        **{f"{BLOCK}{name}.weight": randn(*shape) for name, shape in extra.items()},
    }
    save(
        "in.safetensors",
        {name if "vae" in name else f"model.diffusion_model.{name}": t for name, t in source.items()},
    )
    types = types_of(
        to_gguf("in.safetensors", "Q4-K-M", tensor_type=["*.ff.net.0.proj=q2_k", "*0.ff.*=q8_0"])
    )
    assert {name.removeprefix(BLOCK): dtype for name, dtype in types.items() if name.startswith(BLOCK)} == {
        "attn1.to_q.weight": "Q4_K",
        "attn1.to_v.weight": "Q6_K",
        "ff.net.0.proj.weight": "Q8_0",
        "odd.weight": "Q5_0",
        "odder.weight": "F16",
        **dict.fromkeys(("conv.weight", "tiny.weight", "attn1.to_q.bias", "scale_shift_table"), "F32"),
    }
    assert (types["patchify_proj.weight"], [name for name in types if "vae" in name]) == ("F16", [])
    assert tensors_of("out.gguf")[f"{BLOCK}conv.weight"].data.shape == (8, 8, 2, 3, 3)


def test_the_diffusers_snippet_runs(hub, scratch):
    pipeline, _ = diffusers_models.flux_pipeline()
    pipeline.save_pretrained("source")
    hub.add("lab/flux", Path("source"))
    hubconv.convert("lab/flux", "gguf", loader="diffusers", push=True, token=ALICE)
    exec(snippets(hub.repos["alice/flux-GGUF"].files["README.md"].decode())[0], scope := {})
    assert scope["model"].transformer_blocks[0].attn.to_q.weight.quant_type.name == "Q8_0"


def test_an_unknown_denoiser_needs_a_label_that_comfyui_accepts():
    save("in.safetensors", blocks())
    for arch in (None, "mine"):
        refused("--arch and one of: flux", "in.safetensors", "gguf", arch=arch)
    assert fields_of(to_gguf("in.safetensors", "q8_0", arch="Wan"))["general.architecture"] == "wan"


def test_what_gguf_refuses():
    refused("is for GGUF", kind=hubconv.UsageError, arch="wan")
    refused("GLOB=TYPE", to="gguf", kind=hubconv.UsageError, tensor_type="x=q9")
    refused("--tensor-type x matches no", save("a.safetensors", ltx2()), "gguf", tensor_type="x=q8_0")
    for value, dtype, message in (
        (float("nan"), "q4_k_s", "NaN"),
        (1e9, "q4_0", "fp16 scales"),
        (1e5, "f16", "too large for F16"),
    ):
        refused(
            f"{BLOCK}x.weight .*{message}",
            save("b.safetensors", {**ltx2(prefix=""), f"{BLOCK}x.weight": torch.full((8, 256), value)}),
            f"gguf:{dtype}",
        )


def test_llama_cpp_runs_a_requantized_language_model():
    original = small_llama("tiny-F16.gguf")
    Path("split").mkdir()
    small_llama("split/tiny-F16.gguf", tensors_per_shard=4)
    (output,) = hubconv.convert("split", "gguf:q4_k_m", output="out").outputs
    assert (output.loader, output.files[0].path) == ("llama.cpp", "tiny-Q4_K_M.gguf")
    path = "out/tiny-Q4_K_M.gguf"
    assert fields_of(path) == {
        **fields_of(original),
        "general.file_type": 15,
        "general.quantization_version": 2,
    }
    assert 0 < relative_error(last_logits(path, "hi")[0], last_logits(original, "hi")[0]) < 0.25
    assert hubconv.verify("out", "split").problems == []
    assert "Q4_K" in hubconv.inspect(path).parts[0].dtypes
    (again,) = hubconv.convert(path, "gguf:q2_k", output="twice").outputs
    assert "quantized twice" in again.notes[0]
    assert hubconv.verify("twice", path).problems == []


def test_a_denoisers_gguf_becomes_safetensors_again():
    source = tensors_of(to_gguf(save("in.safetensors", ltx2(256), {"config": "{}"}), "q5_k_s"))
    (output,) = hubconv.convert("out.gguf", "fp32", output="wide.safetensors").outputs
    assert output.loader == "comfyui"
    for name, tensor in load_all(".", "wide.safetensors").items():
        assert np.array_equal(tensor.numpy(), gguf.dequantize(source[name].data, source[name].tensor_type))


def test_verify_finds_a_damaged_block():
    to_gguf(save("in.safetensors", ltx2(256)), "q4_k_s")
    data = bytearray(Path("out.gguf").read_bytes())
    offset = tensors_of("out.gguf")[f"{BLOCK}attn1.to_q.weight"].data_offset
    data[offset + 1] ^= 4
    write("out.gguf", bytes(data))
    assert any(
        "attn1.to_q.weight" in problem for problem in hubconv.verify("out.gguf", "in.safetensors").problems
    )


def test_a_damaged_header_is_an_error_or_still_a_gguf():
    intact = Path(to_gguf(save("in.safetensors", ltx2(32)), "q8_0")).read_bytes()
    rng = random.Random(0)
    errors = 0
    for _ in range(300):
        damaged = bytearray(intact[: rng.choice([len(intact), len(intact), rng.randrange(1, len(intact))])])
        damaged[rng.randrange(min(700, len(damaged)))] = rng.choice([0, 1, 9, 255])
        try:
            hubconv.convert(write("bad.gguf", bytes(damaged)), "gguf:f16", dry_run=True)
        except hubconv.HubconvError:
            errors += 1
    assert errors > 150
