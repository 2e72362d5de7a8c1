"""What a library builds for a model: its tensors, what each one is, and how the config sizes them.

Names are patterns, in which `#` stands for the number of a block. A size is a formula over the config's
keys, such as `2*intermediate_size`, or None where none is known.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# Most blocks are named by a number alone. Switch Transformers has `expert_0`. The expression starts with the
# first digit and then looks behind it, which makes the search several times faster.
_NUMBER = re.compile(r"[0-9](?:(?<![^.].)|(?<=\.expert_.))[0-9]{0,8}(?![^.])")
ALWAYS = "always"
ONLY_BLOCK = "@"
# Which of an expert's gate, up and down matrices each kind of fused tensor holds.
EXPERT_PIECES = {"gate_up_proj": (0, 1), "up_proj": (1,), "down_proj": (2,)}

Formula = str | None


def pattern_of(name: str) -> str:
    return _NUMBER.sub("#", name)


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def with_numbers(pattern: str, numbers: tuple[int, ...]) -> str:
    """Fills a pattern in from the left. Numbers that are left over are not used."""
    return pattern.replace("#", "{}").format(*numbers)


class Role(StrEnum):
    LINEAR = "linear"
    # GPT-2's Linear layer, which is stored as [in, out].
    CONV1D = "conv1d"
    EMBEDDING = "embedding"
    # It is told from `OTHER` only in diffusers, where a setting can make the same layer a Linear one.
    CONVOLUTION = "convolution"
    # A layer's experts in one 3-D tensor, which the loader also reads as a matrix each.
    EXPERTS = "experts"
    # The loader splits, joins or transposes it.
    REARRANGED = "rearranged"
    OTHER = "other"


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A tensor under one of the names that the loader accepts for it."""

    role: Role = Role.OTHER
    shape: tuple[Formula, ...] = ()
    # The loaded model's tensors that it goes into, if they have other names.
    loads_as: tuple[str, ...] = ()
    # Whether tying embeddings gives its values to another tensor, or takes them from one.
    is_tied: bool = False


@dataclass(frozen=True, kw_only=True)
class Group:
    """Tensors of the loaded model that are there together or not at all."""

    names: tuple[str, ...]
    # How many blocks each `#` counts, or `ONLY_BLOCK` and the number of the one block that has them.
    counts: tuple[Formula, ...] = ()
    # `ALWAYS`, a flag of the config, `!` and a flag, or None if only the checkpoint tells.
    when: str | None = None


@dataclass(frozen=True, kw_only=True)
class Section:
    """A model or sub-model, or a task head. Its names follow a prefix, which depends on how it was saved."""

    # The dotted path of its config within config.json, and the type that was there.
    config: str = ""
    model_type: str
    # Its path in the loaded model, below any task wrapper.
    module: str = ""
    prefixes: tuple[str, ...]
    is_head: bool = False
    # Whether it only feeds pictures or sound to a language model.
    is_tower: bool = False
    slots: Mapping[str, Slot]
    groups: tuple[Group, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelClass:
    # Positions in the blueprint's `sections`.
    sections: tuple[int, ...]
    # What the names of the model under the head start with, if it has a head.
    base_prefix: str = ""
    # What it does, if that is one of the tasks that a card shows.
    task: str = ""


@dataclass(frozen=True, kw_only=True)
class DiffusersTraits:
    """What diffusers says about a denoiser's class, beside its tensors."""

    # The release of diffusers that was asked.
    version: str
    # Expressions for the modules that it keeps in fp32, or out of layerwise casting.
    sensitive: tuple[str, ...] = ()
    # Expressions for further modules that the model cannot run with in fp8.
    uncastable: tuple[str, ...] = ()
    has_single_file_loader: bool = False
    # The default of each setting that is no size: flags, words, and those that default to null.
    switches: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    # For diffusers, the name of the class.
    model_type: str
    sections: tuple[Section, ...]
    # The most typical class is first.
    classes: Mapping[str, ModelClass]
    # What a flag is, or how a size is derived, if config.json leaves it out.
    defaults: Mapping[str, bool | str] = field(default_factory=dict)
    # Other keys under which config.json may state a setting.
    synonyms: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Expressions for tensors that checkpoints may hold and the loader drops.
    unused: tuple[str, ...] = ()
    # The gate, up and down matrices of one expert, under the names that the loader reads.
    expert_names: tuple[str, ...] = ()
    # If so, the experts are fused as [experts, in, out], and a quantized model must hold them one by one.
    has_transposed_experts: bool = False
    # The targets whose output transformers did not load with the right values.
    failing_targets: tuple[str, ...] = ()
    # Whether it was drawn from the installed library for one config, and is not in the catalogue.
    is_exact: bool = False
    # None for a model of transformers.
    diffusers: DiffusersTraits | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Blueprint":
        values = _with_tuples(stored)
        values["sections"] = tuple(map(_section, stored["sections"]))
        values["classes"] = {
            name: ModelClass(**_with_tuples(each)) for name, each in stored["classes"].items()
        }
        values["synonyms"] = _with_tuples(stored.get("synonyms", {}))
        if traits := stored.get("diffusers"):
            values["diffusers"] = DiffusersTraits(**_with_tuples(traits))
        return cls(**values)


def _section(stored: Mapping[str, Any]) -> Section:
    values = _with_tuples(stored)
    values["slots"] = {name: _slot(slot) for name, slot in stored["slots"].items()}
    values["groups"] = tuple(Group(**_with_tuples(group)) for group in stored.get("groups", ()))
    return Section(**values)


def _slot(stored: Mapping[str, Any]) -> Slot:
    values = _with_tuples(stored)
    values["role"] = Role(stored.get("role", Role.OTHER))
    return Slot(**values)


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
