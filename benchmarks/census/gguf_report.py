"""Has llama.cpp compute with a tiny model of each type, and again with each of its settings changed.

The folder in NEWER_LLAMA_CPP holds a second build's programs, which judges the types that the first lacks.
"""

import hashlib
import json
import os
import re
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import hubconv
from benchmarks.census.changed_configs import changed_configs
from benchmarks.census.gguf_subjects import Subject, saved_with_config, subjects, tokens_of
from benchmarks.census.workers import for_each_type
from tests.support.language_models import NEWER_CASES
from tests.support.transformers_models import ask_in_this_process

# llama.cpp's GELU is a table of 16-bit floats. A setting that it ignores gives errors of 0.05 and more.
_EXACT = 0.01
_NOTED = re.compile("results differ|takes other experts|--yarn-beta")


@dataclass
class _Findings:
    errors: list[float | None] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)


def gguf_census(folder: Path, _rounds: int) -> None:
    if "NEWER_LLAMA_CPP" not in os.environ:
        raise SystemExit(
            "Set NEWER_LLAMA_CPP to a newer build's programs. docs/gguf-models.md says how to make one."
        )
    names = [name for name, _ in subjects()]
    with mock.patch("hubconv.job.source.ask_transformers", ask_in_this_process):
        results = for_each_type(partial(_judge, folder), names)
    print("| Model | b9222 | f5e6915 | Changed configs: right | noted | refused | wrong |")
    print("|---|---|---|---|---|---|---|")
    for name, found in results.items():
        if found is None:
            print(f"| {name} | | | | | | **Not judged** |")
            continue
        errors = ["lacks it" if error is None else f"{error:.0e}" for error in found.errors]
        counts = [str(found.counts[verdict]) for verdict in ("right", "noted", "refused")]
        print(f"| {' | '.join([name, *errors, *counts, '; '.join(found.wrong) or '0'])} |")


def _in_newer_build() -> AbstractContextManager[object]:
    return mock.patch.dict(
        os.environ, PATH=os.pathsep.join([os.environ["NEWER_LLAMA_CPP"], os.environ["PATH"]])
    )


def _judge(parent: Path, name: str) -> _Findings:
    subject = dict(subjects())[name]
    folder = parent / str(os.getpid()) / hashlib.sha256(name.encode()).hexdigest()[:8]
    source = folder / "source"
    model = subject.save(source)
    tokens = tokens_of(source)
    expected = subject.in_transformers(model, tokens)
    gguf = folder / "model.gguf"
    hubconv.convert(source, "gguf:f32", output=gguf)
    found = _Findings()
    found.errors.append(None if name in NEWER_CASES else subject.error(gguf, expected, tokens))
    with _in_newer_build():
        found.errors.append(subject.error(gguf, expected, tokens))
    # Most changes leave the file as it was, and llama.cpp need not run it again.
    outputs: dict[bytes, torch.Tensor] = {}
    with _in_newer_build() if name in NEWER_CASES else nullcontext():
        for change, config in changed_configs(json.loads((source / "config.json").read_text())):
            verdict = _verdict(subject, type(model), config, source, tokens, outputs)
            if verdict.startswith("does not run"):
                # b9222 fails on a cache that no layer uses.
                with _in_newer_build():
                    verdict = _verdict(subject, type(model), config, source, tokens, {})
            found.counts[verdict] += 1
            if verdict not in ("right", "noted", "refused", "invalid"):
                found.wrong.append(f"{change} ({verdict})")
    return found


def _verdict(
    subject: Subject,
    model_class: Any,
    config: dict[str, Any],
    like: Path,
    tokens: list[int],
    outputs: dict[bytes, torch.Tensor],
) -> str:
    source = like.with_name("changed")
    gguf = like.with_name("changed.gguf")
    try:
        expected = subject.in_transformers(saved_with_config(model_class, config, like, source), tokens)
    except Exception:
        return "invalid"
    if not expected.isfinite().all():
        return "invalid"
    try:
        (output,) = hubconv.convert(source, "gguf:f32", output=gguf, overwrite=True).outputs
    except hubconv.HubconvError:
        return "refused"
    digest = hashlib.sha256(gguf.read_bytes()).digest()
    try:
        if digest not in outputs:
            outputs[digest] = subject.in_llama_cpp(gguf, tokens)
    except AssertionError as failure:
        reasons = re.findall("(?:error loading model: |GGML_ASSERT)(.{1,70})", str(failure))
        return " ".join(["does not run", *reasons[:1]])
    error = (outputs[digest] - expected).norm() / expected.norm()
    if error < _EXACT:
        return "right"
    return "noted" if _NOTED.search(" ".join(output.notes)) else f"error {error:.2f}"
