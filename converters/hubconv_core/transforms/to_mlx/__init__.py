"""Gives a model of transformers the tensors and the config that mlx-lm and mlx-vlm load as they are."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats.safetensors import MLX_FORMAT
from hubconv_core.globs import Globs
from hubconv_core.models.mlx_types import MlxType, mlx_model_types, mlx_type_of
from hubconv_core.models.placement import class_in
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model, Part
from hubconv_core.tensor import Checkpoint
from hubconv_core.transforms.to_mlx.config import language_settings, whole_config
from hubconv_core.transforms.to_mlx.head import with_head_settled
from hubconv_core.transforms.to_mlx.tensors import mlx_tensors, unknown_tensors

_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# mlx-lm would take the model for one that NVIDIA's optimizer quantized.
_MODELOPT_FILE = "hf_quant_config.json"


def why_not_generating(part: Part) -> str | None:
    """Says why mlx-lm has no class for the model, if its own class does not generate text."""
    name = part.placement.class_name if part.placement else class_in(part.config)
    if not name or name.endswith(_GENERATING_CLASSES):
        return None
    return f"mlx-lm runs only models that generate text, and this is a {name}"


def why_unknown(config: Mapping[str, Any]) -> str | None:
    name = str(config.get("model_type"))[:100]
    if name in mlx_model_types():
        return None
    similar = get_close_matches(name, mlx_model_types(), cutoff=0.7)
    known = f" (it knows {some_of(similar)}; docs/mlx.md lists all)" if similar else " (see docs/mlx.md)"
    return f"hubconv does not know how MLX names the tensors of a {name}{known}"


def rules_for(part: Part) -> MlxType:
    if rules := mlx_type_of(part.config):
        return rules
    raise HubconvError(
        f"Cannot write {part.weights.label} for mlx: {why_unknown(part.config)}.",
        "Try mlx-lm's own `mlx_lm.convert`.",
    )


def for_mlx(model: Model) -> Model:
    part, *others = sorted(model.parts, key=lambda part: not part.primary)
    _check_is_decoded(part)
    rules = rules_for(part)
    notes: list[str] = []
    settings = language_settings(part.config, rules, notes)
    _check_is_its_type(part, rules, settings)
    tensors = mlx_tensors(part, rules, settings)
    tensors, is_tied = with_head_settled(tensors, rules, part, settings, notes)
    has_towers = any(map(Globs(rules.towers).match, tensors))
    config = whole_config(part.config, rules, settings, is_tied=is_tied, has_towers=has_towers)
    part = replace(part, checkpoint=Checkpoint(tensors, {"format": MLX_FORMAT}), config=config)
    side_files = {path: blob for path, blob in model.side_files.items() if path != _MODELOPT_FILE}
    return replace(model.with_parts([part, *others], *notes), side_files=side_files)


def with_twin_head(model: Model) -> Model:
    """Repeats the embedding as the head, if MLX needs that of a quantized model."""
    part, *others = model.parts
    rules = rules_for(part)
    tensors = part.checkpoint.tensors
    if rules.ties != "twice" or rules.embedding not in tensors:
        return model
    head = replace(tensors[rules.embedding], name=rules.head)
    return model.with_parts([part.with_tensors({**tensors, head.name: head}), *others])


def _check_is_decoded(part: Part) -> None:
    """Refuses a quantized source that is only copied, since its scales would not follow the renaming."""
    if sign := part.sign_of_quantization:
        raise HubconvError(
            f"{part.weights.label} is quantized ({sign}), and cannot be written for MLX as it is stored.",
            Phrase("Use --to=mlx:4bit or bf16, which decode the forms that hubconv reads."),
        )


def _check_is_its_type(part: Part, rules: MlxType, settings: Mapping[str, Any]) -> None:
    """Refuses a model that only the repo's own code builds, since MLX would build the usual one."""
    if not part.has_own_code:
        return
    found = part.differences
    unknown = unknown_tensors(part, rules, settings)
    if found.are_faults or unknown:
        raise HubconvError(
            f"The repo's own code builds another model than MLX's {part.config['model_type']}. They differ "
            f"in {some_of([*found.missing, *found.misshapen, *unknown])}.",
            Phrase("Use --for=transformers, which can run that code."),
        )
