"""Shows how `frozen/` and `golden.json` are made. Run it only at a release. See README.md here."""

import gzip
import json
import os
import shutil
import struct
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.hub import ALICE, LoopbackHub

# The Hub client reads its settings on import.
HUB = LoopbackHub()
os.environ.update(HF_ENDPOINT=HUB.url, HF_HOME=tempfile.mkdtemp(), HF_HUB_DISABLE_XET="1")

import hubconv  # noqa: E402
from hubconv_core.tables.loaders import LOADERS  # noqa: E402
from hubconv_core.tables.targets import TARGETS  # noqa: E402
from tests.released import golden, sources, surface  # noqa: E402
from tests.released.sources import FROZEN  # noqa: E402
from tests.support import diffusers_models, files, lfm2_audio, llama_cpp, transformers_models  # noqa: E402
from tests.support.language_models import CASES, WIDE  # noqa: E402
from tests.support.space import running_space  # noqa: E402

SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "tie_word_embeddings": True}


def save_real_models():
    """Built by transformers' and diffusers' own code, so that names, shapes and configs are real."""
    for name, (model_type, settings) in CASES.items():
        llama_cpp.save_model("-".join(name.replace(",", "").split()) + "-lm", model_type, **settings)
    for name, settings in {"wide": WIDE, "small": SMALL}.items():
        model = llama_cpp.save_model(name, "llama", num_hidden_layers=1, **settings)
        model.to(torch.bfloat16).save_pretrained(name)
    files.write("small/README.md", "---\nlicense: mit\n---\n")
    for name in ("bert", "t5", "whisper", "vit"):
        transformers_models.build(name).save_pretrained(name)
    for name in diffusers_models.BUILDERS:
        diffusers_models.build(name)[0].save_pretrained(name)
    diffusers_models.flux_pipeline()[0].save_pretrained("pipeline")
    lfm2_audio.save_release("lfm2-audio")
    files.save("dit/dit.safetensors", files.ltx2(width=256))
    files.save("small-dit/dit.safetensors", files.ltx2(width=64))
    files.save(
        "tuned/tuned.safetensors", {"transformer_blocks.0.attn1.to_q.weight": files.randn(256, 256).float()}
    )
    files.save("unknown/blocks.safetensors", files.blocks(width=32))
    Path("lora").mkdir()
    factors = {"A": torch.zeros(4, 256), "B": torch.zeros(256, 4)}
    names = {f"model.layers.0.mlp.up_proj.lora_{side}.weight": factor for side, factor in factors.items()}
    save_file(names, "lora/lora.safetensors")


def skeleton_of(folder):
    skeleton = {}
    for path, content in sorted(files.contents(folder).items()):
        if path.endswith(".safetensors"):
            header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
            header.pop("__metadata__", None)
            skeleton[path] = {name: [entry["dtype"], entry["shape"]] for name, entry in header.items()}
        else:
            skeleton[path] = content.decode()
    return skeleton


def freeze_skeletons():
    save_real_models()
    skeletons = {name: skeleton_of(name) for name in sorted(os.listdir())}
    sources.SKELETONS.write_bytes(gzip.compress(json.dumps(skeletons).encode(), mtime=0))


def freeze_calibration():
    hubconv.calibrate(
        sources.build("small"),
        format="fp8",
        model_dtype="Float",
        calib_size=4,
        output=FROZEN / "calibration.safetensors",
        quantized_torch_ckpt_save_path=FROZEN / "checkpoint.pt",
    )
    logits = transformers_models.output_of(hubconv.load_quantized(FROZEN / "checkpoint.pt"))
    save_file({"logits": logits[:, -1].contiguous()}, FROZEN / "checkpoint-logits.safetensors")


def freeze_outputs():
    """The jobs file makes one output of each kind, and publishes some."""
    from hubconv.batch.jobs_file import read_jobs

    for name in ("small", "small-dit", "unknown"):
        sources.add_to_hub(HUB, name)
    for name in ("family.toml", "calibration.safetensors"):
        shutil.copy(FROZEN / name, ".")
    for request in read_jobs(str(FROZEN / "jobs.yaml")):
        hubconv.convert(**vars(request), token=ALICE)
    shutil.copytree("outputs", FROZEN / "outputs")
    for name, repo in HUB.repos.items():
        if name.startswith("alice/"):
            for path, content in repo.files.items():
                if not path.startswith("."):
                    files.write(FROZEN / "published" / name / path, content)


def golden_cases():
    for source in ("wide", "dit"):
        yield from (f"{source} --to {target} --for {loader}" for target in TARGETS for loader in LOADERS)
    for source in sources.skeletons():
        if source.endswith("-lm") or source == "lfm2-audio":
            yield f"{source} --to gguf:q8_0"
    for source in (
        "mixtral-lm",
        "qwen3_5_moe-fused-lm",
        "gemma3-lm",
        "bert",
        "t5",
        "whisper",
        "vit",
        "unknown",
    ):
        yield from (f"{source} --to {target}" for target in ("fp8", "int8", "nvfp4", "fp16"))
    for source in (*diffusers_models.BUILDERS, "pipeline"):
        yield from (f"{source} --to {to}" for to in ("fp8", "comfy", "gguf", "fp8 --for comfyui"))
    for kind in ("q2_k", "q3_k_m", "q4_0", "q4_1", "q4_k_m", "q5_0", "q5_1", "q5_k_m", "q6_k"):
        yield f"wide --to gguf:{kind} --imatrix imatrix.dat"
    for target in ("fp8", "int8", "nvfp4"):
        for loader in ("transformers", "modelopt"):
            yield f"small --to {target} --for {loader} --calibration calibration.safetensors"
    yield from (f"wide --to {target} --lora lora" for target in ("safetensors", "fp8"))
    yield from (f"tuned --to {target} --onto dit" for target in ("comfy", "fp8"))
    yield from (f"wide --to {target} --max-shard-size 300kB" for target in ("fp8", "gguf"))
    yield from (
        f"wide --to {target} --keep {name}" for target, name in (("fp8", "*.mlp"), ("gguf", "*.ffn_up"))
    )
    yield "wide --to gguf:q4_k_m --tensor-type token_embd=q8_0"
    yield "wide --to nvfp4 --scale-search false"
    yield "t5 --to fp8 --for comfyui"


def freeze_hashes():
    hashes = {}
    for case in golden_cases():
        # Most pairs of a target and a loader are refused.
        with suppress(hubconv.HubconvError):
            hashes[case] = golden.hashes_of(case)
    lines = [f"  {json.dumps(case)}: {json.dumps(own)}" for case, own in hashes.items()]
    golden.HASHES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def freeze_surface():
    with running_space(HUB, Path.cwd()) as space:
        (FROZEN / "surface.txt").write_text("\n".join(surface.everything(space.url)) + "\n")


if __name__ == "__main__":
    for step in (freeze_skeletons, freeze_calibration, freeze_outputs, freeze_hashes, freeze_surface):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            step()
