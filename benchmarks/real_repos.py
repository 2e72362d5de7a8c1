"""Public models of many kinds through every target, and back through their real loaders."""

import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import hubconv

REPOS = (
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "intfloat/e5-small-v2",
    "google/flan-t5-small",
    "openai-community/gpt2",
    "openai/whisper-base",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
)
TARGETS = (
    "safetensors",
    "fp32",
    "fp16",
    "bf16",
    "png",
    "int8",
    "fp8",
    "mxfp8",
    "nvfp4",
    "fp8-plain",
)
_TEXT = "The ferry was late, so we sat on the harbour wall and shared the last of the oranges."


@torch.no_grad()
def _output(folder: Path, original: Path) -> torch.Tensor:
    """In float32, whatever the file holds."""
    picture = torch.nn.functional.interpolate(
        torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(0)), 224, mode="bicubic"
    )
    if "timm" in str(original):
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(picture)
    config = transformers.AutoConfig.from_pretrained(original)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, output_loading_info=True
    )
    if any("num_batches_tracked" not in key for key in report["missing_keys"]):
        raise SystemExit(f"{folder} lacks {report['missing_keys']}")
    inputs = {"pixel_values": picture}
    if model.main_input_name != "pixel_values":
        tokens = transformers.AutoTokenizer.from_pretrained(original)(_TEXT, return_tensors="pt").input_ids
        inputs = {"input_ids": tokens}
        if config.model_type == "whisper":
            tone = (torch.arange(32000) ** 1.2 / 50).sin().numpy()
            inputs = dict(
                transformers.AutoFeatureExtractor.from_pretrained(original)(
                    tone, sampling_rate=16000, return_tensors="pt"
                )
            )
        inputs |= {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    result = torch.nn.Module.float(model)(**inputs)[0]
    # Logits mean the same after any shift, and a large common one would hide the error.
    return result - result.mean(-1, keepdim=True)


def _error(original: Path, target: str, out: Path, expected: torch.Tensor) -> str:
    hubconv.convert(original, target, output=out / "converted")
    if problems := hubconv.verify(out / "converted", original).problems:
        raise SystemExit(problems[0])
    if target == "png":
        # A picture has no loader, so it goes back to safetensors first.
        shutil.copytree(original, out / "back", ignore=shutil.ignore_patterns("*.safetensors"))
        hubconv.convert(out / "converted", "safetensors", output=out / "back" / "model.safetensors")
    found = _output(out / ("back" if target == "png" else "converted"), original)
    return f"{round(float((found - expected).norm() / expected.norm()) * 100, 2):.2g}"


def real_repos(folder: Path, _rounds: int) -> None:
    print(
        f"| Output error, % | {' | '.join(f'`{target}`' for target in TARGETS)} "
        f"|\n|{'---|' * (len(TARGETS) + 1)}"
    )
    for repo in REPOS:
        original = Path(
            snapshot_download(
                repo,
                allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"],
                ignore_patterns="onnx/*",
            )
        )
        refusals = {target.target: target.refusal for target in hubconv.inspect(repo).targets}
        expected = _output(original, original)
        cells = []
        for target in TARGETS:
            shutil.rmtree(folder / "out", ignore_errors=True)
            cells.append(
                "refused" if refusals[target] else _error(original, target, folder / "out", expected)
            )
        print(f"| {repo} | {' | '.join(cells)} |", flush=True)
