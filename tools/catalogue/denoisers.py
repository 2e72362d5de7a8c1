"""Draws the blueprint of one of diffusers' denoiser classes."""

import copy
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.census.denoiser_configs import default_config
from benchmarks.census.denoiser_judging import Subject, runs, saved_denoiser
from hubconv.blueprints.denoisers import denoiser_blueprint
from hubconv.blueprints.drafting import draft_section
from hubconv_core.models.blueprint import ALWAYS, Blueprint, pattern_of
from hubconv_core.models.comparison import Differences
from hubconv_core.models.denoiser_fit import DenoiserFit
from hubconv_core.tensor import Spec
from tools.catalogue.denoiser_variants import DenoiserProber, has_no_blocks
from tools.catalogue.fitting import Fitted
from tools.catalogue.variants import Variant


def blueprint_of_denoiser(class_name: str) -> Blueprint:
    variants = DenoiserProber(class_name).variants()
    with tempfile.TemporaryDirectory() as folder:
        subject = saved_denoiser(class_name, Path(folder))
    blueprint = _drafted(class_name, subject.model, variants)
    for variant in variants:
        blueprint = _true_of(blueprint, variant)
    uncastable = _uncastable_modules(subject, blueprint.diffusers.sensitive)
    switches = {key: value for key, value in default_config(class_name).items() if _is_switch(value)}
    return replace(
        blueprint, diffusers=replace(blueprint.diffusers, uncastable=uncastable, switches=switches)
    )


def differences_in(blueprint: Blueprint, variant: Variant) -> Differences:
    """Gives what hubconv would say of the variant's tensors, all of which is a false alarm."""
    (owned,) = variant.observation.owners.values()
    current = {name: seen for name, seen in owned.tensors.items() if seen.loads_as == (name,)}
    tensors = {name: Spec(name, "F32", seen.shape) for name, seen in current.items()}
    return DenoiserFit(blueprint, variant.settings, tensors).differences


def _is_switch(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_switch, value))
    return value is None or isinstance(value, bool | str)


def _drafted(class_name: str, model: torch.nn.Module, variants: Sequence[Variant]) -> Blueprint:
    # A config that asks for no blocks would make every block's tensors look optional.
    variants = [each for each in variants if not has_no_blocks(each)]
    (owner,) = variants[0].observation.owners
    section = draft_section(owner, [each.observation.owners[owner] for each in variants], Fitted(variants))
    flags = sorted({group.when.lstrip("!") for group in section.groups if group.when not in (None, ALWAYS)})
    defaults = default_config(class_name)
    blueprint = denoiser_blueprint(class_name, model, section)
    return replace(blueprint, defaults={flag: defaults[flag] for flag in flags})


def _true_of(blueprint: Blueprint, variant: Variant) -> Blueprint:
    """Stops asking for the tensors that hubconv would wrongly miss in this variant, or call unused."""
    found = differences_in(blueprint, variant)
    doubtful = {pattern_of(name) for name in (*found.missing, *found.unused)}
    if not doubtful:
        return blueprint
    (section,) = blueprint.sections
    groups = [
        replace(group, names=tuple(name for name in group.names if name not in doubtful))
        for group in section.groups
    ]
    section = replace(section, groups=tuple(group for group in groups if group.names))
    return replace(blueprint, sections=(section,))


def _uncastable_modules(subject: Subject, sensitive: tuple[str, ...]) -> tuple[str, ...]:
    """Finds the modules that layerwise casting must also skip, since the model reads their weights' type."""

    def runs_without(skipped: list[str]) -> bool:
        model = copy.deepcopy(subject.model)
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16, (*sensitive, *skipped))
        return runs(model, subject.inputs)

    if subject.inputs is None or runs_without([]):
        return ()
    skipped = [f"^{re.escape(name)}$" for name, _ in subject.model.named_children()]
    for pattern in list(skipped):
        fewer = [each for each in skipped if each != pattern]
        if runs_without(fewer):
            skipped = fewer
    return tuple(skipped)
