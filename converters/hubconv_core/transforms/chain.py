"""Applies a job's transforms: undo MLX's, tidy, dequantize, rename, merge, bake. It reads no weights."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace

from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.source.config_only import has_only_config
from hubconv_core.source.model import Model
from hubconv_core.source.root_files import is_lora
from hubconv_core.source.side_files import licences_of
from hubconv_core.tables.containers import Container
from hubconv_core.transforms.dequantize import dequantized
from hubconv_core.transforms.from_mlx.reading import (
    checked_against_mlx,
    from_mlx,
    is_changed_by_mlx,
    noting_mlx_form,
)
from hubconv_core.transforms.lora.adapter import Adapter
from hubconv_core.transforms.merge import merged_onto
from hubconv_core.transforms.onto_pipeline.assembly import is_diffusers_base, onto_pipeline
from hubconv_core.transforms.onto_pipeline.filling import check_fits_config
from hubconv_core.transforms.other_components import with_access_to_all
from hubconv_core.transforms.tidying import (
    AskLibrary,
    tidied,
    with_fitting_blueprints,
    without_quantizer_files,
)

Transform = Callable[[Model], Model]


@dataclass(frozen=True)
class LoaderTransforms:
    """What one loader needs done to a model for one target."""

    # These run before LoRAs are matched to names. A merge takes their place, since it gives its own names.
    renaming: tuple[Transform, ...] = ()
    finishing: tuple[Transform, ...] = ()
    # Whether the finishing steps drop all of an all-in-one file but its denoiser.
    writes_denoisers_only: bool = False


def _dequantize_primary_parts(model: Model) -> Model:
    return model.with_parts(dequantized(part) if part.primary else part for part in model.parts)


def _only_primary_parts(model: Model) -> Model:
    others = tuple(part for part in model.parts if not part.primary)
    return replace(model, parts=tuple(model.primary_parts), set_aside=others)


def _as_one_file(model: Model) -> Model:
    """Drops the source's configs, which no longer describe a merge under other names."""
    part = replace(model.parts[0], config={}, folder="")
    return replace(model, parts=(part,), pipeline_class=None, side_files=licences_of(model.side_files))


def _check_pair(model: Model, base: Model, *, into_pipeline: bool) -> None:
    """Refuses the two mix-ups that a merge would blame on the tensors' names."""
    if has_only_config(base) and not into_pipeline:
        raise HubconvError(
            f"The base in {base.name} has a config.json, and no weights to merge onto.",
            Phrase("Add --for=diffusers to write a folder with that config, or name a base with weights."),
        )
    if is_lora(model.parts[0].checkpoint.tensors) and not is_lora(base.parts[0].checkpoint.tensors):
        raise HubconvError(
            f"{model.name} is a LoRA, and not a fine-tune's weights.",
            Phrase("Convert the base itself, and give the LoRA to --lora."),
        )


class Chain:
    """A model with its merge base and LoRAs.

    Each result is remembered. Targets that need the same transforms so get the same tensors, which the engine
    then reads once.
    """

    def __init__(
        self,
        model: Model,
        base: Model | None = None,
        adapters: Sequence[Adapter] = (),
        ask_library: AskLibrary | None = None,
        *,
        into_pipeline: bool = False,
    ) -> None:
        """With `into_pipeline`, a base that diffusers loads gives the output its names and folders."""
        if base:
            _check_pair(model, base, into_pipeline=into_pipeline)
        self._into_pipeline = into_pipeline
        self._ask_library = ask_library
        self.model = model
        self.base = base
        self.adapters = adapters
        self._results: dict[tuple[Transform, ...], Model | HubconvError] = {(): model}

    def starting_from(self, change: Transform) -> "Chain":
        """Gives the same chain for a changed model and base."""
        other = copy(self)
        other.model = change(self.model)
        other.base = change(self.base) if self.base else None
        other._results = {(): other.model}
        return other

    def transformed(
        self, own: LoaderTransforms, *, primary_only: bool, copies: bool, keeps_mlx_form: bool = False
    ) -> Model:
        """Gives the model after the job's transforms and the loader's own.

        With `copies`, quantized tensors stay as they are stored, unless something must change them. With
        `keeps_mlx_form`, MLX's names, axes and shifted norms stay too.
        """
        steps = self._reading(primary_only=primary_only, copies=copies, keeps_mlx_form=keeps_mlx_form)
        steps += self._merging(primary_only=primary_only) if self.base else own.renaming
        if self.adapters:
            steps.append(self._bake_into_denoisers if own.writes_denoisers_only else self._bake)
        steps += own.finishing
        if self.base and not self._keeps_base_layout:
            steps.append(_as_one_file)
        return self._with_other_licences(self._after(tuple(steps)))

    def merged(self) -> Model:
        """Gives the denoiser as its base completes it, before any LoRA or a loader's own transforms."""
        steps = self._reading(primary_only=True, copies=False) + self._merging(primary_only=True)
        if not self._keeps_base_layout:
            steps.append(_as_one_file)
        return self._after(tuple(steps))

    def as_read(self, *, primary_only: bool, copies: bool) -> Model:
        """Gives the model that `transformed` starts from, before any merge, LoRA or renaming."""
        return self._after(tuple(self._reading(primary_only=primary_only, copies=copies)))

    def under_own_names(self) -> Model:
        """Gives the source with MLX's changes undone, or as it is stored if they cannot be."""
        try:
            return self._after((from_mlx,))
        except HubconvError:
            return self.model

    @property
    def is_only_for_mlx(self) -> bool:
        """Tells whether a copy of the source would be in a form that only MLX computes rightly with."""
        return not self.adapters and not self.base and self._is_in_mlx_form

    @property
    def _is_in_mlx_form(self) -> bool:
        try:
            return is_changed_by_mlx(self.model, self._after((from_mlx,)))
        except HubconvError:
            return True

    def _reading(self, *, primary_only: bool, copies: bool, keeps_mlx_form: bool = False) -> list[Transform]:
        is_gguf = any(part.weights.container is Container.GGUF for part in self.model.parts)
        decodes = not copies or is_gguf or self.base or self.adapters
        decoding = [_dequantize_primary_parts] if decodes else []
        steps: list[Transform]
        if not keeps_mlx_form:
            steps = [from_mlx, tidied, *decoding, without_quantizer_files, self._look, checked_against_mlx]
        elif self._is_in_mlx_form:
            # Tidying would take MLX's prefixes for those of a training wrapper.
            steps = [noting_mlx_form, *decoding]
        else:
            steps = [tidied, *decoding, without_quantizer_files, self._look]
        if primary_only or self.base:
            steps.append(_only_primary_parts)
        return steps

    def _merging(self, *, primary_only: bool) -> list[Transform]:
        if not self._keeps_base_layout:
            return [self._merge]
        return [self._fill_pipeline, _only_primary_parts] if primary_only else [self._fill_pipeline]

    @property
    def _keeps_base_layout(self) -> bool:
        return self._into_pipeline and self.base is not None and is_diffusers_base(self.base)

    def _look(self, model: Model) -> Model:
        return with_fitting_blueprints(model, self._ask_library) if self._ask_library else model

    def _after(self, steps: tuple[Transform, ...]) -> Model:
        if steps not in self._results:
            try:
                self._results[steps] = steps[-1](self._after(steps[:-1]))
            except HubconvError as refusal:
                # Or `inspect` would fetch a refused tokenizer again for each GGUF type.
                self._results[steps] = refusal
        result = self._results[steps]
        if isinstance(result, HubconvError):
            raise result
        return result

    def _merge(self, model: Model) -> Model:
        return merged_onto(model, self.base) if self.base else model

    def _fill_pipeline(self, model: Model) -> Model:
        if not self.base:
            return model
        result = onto_pipeline(model, self.base)
        if has_only_config(self.base):
            result = self._look(result)
            check_fits_config(result.parts[0], model.name)
        return result

    def _bake(self, model: Model) -> Model:
        # Most jobs have no adapter, and need not pay for importing all that bakes one.
        from hubconv_core.transforms.lora.peft_model import baked_into

        return with_access_to_all(model, lambda opened: baked_into(opened, self.adapters))

    def _bake_into_denoisers(self, model: Model) -> Model:
        from hubconv_core.transforms.lora.peft_model import baked_into

        return baked_into(model, self.adapters, denoisers_only=True)

    def _with_other_licences(self, model: Model) -> Model:
        side_files = dict(model.side_files)
        others = [(self.base.name, self.base.side_files)] if self.base else []
        others += [(adapter.source_name, adapter.side_files) for adapter in self.adapters]
        for name, files in others:
            for path, blob in licences_of(files).items():
                owner = re.sub(r"[^A-Za-z0-9]+", "-", name)
                side_files[f"{owner}-{path}" if path in side_files else path] = blob
        return replace(model, side_files=side_files)
