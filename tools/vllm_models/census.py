"""Converts a tiny model for vLLM, and has vLLM load each result."""

import tempfile
from pathlib import Path
from typing import Any

import hubconv
from hubconv_core.loaders.compressed_tensors.forms import FORMS
from tools.vllm_models.judging import judge, source_parameters

# The most that any 16 rows may be off. A scale that is lost or misplaced gives far more.
TOLERANCES = {
    "fp8": 0.05,
    "fp8-block": 0.05,
    "mxfp8": 0.05,
    "int8": 0.02,
    "w8a8": 0.02,
    "w4a16": 0.15,
    "nvfp4": 0.15,
}
# Tiny models are too narrow for fp8-block, whose tensors are named as those of fp8.
_STANDS_FOR = {"fp8-block": "fp8"}
# It matches `layers.0`, `layer.0`, `blocks.0` and `h.0`, and not `experts.0`.
_FIRST_BLOCK = ("*[!t][srh].0.*",)


def census_of(source: Path) -> tuple[str, ...]:
    """Lists the targets that hubconv writes for this model, and that vLLM does not load rightly."""
    expected = source_parameters(source)
    outcomes = {target: outcome_of(source, target, expected) for target in FORMS if target not in _STANDS_FOR}
    # This changes no entry. It shows whether `ignore` reaches the first block under vLLM's names.
    outcomes["fp8, partly kept"] = outcome_of(source, "fp8", expected, keep=_FIRST_BLOCK)
    print(source.name, outcomes)
    return tuple(target for target in FORMS if outcomes[_STANDS_FOR.get(target, target)].startswith("wrong"))


def outcome_of(source: Path, target: str, expected: Any, **options: Any) -> str:
    """Gives "right", or "refused" or "wrong" with the reason."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        try:
            hubconv.convert(source, target, output=output, **{"loader": "vllm", **options})
        except hubconv.HubconvError as refusal:
            return f"refused: {refusal!s:.150}"
        try:
            name, error = judge(output, expected).worst
        except Exception as failure:
            return f"wrong: {failure!r:.150}"
    return "right" if error <= TOLERANCES[target] else f"wrong: {name} is off by {error:.2f}"
