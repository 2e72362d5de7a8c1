"""`hubconv imatrix`, `--fit` and `--evaluate`, against llama.cpp's programs and auto-round."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
from transformers import AutoTokenizer

import hubconv
from benchmarks.measuring import HUBCONV, measure
from benchmarks.models import llama_folder
from benchmarks.quality import MIXED_TEXT, PROSE, SMOLLM2
from hubconv.measuring.running.tokens import rendered
from hubconv.measuring.texts import measuring_text
from tests.support.llama_cpp import run

# auto-round holds transformers at an older version, so it has an environment of its own.
_AUTO_ROUND = [
    os.environ.get("AUTO_ROUND_PYTHON", sys.executable),
    Path(__file__).with_name("auto_scheme.py"),
]
# GPT-2's rows are whole blocks of 256, as those of large models are. Most of SmolLM2's are not.
_MODELS = {"SmolLM2-135M": SMOLLM2, "GPT-2": "openai-community/gpt2"}
_MIXES = ("Q5_K_M", "Q4_K_M", "Q3_K_M")
_CHUNKS = 12


@dataclass(frozen=True)
class _Measured:
    """A model with both importance matrices, each from hubconv's measuring text."""

    source: Path
    wide: Path
    text: Path
    ours: Path
    theirs: Path

    @classmethod
    def of(cls, repo: str, folder: Path) -> "_Measured":
        folder.mkdir()
        self = cls(
            *(folder / name for name in ("source", "f16.gguf", "text.txt", "ours.gguf", "theirs.gguf"))
        )
        hubconv.convert(repo, "safetensors", output=self.source)
        hubconv.convert(self.source, "gguf:f16", output=self.wide)
        self.text.write_text(rendered(measuring_text(), AutoTokenizer.from_pretrained(self.source)), "utf-8")
        hubconv.imatrix(self.source, text=self.text, output=self.ours)
        options = ["-c", "512", "--parse-special", "--process-output", "--no-ppl", "--no-escape"]
        _run("llama-imatrix", "-m", self.wide, "-f", self.text, "-o", self.theirs, *options)
        return self


class _Judge:
    """llama-perplexity, on a text that nothing was measured or tuned on."""

    def __init__(self, original: Path, text: Path) -> None:
        logits = original.with_name(f"{text.stem}.logits")
        self._options = ["-c", "512", "--chunks", str(_CHUNKS), "--no-escape", "--kl-divergence-base", logits]
        _run("llama-perplexity", "-m", original, "-f", text, *self._options)

    def figures(self, model: Path) -> tuple[float, float]:
        """Gives the KL and the share of equal top tokens."""
        printed = _run("llama-perplexity", "-m", model, "--kl-divergence", *self._options)
        kl = re.findall(r"Mean +KLD: +([\d.]+)", printed)[0]
        return float(kl), float(re.findall(r"Same top p: +([\d.]+)", printed)[0]) / 100


def _run(name: str, *arguments: object) -> str:
    return run(name, *arguments, timeout=None).stdout


def _scored_texts(folder: Path) -> list[Path]:
    manual = folder / "manual.txt"
    manual.write_text(
        "\n".join(topics[name] for name in ("exceptions", "execmodel", "formatstrings")), "utf-8"
    )
    mixed = folder / "mixed.txt"
    mixed.write_text("\n".join(text.read_text("utf-8") for text in (PROSE, MIXED_TEXT)), "utf-8")
    return [manual, mixed]


def _by_auto_scheme(measured: _Measured, bits: float) -> Path:
    output = measured.wide.with_name(f"auto-{bits:.2f}")
    command = [*_AUTO_ROUND, measured.source, measured.text, str(bits), output]
    subprocess.run(command, check=True, capture_output=True)
    return next(output.rglob("*.gguf"))


def _bits_in_blocks(model: Path) -> float:
    matrices = [
        each
        for each in gguf.GGUFReader(model).tensors
        if each.name.startswith("blk.") and len(each.shape) > 1
    ]
    return 8 * sum(each.n_bytes for each in matrices) / sum(each.n_elements for each in matrices)


def fit_quality(folder: Path, _rounds: int) -> None:
    texts = _scored_texts(folder)
    print("| Model | Peer | MB | KL on a manual: peer, `--fit`, ratio | The same on mixed text |")
    print("|---|---|---|---|---|")
    for title, repo in _MODELS.items():
        measured = _Measured.of(repo, folder / title)
        judges = [_Judge(measured.wide, text) for text in texts]
        peers = {f"llama-quantize {mix}": folder / title / f"{mix}.gguf" for mix in _MIXES}
        for mix, path in zip(_MIXES, peers.values(), strict=True):
            _run("llama-quantize", "--imatrix", measured.theirs, measured.wide, path, mix)
        # auto-round does not quantize GPT-2's transposed layers as GGUF.
        for mix in _MIXES if repo == SMOLLM2 else ():
            bits = _bits_in_blocks(peers[f"llama-quantize {mix}"])
            peers[f"AutoScheme at {mix}'s bits"] = _by_auto_scheme(measured, bits)
        for peer, theirs in peers.items():
            size = theirs.stat().st_size
            ours = folder / "fitted.gguf"
            hubconv.convert(
                measured.source, "gguf", fit=f"{size}B", imatrix=measured.ours, output=ours, overwrite=True
            )
            pairs = [(judge.figures(theirs)[0], judge.figures(ours)[0]) for judge in judges]
            cells = [f"{other:.4f}, {own:.4f}, **{own / other:.2f}**" for other, own in pairs]
            print(f"| {title} | {peer} | {size / 1e6:.1f} | {' | '.join(cells)} |")


def imatrix_agreement(folder: Path, _rounds: int) -> None:
    measured = _Measured.of(SMOLLM2, folder / "model")
    ours, theirs = (
        {t.name: t.data for t in gguf.GGUFReader(p).tensors} for p in (measured.ours, measured.theirs)
    )
    names = [name for name in theirs if name.endswith(".in_sum2")]
    distances = [np.linalg.norm(ours[name] - theirs[name]) / np.linalg.norm(theirs[name]) for name in names]
    print("| SmolLM2-135M | hubconv | llama.cpp |\n|---|---|---|")
    print(f"| Input sums: the largest relative difference in {len(names)} entries | {max(distances):.2%} | |")
    text = _scored_texts(folder)[1]
    judge = _Judge(measured.wide, text)
    targets = "gguf:q8_0,q4_k_m,q2_k"
    options = {"imatrix": measured.ours, "text": text, "output": folder / "out"}
    for output in hubconv.convert(measured.source, targets, evaluate=True, **options).outputs:
        kl, agreement = judge.figures(output.path / output.files[0].path)
        found = output.evaluation
        own = f"{found.kl:.4f}, {found.top_token_agreement:.1%}"
        print(f"| `{output.target}`: KL, same top token | {own} | {kl:.4f}, {agreement:.1%} |")


def imatrix_memory(folder: Path, _rounds: int) -> None:
    """Uses Llama 3.2 1B's sizes. The first row shows what a long text adds, and the rest what depth does."""
    out = folder / "out"
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    short = folder / "short.txt"
    short.write_text(PROSE.read_text("utf-8"), "utf-8")
    print("| Llama's layers | Parameters | Text | Peak memory |\n|---|---|---|---|")
    for layers, text in ((2, None), (16, short), (64, short)):
        source = llama_folder(folder / "llama", layers)
        tokenizer.save_pretrained(source)
        command = [*HUBCONV, "imatrix", source, "-o", out, *(["--text", text] if text else [])]
        _, megabytes = measure(["env", f"HF_ASSETS_CACHE={out}", *command], out)
        parameters = (source / "model.safetensors").stat().st_size / 2e9
        label = "1,024 tokens" if text else "hubconv's own"
        print(f"| {layers} | {parameters:.1f}B | {label} | {megabytes:,.0f} MB |")
        shutil.rmtree(source)
