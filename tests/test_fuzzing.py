"""Whatever is done to a file, hubconv either works or gives its own error, and writes only where it is told.

The runs are seeded and short. `FUZZ_ROUNDS=5000` makes them long.
"""

import os
import random
import shutil
from functools import partial
from pathlib import Path

import pytest

import hubconv
from hubconv.batch.jobs_file import read_jobs
from tests.support import lfm2_audio
from tests.support.files import llama_folder, load_all, ltx2, randn, save, save_shards, write
from tests.support.llama_cpp import save_model
from tests.support.mutations import with_damaged_bytes, with_damaged_header, with_damaged_value

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))


def convert(source, to, **options):
    return partial(hubconv.convert, source, to, output="work/out", **options)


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
    return Path("in.png"), convert("in.png", "safetensors")


def png_manifest():
    hubconv.convert(save("in.safetensors", {"a": randn(8, 8), "b": randn(3)}), "png", output="source")
    return next(Path("source").glob("*_png.json")), convert("source", "safetensors")


def gguf():
    save_model("source", "llama", num_hidden_layers=1)
    hubconv.convert("source", "gguf:q4_0", output="in.gguf")
    return Path("in.gguf"), convert("in.gguf", "gguf:q4_k_m")


def receipt():
    hubconv.convert(llama_folder("source"), "fp8", output="done")

    def use():
        hubconv.verify("done", "source")
        shutil.copytree("done", "work/out")
        hubconv.convert("source", "bf16", output="work/out", overwrite=True)

    return Path("done/hubconv.json"), use


def jobs():
    text = "defaults:\n  to: [fp8, bf16]\n  push: true\n"
    text += "jobs:\n  - source: a/b\n    keep: ['x*']\n  - {source: c/d, threads: 2}\n"
    return write("jobs.yaml", text), partial(read_jobs, "jobs.yaml", dry_run=True)


def language_model_file(model_type, name, to="gguf", **settings):
    save_model("source", model_type, **settings)
    return Path("source", name), convert("source", to)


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
            audio_config,
            calibration,
        )
    },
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
def test_damage_is_an_error_or_harmless(case):
    path, use = CASES[case]()
    intact, before, refusals = path.read_bytes(), set(Path().rglob("*")), 0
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
        except hubconv.HubconvError:
            refusals += 1
        except Exception as error:
            error.add_note(f"Seed {seed}")
            raise
    assert refusals
