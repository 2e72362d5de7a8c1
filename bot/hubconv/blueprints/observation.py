"""What was seen of a model that a library has built without weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hubconv_core.models.blueprint import Role

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Owner:
    """The sub-model or head that a tensor belongs to. Each becomes a section of the blueprint."""

    config: str
    model_type: str
    module: str = ""
    is_head: bool = False
    is_tower: bool = False


@dataclass(frozen=True, kw_only=True)
class Seen:
    role: Role
    shape: Shape
    loads_as: tuple[str, ...]
    is_tied: bool


@dataclass
class Owned:
    """An owner's tensors in every spelling, named from the end of their prefix."""

    prefixes: set[str] = field(default_factory=set)
    tensors: dict[str, Seen] = field(default_factory=dict)
    # Those of the loaded model that a checkpoint must give.
    needed: set[str] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class Observation:
    base_prefix: str
    owners: Mapping[Owner, Owned]
    unused: tuple[str, ...]
    expert_names: tuple[str, ...] = ()
    has_transposed_experts: bool = False
    # False if transformers is sure to fail on this model with any quantization_config.
    may_be_quantized: bool = True
