"""The family file format, and the rules that it gives for each tensor."""

import hashlib
import re
import tomllib
from collections.abc import Container, Mapping
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError, field_validator

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.errors import HubconvError, UsageError, first_problem
from hubconv_core.globs import Globs
from hubconv_core.models.attention_rules import Frequencies, InterleavedHeads
from hubconv_core.models.denoiser_rules import (
    AllowedValues,
    Assumption,
    Constant,
    Marker,
    MetadataValue,
    Renames,
    Reshape,
)
from hubconv_core.models.entry import Entry
from hubconv_core.models.text_encoders import TextEncoderNames
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Spec

MAX_FAMILY_BYTES = 100_000
_FOLDER = Path(__file__).with_name("families")
_BUILT_IN_FILES = dict(sorted((path.stem, path) for path in _FOLDER.rglob("*.toml")))
CONVOLUTION = "convolution"
ROUTER = "router or gate"
NOT_UNDERSTOOD = "not known to be a Linear layer"


# vLLM joins each of these sets of neighbouring layers into one matrix.
_USUALLY_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
)
# These say which models an entry stands for, so an entry that extends it does not inherit them.
_NOT_INHERITED = {"signatures", "model_types", "relatives", "comfyui_text_encoder"}
# These hold for a model whichever layer rules are used for it.
_TRAITS = (
    "overflows_in_fp16",
    "has_transposed_weights",
    "comfyui_text_encoder",
    "gguf_components",
    "further_folders",
)


class NameStyle(StrEnum):
    """Whose spelling of a model's tensor names a signature has."""

    COMFYUI = "comfyui"
    DIFFUSERS = "diffusers"
    NATIVE = "native"


class Signature(Entry):
    """Tensor names that identify the model, as `loader` spells them."""

    loader: NameStyle
    present: tuple[str, ...]
    absent: tuple[str, ...] = ()
    # Another model has the same names, so a config must not name any other diffusers class than these.
    classes: tuple[str, ...] = ()

    def suits(self, config: Mapping[str, Any]) -> bool:
        return not self.classes or config.get("_class_name") in (None, *self.classes)

    def is_among(self, names: Container[str], prefix: str) -> bool:
        has_all = all(prefix + name in names for name in self.present)
        return has_all and not any(prefix + name in names for name in self.absent)


class Family(Entry):
    """One entry of the table of models. docs/families.md explains each field."""

    version: Literal[1] = 1
    title: str
    signatures: tuple[Signature, ...] = ()
    model_types: tuple[str, ...] = ()
    linear: tuple[str, ...] = ()
    fused_experts: tuple[str, ...] = ()
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    keep: dict[str, tuple[str, ...]] = {}
    renamed_on_load: tuple[str, ...] = ()
    measured_by_comfyui: tuple[str, ...] = ()
    needs_unpacked_weights: bool = False
    modules_on_load: dict[str, str] = {}
    never_cast: tuple[str, ...] = ()
    gguf_architecture: str | None = None
    renames: Renames = {}
    other_names_stay: bool = False
    swapped_halves: tuple[str, ...] = ()
    comfyui_config: tuple[str, ...] = ()
    fused_layers: tuple[tuple[str, ...], ...] = _USUALLY_FUSED
    relatives: tuple[str, ...] = ()
    overflows_in_fp16: bool = False
    has_transposed_weights: bool = False
    comfyui_text_encoder: TextEncoderNames | None = None
    gguf_components: tuple[str, ...] = ()
    further_folders: tuple[str, ...] = ()
    same_names: tuple[str, ...] = ()
    has_unet_names: bool = False
    diffusers_reads_original_names: bool = False
    optional: tuple[str, ...] | None = None
    always_swapped: tuple[str, ...] = ()
    reshaped: tuple[Reshape, ...] = ()
    dropped: tuple[str, ...] = ()
    absorbs: dict[str, str] = {}
    spellings: tuple[tuple[str, str], ...] = ()
    splits: dict[str, tuple[str, ...]] = {}
    constants: tuple[Constant, ...] = ()
    frequencies: tuple[Frequencies, ...] = ()
    interleaved_heads: InterleavedHeads | None = None
    repairs: Renames = {}
    needs_bare_names: bool = False
    bare_weights: tuple[str, ...] = ()
    markers: tuple[Marker, ...] = ()
    outer_markers: tuple[str, ...] = ()
    needed_in_gguf: tuple[str, ...] = ()
    config_metadata: dict[str, MetadataValue] = {}
    fixed_sizes: AllowedValues = {}
    assumptions: tuple[Assumption, ...] = ()

    @field_validator("spellings")
    @classmethod
    def _check_spellings(cls, spellings: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        for pattern, replacement in spellings:
            try:
                re.sub(pattern, replacement, "")
            except re.error as error:
                raise ValueError(f"{pattern} cannot be replaced: {error}") from error
        return spellings

    @property
    def has_name_table(self) -> bool:
        """Tells whether its tensors can be renamed between diffusers' names and the original ones."""
        return bool(self.renames) or self.has_unet_names

    @property
    def only_in_comfyui(self) -> set[str]:
        """Names the markers and constants, which are no weights, and which diffusers does not save."""
        constants = (name for constant in self.constants for name in constant.tensors)
        single = (entry.tensor for entries in (self.markers, self.frequencies) for entry in entries)
        return {*self.outer_markers, *single, *constants}

    def as_comfyui_spells(self, name: str) -> str:
        """Gives the name that ComfyUI turns this one into as it loads. Two spellings of a tensor share it."""
        for pattern, replacement in self.spellings:
            name = re.sub(pattern, replacement, name)
        return name

    @property
    def rules(self) -> str:
        """Gives the whole entry as JSON, which `from_rules` reads back."""
        return self.model_dump_json(exclude_defaults=True)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.rules.encode()).hexdigest()

    def reason_to_keep(self, tensor: Spec, prefix: str) -> str | None:
        """Says why a quantizer must leave this tensor alone. Returns None for a Linear weight."""
        if tensor.dtype not in FULL_PRECISION:
            return "not floating point"
        if not tensor.name.startswith(prefix):
            return "outside the denoiser"
        if len(tensor.shape) < 2 or tensor.count == 0:
            return "bias, norm or other vector"
        name = tensor.name.removeprefix(prefix)
        if reason := self.reason_by_name(name):
            return reason
        is_weight = name.rpartition(".")[2] == "weight"
        if is_weight and len(tensor.shape) > 2 and "expert" not in name:
            return CONVOLUTION
        if is_weight and len(tensor.shape) == 2 and self._linear_globs.match(name):
            return None if tensor.shape[1] <= MAX_ROW_ELEMENTS else "rows too long"
        return NOT_UNDERSTOOD

    def reason_by_name(self, name: str) -> str | None:
        """Gives the reason under which `keep` lists the name, if it does."""
        if not self._all_keep_globs.match(name):
            return None
        return next(reason for reason, globs in self._keep_globs.items() if globs.match(name))

    def is_bare_weight(self, name: str) -> bool:
        """Tells whether ComfyUI's model reads this tensor directly, so that nothing would decode it."""
        return self._bare_weight_globs.match(name)

    def fused_group(self, weight_name: str) -> str | None:
        """Gives a label that is the same for all the weights that a loader joins into one matrix."""
        if not weight_name.endswith(".weight"):
            return None
        parent, dot, layer = weight_name.removesuffix(".weight").rpartition(".")
        if dot and layer in self._first_of_fused:
            return f"{parent}.{self._first_of_fused[layer]}"
        return None

    def with_traits_of(self, known: "Family") -> "Family":
        """Keeps these layer rules, and adds what `known` says about the model itself."""
        traits = {name: getattr(known, name) for name in _TRAITS if getattr(known, name)}
        return self.model_copy(update=traits)

    @cached_property
    def _first_of_fused(self) -> dict[str, str]:
        return {layer: group[0] for group in self.fused_layers for layer in group}

    @cached_property
    def _keep_globs(self) -> dict[str, Globs]:
        return {reason: Globs(patterns) for reason, patterns in self.keep.items()}

    @cached_property
    def _all_keep_globs(self) -> Globs:
        """Gives them as one expression, since most of a large model's tensors match none."""
        return Globs(pattern for patterns in self.keep.values() for pattern in patterns)

    @cached_property
    def _bare_weight_globs(self) -> Globs:
        return Globs(self.bare_weights)

    @cached_property
    def _linear_globs(self) -> Globs:
        return Globs(self.linear)


@cache
def built_in() -> dict[str, Family]:
    return dict(sorted((general_families() | denoiser_families()).items()))


@cache
def general_families() -> dict[str, Family]:
    """Gives the families of transformers models and text encoders, and the fallbacks."""
    return _families_in(_FOLDER)


@cache
def denoiser_families() -> dict[str, Family]:
    """Gives them apart from the others, so that a language model does not wait for them to be read."""
    return _families_in(_FOLDER / "denoisers")


def _families_in(folder: Path) -> dict[str, Family]:
    # A file whose name starts with an underscore only holds what several others extend.
    return {path.stem: _read(path) for path in sorted(folder.glob("[!_]*.toml"))}


def catalogue_family() -> Family:
    """Gives the family of every model that has a blueprint and no family of its own."""
    return general_families()["transformers"]


def load_family(name_or_path: str) -> Family:
    if family := built_in().get(name_or_path.strip().lower()):
        return family
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        raise UsageError(
            f"There is no family or file called {name_or_path}.",
            f"The families are: {', '.join(built_in())}.",
        )
    if path.stat().st_size > MAX_FAMILY_BYTES:
        raise HubconvError(f"{path} is over {MAX_FAMILY_BYTES:,} bytes.", "Check that it is a family file.")
    return _read(path)


def from_rules(rules: str) -> Family:
    """Reads the copy of a family file that a receipt holds."""
    try:
        if len(rules) > 2 * MAX_FAMILY_BYTES:
            raise ValueError("it is too long")
        return Family.model_validate_json(rules)
    except ValueError as error:
        raise HubconvError(
            "The receipt holds a damaged family.", Phrase("Give the family file to --family.")
        ) from error


def _read(path: Path) -> Family:
    try:
        return Family.model_validate(_fields_in(path))
    except (ValueError, RecursionError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise HubconvError(f"{path} is not a family file ({problem}).", "See docs/families.md.") from error


def _fields_in(path: Path) -> dict[str, Any]:
    """Reads an entry over the one that it extends. Lists and tables are added to, and the rest replaced."""
    own = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if "extends" not in own:
        return own
    parent = str(own.pop("extends")).strip().lower()
    if parent not in _BUILT_IN_FILES:
        raise ValueError(
            f"extends must be one of: {', '.join(name for name in _BUILT_IN_FILES if name[0] != '_')}"
        )
    fields = {key: value for key, value in _built_in_fields(parent).items() if key not in _NOT_INHERITED}
    for key, value in own.items():
        # `expert_names` is always a list of three.
        fields[key] = value if key == "expert_names" else _extended(fields.get(key), value)
    return fields


@cache
def _built_in_fields(name: str) -> dict[str, Any]:
    return _fields_in(_BUILT_IN_FILES[name])


def _extended(inherited: object, own: object) -> object:
    if isinstance(inherited, list) and isinstance(own, list):
        return inherited + own
    if isinstance(inherited, dict) and isinstance(own, dict):
        return inherited | {key: _extended(inherited.get(key), value) for key, value in own.items()}
    return own
