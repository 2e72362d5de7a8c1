"""Whatever is done to a file, hubconv gives an error or a sound result, and writes only where it is told.

The runs are seeded and short. `FUZZ_ROUNDS=5000` makes them long.
"""

import os
import random
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
from safetensors import safe_open
from safetensors.torch import load_file

import hubconv
from hubconv.batch.jobs_file import read_jobs
from hubconv.job.request import Request
from tests.support import lfm2_audio
from tests.support.files import (
    assert_same_tensors,
    llama_folder,
    load_all,
    ltx2,
    randn,
    save,
    save_shards,
    write,
)
from tests.support.llama_cpp import save_model, tensors_of
from tests.support.mutations import with_damaged_bytes, with_damaged_header, with_damaged_value
from tests.support.quantized_sources import four_bits, gptq, quantized_source
from tests.support.transformers_models import build

pytestmark = pytest.mark.slow
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))


@pytest.fixture(autouse=True)
def _only_the_catalogue(monkeypatch):
    """Asking the installed transformers takes seconds for each config that is at fault."""
    monkeypatch.setattr("hubconv.job.source.ask_transformers", lambda *_: None)


def convert(source, to, **options):
    """Gives a function that converts, and checks the output if there is one."""

    def use():
        result = hubconv.convert(source, to, output="work/out", **options)
        if options.get("dry_run"):
            return
        for output in result.outputs:
            check_sound(output, source, options.get("lora", ()))

    return use


def check_sound(output, source, lora):
    """Each file opens in its own library, and the values are those of the source as it is now."""
    for file in output.files:
        path = output.path / file.path
        if path.suffix == ".gguf":
            assert tensors_of(path)
        elif path.suffix == ".safetensors":
            assert load_file(path)
    try:
        result = hubconv.verify(output.path, source, lora=lora)
    except hubconv.HubconvError as error:
        pytest.fail(f"The output cannot be verified: {error}")
    assert result.compared
    # A damaged number can be a valid, huge one, which leaves no precision for the rest. The user is told.
    if any("Test the model" in note for note in output.notes):
        assert all("which its format does not explain" in problem for problem in result.problems)
    else:
        assert result.problems == []


def with_the_same_tensors(use):
    """For a file whose damage is either noticed, or lies in a part that decides no value."""
    first = {}

    def checked():
        use()
        tensors = load_all("work/out")
        assert_same_tensors(tensors, first.setdefault("tensors", tensors))

    return checked


def safetensors():
    return save("in.safetensors", ltx2(32), {"config": "{}"}), convert("in.safetensors", "nvfp4")


def quantized():
    hubconv.convert(save("wide.safetensors", ltx2(32)), "nvfp4", output="in.safetensors")
    return Path("in.safetensors"), convert("in.safetensors", "bf16")


def lora():
    tensors = {
        f"diffusion_model.transformer_blocks.0.attn1.to_q.lora_{side}.weight": randn(32, 32) for side in "AB"
    }
    return save("lora.safetensors", tensors), convert(
        save("in.safetensors", ltx2(32)), "comfy", lora="lora.safetensors"
    )


def index():
    llama_folder("source")
    save_shards("source", load_all("source"), 2).joinpath("model.safetensors").unlink()
    return Path("source/model.safetensors.index.json"), convert("source", "fp8")


def png():
    hubconv.convert(save("in.safetensors", {"a": randn(8, 8), "b": randn(3)}), "png", output="in.png")
    return Path("in.png"), with_the_same_tensors(convert("in.png", "safetensors"))


def png_manifest():
    hubconv.convert(save("in.safetensors", {"a": randn(8, 8), "b": randn(3)}), "png", output="source")
    return next(Path("source").glob("*_png.json")), with_the_same_tensors(convert("source", "safetensors"))


def gguf():
    save_model("source", "llama", num_hidden_layers=1)
    hubconv.convert("source", "gguf:q4_0", output="in.gguf")
    return Path("in.gguf"), convert("in.gguf", "gguf:q4_k_m")


def receipt():
    hubconv.convert(llama_folder("source"), "fp8", output="done")

    def use():
        hubconv.verify("done", "source")
        shutil.copytree("done", "work/out")
        convert("source", "bf16", overwrite=True)()

    return Path("done/hubconv.json"), use


def jobs():
    text = "defaults:\n  to: [fp8, bf16]\n  push: true\n"
    text += "jobs:\n  - source: a/b\n    keep: ['x*']\n  - {source: c/d, threads: 2}\n"

    def use():
        for request in read_jobs("jobs.yaml", dry_run=True):
            assert request.dry_run
            assert Request.from_long_options(request.as_long_options()) == request

    return write("jobs.yaml", text), use


def language_model_file(model_type, name, to="gguf", **settings):
    save_model("source", model_type, **settings)
    return Path("source", name), convert("source", to)


def multimodal_config():
    build("llava").save_pretrained("source")
    return Path("source/config.json"), convert("source", "int8")


def peft_file(name):
    model = build("llama", tie_word_embeddings=True)
    model.save_pretrained("source")
    settings = peft.LoraConfig(
        target_modules=["q_proj", "lm_head"],
        use_dora=True,
        init_lora_weights=False,
        modules_to_save=["norm"],
        trainable_token_indices=[3, 4],
        layer_replication=[(0, 2), (1, 2)],
        alpha_pattern={"q_proj": 3},
    )
    peft.get_peft_model(model, settings).save_pretrained("adapter")
    return Path("adapter", name), convert("source", "bf16", lora="adapter")


def imported_file(name, quantize, settings):
    quantized_source(quantize, settings, num_hidden_layers=1)
    return Path("source", name), convert("source", "bf16")


def audio_config():
    lfm2_audio.save_release("source")
    return Path("source/config.json"), convert("source", "gguf", dry_run=True)


def calibration():
    save_model("source", "llama", num_hidden_layers=1)
    hubconv.calibrate(
        "source", format="fp4", quant_algo="svdquant", lowrank=2, calib_size=1, output="c.safetensors"
    )
    return Path("c.safetensors"), convert("source", "nvfp4", calibration="c.safetensors")


CASES = {
    **{
        case.__name__: case
        for case in (
            safetensors,
            quantized,
            lora,
            index,
            png,
            png_manifest,
            gguf,
            receipt,
            jobs,
            multimodal_config,
            audio_config,
            calibration,
        )
    },
    "peft_config": partial(peft_file, "adapter_config.json"),
    "peft_weights": partial(peft_file, "adapter_model.safetensors"),
    "gptq": partial(imported_file, "model.safetensors", gptq(4), {"quant_method": "gptq"}),
    "gptq_config": partial(imported_file, "config.json", gptq(4), {"quant_method": "gptq", "group_size": 32}),
    "nf4": partial(
        imported_file,
        "model.safetensors",
        four_bits(quant_type="nf4", compress_statistics=True),
        {"quant_method": "bitsandbytes"},
    ),
    "config": partial(language_model_file, "llama", "config.json", "nvfp4,fp16"),
    "tokenizer": partial(language_model_file, "llama", "tokenizer.json"),
    "tokenizer_config": partial(language_model_file, "llama", "tokenizer_config.json"),
    **{
        name: partial(language_model_file, name, "config.json")
        for name in ("ministral3", "qwen3_5_moe", "gemma3", "lfm2")
    },
    "gemma4": partial(
        language_model_file, "gemma4", "config.json", vocab_size_per_layer_input=608, global_head_dim=32
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_damage_gives_an_error_or_a_sound_result(case):
    path, use = CASES[case]()
    intact = path.read_bytes()
    before = set(Path().rglob("*"))
    refusals = 0
    by_value = {".json": with_damaged_value, ".safetensors": with_damaged_header}.get(path.suffix)
    use()
    for seed in range(ROUNDS):
        shutil.rmtree("work", ignore_errors=True)
        assert set(Path().rglob("*")) == before
        rng = random.Random(seed)
        path.write_bytes(
            by_value(intact, rng)
            if by_value and seed % 4
            else with_damaged_bytes(intact, rng, rng.choice((800, 20_000)))
        )
        try:
            use()
            if path.suffix == ".safetensors":
                # What the library refuses must not have been converted.
                safe_open(path, "pt")
        except hubconv.HubconvError:
            refusals += 1
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(f"Seed {seed}")
            raise
    assert refusals
