"""The family file format, and the rules that it gives for each tensor."""

import hashlib
import tomllib
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from hubconv_core.dtypes import FULL_PRECISION
from hubconv_core.errors import HubconvError, UsageError, first_problem
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase
from hubconv_core.tensor import MAX_ROW_ELEMENTS, Spec

MAX_FAMILY_BYTES = 100_000
CONVOLUTION = "convolution"
NOT_UNDERSTOOD = "not known to be a Linear layer"


class Signature(BaseModel):
    """Tensor names that identify the model, as `loader` spells them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    loader: Literal["comfyui", "diffusers", "native"]
    present: tuple[str, ...]
    absent: tuple[str, ...] = ()


class Family(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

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
    renames: dict[str, str | tuple[str, ...]] = {}
    other_names_stay: bool = False
    swapped_halves: tuple[str, ...] = ()
    comfyui_config: tuple[str, ...] = ()

    @property
    def rules(self) -> str:
        """All of it as JSON, which `from_rules` reads back."""
        return self.model_dump_json(exclude_defaults=True)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.rules.encode()).hexdigest()

    def reason_to_keep(self, tensor: Spec, prefix: str) -> str | None:
        """Why a quantizer must leave this tensor alone; None for a Linear weight that it may take."""
        if tensor.dtype not in FULL_PRECISION:
            return "not floating point"
        if not tensor.name.startswith(prefix):
            return "outside the denoiser"
        if len(tensor.shape) < 2 or tensor.count == 0:
            return "bias, norm or other vector"
        name = tensor.name.removeprefix(prefix)
        for reason, globs in self._keep_globs.items():
            if globs.match(name):
                return reason
        is_weight = name.rpartition(".")[2] == "weight"
        if is_weight and len(tensor.shape) > 2 and "expert" not in name:
            return CONVOLUTION
        if is_weight and len(tensor.shape) == 2 and self._linear_globs.match(name):
            return None if tensor.shape[1] <= MAX_ROW_ELEMENTS else "rows too long"
        return NOT_UNDERSTOOD

    @cached_property
    def _keep_globs(self) -> dict[str, Globs]:
        return {reason: Globs(patterns) for reason, patterns in self.keep.items()}

    @cached_property
    def _linear_globs(self) -> Globs:
        return Globs(self.linear)


@cache
def built_in() -> dict[str, Family]:
    return {path.stem: _read(path) for path in sorted(Path(__file__).with_name("families").glob("*.toml"))}


def load(name_or_path: str) -> Family:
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
    """For the copy of a family file that a receipt holds."""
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
        return Family.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, RecursionError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise HubconvError(f"{path} is not a family file ({problem}).", "See docs/families.md.") from error
