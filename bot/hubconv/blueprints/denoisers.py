"""Builds a denoiser of diffusers without weights, and looks at it and at what its class declares."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from diffusers.hooks.layerwise_casting import DEFAULT_SKIP_MODULES_PATTERN
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.models.modeling_utils import no_init_weights

from hubconv.blueprints.drafting import AsSeen, draft_section
from hubconv.blueprints.limits import in_proportion_to
from hubconv.blueprints.observation import Observation, Owned, Owner, Seen, Shape
from hubconv_core.models.blueprint import Blueprint, DiffusersTraits, ModelClass, Role, Section
from hubconv_core.models.denoiser_fit import OLD_ATTENTION_NAMES


def exact_denoiser_blueprint(
    config: Mapping[str, Any], shapes: Mapping[str, Shape], kind: type | None = None
) -> Blueprint | None:
    """Draws a blueprint that holds for this config alone. `kind` is a class that diffusers does not have."""
    try:
        with in_proportion_to(shapes):
            model = without_weights(kind or getattr(diffusers, config["_class_name"]), config)
        ((owner, owned),) = observe_denoiser(model).owners.items()
    except Exception:
        # A stranger's config can make a model's constructor fail in any way.
        return None
    section = draft_section(owner, [owned], AsSeen())
    return denoiser_blueprint(config["_class_name"], model, section, is_exact=True)


def without_weights(kind: Any, config: Mapping[str, Any]) -> torch.nn.Module:
    with _quietly(), torch.device("meta"), no_init_weights():
        model: torch.nn.Module = kind.from_config(dict(config))
    return model


def denoiser_blueprint(class_name: str, model: Any, section: Section, *, is_exact: bool = False) -> Blueprint:
    # `enable_layerwise_casting` in diffusers 0.43 searches for all three kinds in the names of modules.
    sensitive = {
        *DEFAULT_SKIP_MODULES_PATTERN,
        *(model._keep_in_fp32_modules or ()),
        *(model._skip_layerwise_casting_patterns or ()),
    }
    is_listed = any(kind.__name__ in SINGLE_FILE_LOADABLE_CLASSES for kind in type(model).__mro__)
    return Blueprint(
        model_type=class_name,
        sections=(section,),
        classes={class_name: ModelClass(sections=(0,))},
        unused=tuple(sorted(model._keys_to_ignore_on_load_unexpected or ())),
        is_exact=is_exact,
        diffusers=DiffusersTraits(
            version=diffusers.__version__,
            sensitive=tuple(sorted(sensitive)),
            has_single_file_loader=is_listed and hasattr(model, "from_single_file"),
        ),
    )


def observe_denoiser(model: Any) -> Observation:
    modules = dict(model.named_modules(remove_duplicate=False))
    # Buffers get their values from the constructor, so a checkpoint may lack them.
    owned = Owned(prefixes={""}, needed={name for name, _ in model.named_parameters()})
    for name, tensor in model.state_dict().items():
        path, _, kind = name.rpartition(".")
        role = _role_of(modules.get(path)) if kind == "weight" else Role.OTHER
        owned.tensors[name] = Seen(role=role, shape=tuple(tensor.shape), loads_as=(name,), is_tied=False)
    for old, name in _old_names(model, owned.tensors).items():
        owned.tensors[old] = owned.tensors[name]
    owner = Owner(config="", model_type="")
    return Observation(base_prefix="", owners={owner: owned}, unused=())


def _role_of(module: torch.nn.Module | None) -> Role:
    # A subclass with its own `forward` may do anything with its weight, and GGUF's layer would replace it.
    if isinstance(module, torch.nn.Linear) and type(module).forward is torch.nn.Linear.forward:
        # torch's MultiheadAttention reads the weight of this subclass without calling it.
        is_called = not isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
        return Role.LINEAR if is_called else Role.OTHER
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return Role.CONVOLUTION
    return Role.EMBEDDING if isinstance(module, torch.nn.Embedding) else Role.OTHER


def _old_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Gives each older name that the loader still accepts, with the name that it loads it under."""
    offered = {}
    for name in names:
        for old, new in OLD_ATTENTION_NAMES.items():
            if new in name:
                offered[name.replace(new, old)] = name
    renamed = {old: old for old in offered}
    model._fix_state_dict_keys_on_load(renamed)
    return {old: name for old, name in offered.items() if renamed.get(name) == old}


@contextmanager
def _quietly() -> Iterator[None]:
    logging: Any = diffusers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
