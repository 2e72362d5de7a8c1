"""Small checkpoints written by the real safetensors library, and ways to look at outputs."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import hubconv
from hubconv_core.phrases import as_flag


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.05).to(dtype)


def save(path, tensors, metadata=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata)
    return path


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_shards(folder, tensors, count, stem="model"):
    names = list(tensors)
    weight_map = {}
    for number in range(count):
        file = f"{stem}-{number + 1:05}-of-{count:05}.safetensors"
        save(Path(folder) / file, {name: tensors[name] for name in names[number::count]})
        weight_map |= dict.fromkeys(names[number::count], file)
    write(Path(folder) / f"{stem}.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return Path(folder)


def blocks(count=2, width=64, seed=0):
    """A model that no family knows."""
    tensors = {f"blocks.{n}.fc.weight": randn(width, width, seed=seed + n) for n in range(count)}
    return {**tensors, "blocks.0.fc.bias": randn(width), "steps": torch.arange(5)}


def ltx2(width=64, prefix="model.diffusion_model.", seed=0):
    """The names by which ComfyUI detects LTX-2, beside a VAE."""
    names = {
        "adaln_single.emb.timestep_embedder.linear_1.bias": (width,),
        "audio_adaln_single.linear.weight": (width, 8),
        "patchify_proj.weight": (width, 8),
        "transformer_blocks.0.scale_shift_table": (6, width),
        "transformer_blocks.0.attn1.to_q.weight": (width, width),
        "transformer_blocks.0.attn1.to_q.bias": (width,),
        "transformer_blocks.0.ff.net.0.proj.weight": (4 * width, width),
        "transformer_blocks.1.ff.net.2.weight": (width, 4 * width),
    }
    tensors = {prefix + name: randn(*shape, seed=seed + n) for n, (name, shape) in enumerate(names.items())}
    return {**tensors, "vae.conv.weight": randn(8, 8, 3, 3), "vae.attn.to_q.weight": randn(32, 32)}


def llama_folder(folder, layers=2, width=64, seed=0):
    """Llama's names and config, for tests that load no model."""
    tensors = {"model.embed_tokens.weight": randn(32, width)}
    for layer in range(layers):
        tensors[f"model.layers.{layer}.mlp.up_proj.weight"] = randn(width, width, seed=seed + layer)
    save(Path(folder) / "model.safetensors", tensors)
    write(Path(folder) / "config.json", {"model_type": "llama", "architectures": ["LlamaForCausalLM"]})
    write(Path(folder) / "tokenizer.json", "{}")
    write(Path(folder) / "LICENSE", "Terms.")
    write(Path(folder) / "README.md", "---\nlicense: apache-2.0\n---\n# The owner's card\n")
    return Path(folder)


def llama_lora(folder, seed=0):
    """For the first layer of `llama_folder`, or of a real Llama as wide."""
    module = "base_model.model.model.layers.0.mlp.up_proj"
    factors = {"lora_A": randn(4, 64, seed=seed), "lora_B": randn(64, 4, seed=seed + 1)}
    save(Path(folder) / "adapter_model.safetensors", {f"{module}.{k}.weight": v for k, v in factors.items()})
    write(Path(folder) / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8})
    return Path(folder)


def load_all(folder, pattern="*.safetensors"):
    return {name: t for file in sorted(Path(folder).glob(pattern)) for name, t in load_file(file).items()}


def contents(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def same_bytes(left, right):
    flat = [tensor.reshape(-1).view(torch.uint8) for tensor in (left, right)]
    return (left.dtype, left.shape) == (right.dtype, right.shape) and torch.equal(*flat)


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def fp8_share_of_linears(model, tensors):
    """Elements stored in fp8, over the elements of the real model's Linear layers and experts."""
    modules = [module for name, module in model.named_modules() if not name.endswith(("lm_head", "proj_out"))]
    total = sum(module.weight.numel() for module in modules if isinstance(module, torch.nn.Linear))
    total += sum(p.numel() for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3)
    return sum(t.numel() for t in tensors.values() if t.is_floating_point() and t.itemsize == 1) / total


def snippets(card):
    return re.findall(r"```python\n(.*?)\n```", card, re.DOTALL)


def cli(*arguments, **options):
    command = [sys.executable, "-m", "hubconv", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextmanager
def failing(message, kind=hubconv.HubconvError):
    """Expects an error that matches the pattern as the command line words it, with flags for options."""
    with pytest.raises(kind) as caught:
        yield caught
    worded = caught.value.worded(as_flag)
    assert re.search(message, worded), f"{message!r} is not in {worded!r}"


def refused(message, source="source", to="fp8", kind=hubconv.HubconvError, **options):
    """The conversion fails with that message, and leaves the working folder as it was."""
    before = contents("."), sorted(Path().rglob("*"))
    with failing(message, kind):
        hubconv.convert(source, to, **{"output": "out", **options})
    assert (contents("."), sorted(Path().rglob("*"))) == before


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    different = [name for name in expected if not same_bytes(found[name], expected[name].contiguous())]
    assert not different, different
