"""Has mlx-lm compute with a tiny model of each text type that hubconv writes for it."""

import json
import shutil
from pathlib import Path

import transformers

import hubconv
from hubconv_core.models.mlx_types import mlx_model_types, mlx_type
from tests.support import mlx_models as tiny

# Four types have another form of GELU in MLX, which makes a difference of up to 0.0002.
_EXACT = 3e-4


def mlx_census(folder: Path, _rounds: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| `model_type` | fp32 | `mlx:8bit` | `mlx:4bit` | mlx-lm's own 4 bits | Verdict |")
    print("|---|---|---|---|---|---|")
    for name in mlx_model_types():
        if not mlx_type(name).towers:
            print(_row(name, folder / name))
            shutil.rmtree(folder / name)


def _row(name: str, folder: Path) -> str:
    model = tiny.build(name)
    source = folder / "source"
    model.save_pretrained(source)
    expected = tiny.logits_in_transformers(model)
    errors = []
    faults = []
    for target, output in (("fp32", "exact"), ("mlx:8bit", "eight"), ("mlx:4bit", "four")):
        options = {} if target == "fp32" else {"group_size": 32}
        hubconv.convert(source, target, loader="mlx", output=folder / output, **options)
        errors.append(tiny.distance(tiny.logits_in_mlx(folder / output), expected))
        if hubconv.verify(folder / output, source).problems:
            faults.append(f"`verify` fails in {target}")
    own_logits, own_bits = tiny.quantized_by_mlx(folder / "exact", 4)
    if tiny.bits_by_layer(folder / "four") != own_bits:
        faults.append("other layers or bits than mlx-lm's")
    # mlx-lm has transformers load the tokenizer, which fails if it cannot read the config.
    transformers.AutoConfig.from_pretrained(folder / "four")
    _leave_defaults_out(source, name)
    hubconv.convert(source, "fp32", loader="mlx", output=folder / "short")
    exact = max(errors[0], tiny.distance(tiny.logits_in_mlx(folder / "short"), expected))
    exact = max(exact, tiny.distance(tiny.logits_in_mlx(folder / "exact", stepwise=True), expected))
    if not exact < _EXACT:
        faults.append("other logits")
    verdict = f"**Wrong**: {'; '.join(faults)}" if faults else "Right"
    own_error = tiny.distance(own_logits, expected)
    return f"| `{name}` | {exact:.0e} | {errors[1]:.3f} | {errors[2]:.2f} | {own_error:.2f} | {verdict} |"


def _leave_defaults_out(source: Path, name: str) -> None:
    """Shortens the config to the settings that transformers would not assume, as older versions saved it."""
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    stated = json.loads((source / "config.json").read_text())
    assumed = [key for key, value in stated.items() if key in defaults and defaults[key] == value]
    tiny.edit_config(source, without=set(assumed) - {"model_type"})
