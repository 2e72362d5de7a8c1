"""How to load a GGUF in ComfyUI, diffusers, llama.cpp and Ollama."""

import re

from hubconv.card import markdown
from hubconv.card.snippets import Location, class_name, fetching, literal, shell, subfolder_argument
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join


def loading_gguf(record: OutputRecord, location: Location) -> str:
    if record.loader == "comfyui":
        advice = "Install ComfyUI-GGUF, and load it with the **Unet Loader (GGUF)** node."
        return f"{fetching(record, location, 'ComfyUI/models/diffusion_models')}\n\n{advice}"
    path = join(location.folder, record.weight_files[0].path)
    if record.loader == "llama.cpp":
        return _llama_cpp(record, location)
    name, folder = class_name(record), record.hints.get("config_folder")
    config = (
        literal(record.source.repo or f"path/to/{record.source.name}")
        if folder is not None
        else '"org/the-diffusers-repo"'
    )
    lines = [
        "import torch",
        f"from diffusers import GGUFQuantizationConfig, {name}",
        *["from huggingface_hub import hf_hub_download"] * bool(location.repo),
        "",
        f"model = {name}.from_single_file(",
        f"    hf_hub_download({literal(location.repo)}, {literal(path)}),"
        if location.repo
        else f"    {literal(path)},",
        f"    config={config}{subfolder_argument('transformer' if folder is None else folder)},",
        "    quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),",
        "    dtype=torch.bfloat16,",
        ")",
    ]
    remark = ["Fill in the model's class and its diffusers repo, which a single file does not name."] * (
        folder is None
    )
    return "\n\n".join([*remark, markdown.block("python", "\n".join(lines))])


def _llama_cpp(record: OutputRecord, location: Location) -> str:
    # llama.cpp finds further shards from the first.
    firsts = {file.part: join(location.folder, file.path) for file in reversed(record.weight_files)}
    paths, repo, dtype = list(firsts.values())[::-1], location.repo, record.target.partition(":")[2].upper()
    if roles := record.hints.get("roles"):
        flags = {
            "backbone": "-m",
            "mmproj": "--mmproj",
            "vocoder": "--model-vocoder",
            "tokenizer": "--tts-speaker-file",
        }
        given = [
            word
            for role, path in zip(roles.split(","), paths, strict=False)
            for word in (flags.get(role, "-m"), path)
        ]
        advice = (
            "llama.cpp's LFM2-Audio runner takes a release's four files. `llama-mtmd-cli` needs only the "
            "backbone and `mmproj`, and answers in text."
        )
        return "\n\n".join(
            [
                *[fetching(record, location, ".")] * bool(repo),
                advice,
                shell(["llama-liquid-audio-cli", *given]),
            ]
        )
    model = ["--hf-repo", repo, "--hf-file", paths[0]] if repo else ["-m", paths[0]]
    commands = [["llama-cli", *model], ["llama-server", *model]]
    if len(record.weight_files) > 1:
        return f"{shell(*commands)}\n\nOllama does not read a split GGUF."
    if repo and not location.folder:
        return shell(*commands, ["ollama", "run", f"hf.co/{repo}:{dtype}"])
    name = re.sub(r"[^a-z0-9.]+", "-", record.source.name.rpartition("/")[2].lower()).strip("-.") or "model"
    modelfile = markdown.block("dockerfile", markdown.printable(f"FROM ./{paths[0]}"))
    ollama = shell(["ollama", "create", name], ["ollama", "run", name])
    return f"{shell(*commands)}\n\nFor Ollama, save this as `Modelfile` beside it:\n\n{modelfile}\n\n{ollama}"
