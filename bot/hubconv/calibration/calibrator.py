"""One run of `hubconv calibrate`: load, measure or restore, judge, and write each export."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hubconv.api.convert import convert
from hubconv.calibration import evidence, files
from hubconv.calibration.measuring import Measurement
from hubconv.calibration.prompts import prompts_for
from hubconv.calibration.request import CalibrationRequest
from hubconv.calibration.simulation.checkpoint import Backbone, packed_state, unsaved_buffers
from hubconv.calibration.simulation.numerics import Stored
from hubconv.calibration.simulation.quantizing import quantize_model
from hubconv.calibration.simulation.rebuilding import config_of
from hubconv.calibration.subjects import (
    LANGUAGE_MODEL,
    LanguageModel,
    Pipeline,
    Subject,
    check_has_no_code,
    choose_device,
    explaining,
    local_folder,
)
from hubconv.job.access import Access
from hubconv.job.opening import open_source
from hubconv.job.request import Selection
from hubconv.job.results import CalibrationResult, OnProgress, reporter
from hubconv.output.scratch import scratch_folder
from hubconv_core.engine.workers import check_cancel
from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats.calibration_file import PICTURE, CalibrationRecord, difference_from
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part, refuse_quantized
from hubconv_core.tables.loaders import SourceForm
from hubconv_core.tables.schemes import SCHEMES
from hubconv_core.units import counted

_USUAL_BACKBONES = ("unet", "transformer")
_RECORDED = {
    "alpha",
    "lowrank",
    "percentile",
    "collect_method",
    "batch_size",
    "n_steps",
    "model_dtype",
    "seed",
    "compress",
}


class _AllCalled(HubconvError):
    """Stops a run that was needed only for its first calls."""


class Calibrator:
    """One calibration. Making it checks all that can be checked without loading the model."""

    def __init__(self, request: CalibrationRequest, access: Access, progress: OnProgress | None) -> None:
        self._request = request
        self._access = access
        self._progress = progress
        self._device = choose_device(request.device)
        selection = Selection.of(source=request.location, revision=request.revision)
        self._source = open_source(selection, access, SourceForm.PIPELINE)
        self._is_pipeline = self._source.model.is_pipeline
        self._restored = files.restore(request.restore_from) if request.restore_from else None
        self._parts = self._backbones()
        check_has_no_code(self._source.model)
        self._places = files.Destinations.of(request, self._source, list(self._parts))
        self._prompts, self._held_out = prompts_for(request, access, is_pipeline=self._is_pipeline)
        self._notes: list[str] = []

    def _backbones(self) -> dict[str, Part]:
        """Chooses the parts to quantize, by the names that the calibration gives them."""
        request = self._request
        available = self._components()
        if self._restored:
            names = list(self._restored[0].components)
        else:
            usual_first = [name for name in (*_USUAL_BACKBONES, *available) if name in available]
            names = list(request.backbone) or usual_first[:1]
        given_dtypes = [name for name in request.dtypes if name != "default" and self._is_pipeline]
        if unknown := [name for name in (*names, *given_dtypes) if name not in available]:
            raise UsageError(
                f"{self._source.model.name} has no component {unknown[0][:100]}.",
                f"Choose among: {some_of(available, 12)}.",
            )
        parts = {name: available[name] for name in names}
        for name, part in parts.items():
            refuse_quantized(part)
            self._check_restored_fits(name, part)
        tensor_names = [name for part in parts.values() for name in part.checkpoint.tensors]
        for pattern in request.keep:
            if not any(map(Globs([pattern]).match, tensor_names)):
                raise HubconvError(
                    Phrase("--keep={} matches no layer.", pattern), "`hubconv inspect --tensors` lists them."
                )
        return parts

    def _components(self) -> dict[str, Part]:
        model = self._source.model
        if self._is_pipeline:
            return {part.folder: part for part in model.parts}
        if not model.parts[0].is_transformers or model.parts[0].folder:
            raise HubconvError(
                "Calibrating runs the model, so it needs a whole diffusers pipeline or a transformers "
                f"language model, and {model.name} is neither.",
                "Give the repo that has model_index.json or config.json.",
            )
        return {LANGUAGE_MODEL: model.parts[0]}

    def _check_restored_fits(self, name: str, part: Part) -> None:
        if not self._restored:
            return
        record, _ = self._restored
        if difference := difference_from(record.components[name], part.checkpoint):
            raise HubconvError(
                f"{self._request.restore_from} was made from another model: {difference}.",
                "Calibrate this one.",
            )

    @torch.no_grad()
    def run(self) -> CalibrationResult:
        request = self._request
        subject = self._load()
        backbones = {name: subject.backbone(name) for name in self._parts}
        record, tensors = self._restored or self._measure(subject)
        self._note_idle_options(record)
        expected = [] if self._restored else self._outputs(subject, "judging the original")
        buffers = {name: unsaved_buffers(backbones[name]) for name in self._places.checkpoints}
        originals = {
            name: backbones[name].state_dict() for name in self._places.checkpoints if not request.compress
        }
        for name, backbone in backbones.items():
            quantize_model(backbone, name, record, tensors, compress=request.compress)
        if expected:
            record = self._judged(record, tensors, expected, self._outputs(subject, "judging the result"))
        # First, so that an export that fails can be repeated with --restore-from.
        if self._places.calibration:
            files.write_whole(self._places.calibration, partial(files.save_calibration, record, tensors))
        for name, path in self._places.checkpoints.items():
            own = record.model_copy(update={"components": {name: record.components[name]}})
            own_tensors = {
                key: tensor for key, tensor in tensors.items() if key == PICTURE or key.startswith(f"{name}/")
            }
            state = originals.get(name) or packed_state(backbones[name], record.components[name].attention)
            files.write_whole(
                path, Backbone(own, own_tensors, config_of(backbones[name]), state, buffers[name]).save
            )
        if request.hf_ckpt_dir:
            self._export_for_the_hub(record, tensors, request.hf_ckpt_dir)
        return CalibrationResult(
            source=self._source.record,
            format=record.format,
            algorithm=record.algorithm,
            layers={name: len(own.layers) for name, own in record.components.items()},
            evidence=record.evidence,
            path=self._places.calibration,
            checkpoints=list(self._places.checkpoints.values()),
            hf_checkpoint=request.hf_ckpt_dir,
            onnx=self._export_onnx(subject) if request.onnx_dir else [],
            notes=[*self._notes, *record.warnings],
        )

    def _note_idle_options(self, record: CalibrationRecord) -> None:
        request = self._request
        layers = (layer for component in record.components.values() for layer in component.layers.values())
        self._notes += request.idle_notes(
            is_pipeline=self._is_pipeline,
            has_convolutions=any(len(layer.shape) == 4 for layer in layers),
            on_cpu=self._device == "cpu",
        )
        dtype = record.settings.get("model_dtype", request.model_dtype)
        if dtype != request.model_dtype:
            self._notes.append(
                f"It was calibrated in {dtype}. For the same outputs, give that to --model-dtype."
            )

    def _judged(
        self,
        record: CalibrationRecord,
        tensors: Stored,
        expected: Sequence[torch.Tensor],
        found: Sequence[torch.Tensor],
    ) -> CalibrationRecord:
        """Gives the record with its evidence. A pipeline's pictures are added to `tensors`."""
        if not self._is_pipeline:
            return record.model_copy(update={"evidence": evidence.divergence(expected, found)})
        record = record.model_copy(update={"evidence": evidence.psnr(expected, found)})
        picture = evidence.side_by_side(expected, found)
        tensors[PICTURE] = torch.frombuffer(bytearray(picture), dtype=torch.uint8)
        return record

    def _load(self) -> Subject:
        source = self._source
        folder = local_folder(source, self._access) / (source.record.component or "")
        with explaining(f"loading {source.name}"):
            if not self._is_pipeline:
                return LanguageModel(folder, source.model, self._request, self._device)
            return Pipeline(
                folder,
                source.model,
                self._request,
                self._device,
                decodes=any("vae" in name for name in self._parts),
            )

    def _measure(self, subject: Subject) -> tuple[CalibrationRecord, Stored]:
        request = self._request
        measurement = Measurement(subject, self._parts, self._request)
        with explaining("running the model"):
            measurement.run(
                self._prompts, reporter("calibrating", self._progress, self._access.cancel, "prompts")
            )
        fitted = {
            name: measurement.fit(name, partial(check_cancel, self._access.cancel)) for name in self._parts
        }
        self._notes += measurement.notes
        if len(self._prompts) < request.calib_size:
            verb = "is" if len(self._prompts) == 1 else "are"
            prompts = counted(len(self._prompts), "prompt")
            self._notes.append(f"There {verb} only {prompts}. Give more with --prompts-file or --dataset.")
        if others := [
            part.folder for part in self._source.model.primary_parts if part not in self._parts.values()
        ]:
            self._notes.append(f"{some_of(others)} stays in full precision. Add it with --backbone.")
        record = CalibrationRecord(
            source=self._source.name,
            format=request.format,
            algorithm=request.quant_algo,
            block_size=request.block_size if request.rules.has_blocks else 16,
            components={name: component for name, (component, _) in fitted.items()},
            settings={**request.model_dump(include=_RECORDED), "prompts": len(self._prompts)},
        )
        return record, {key: tensor for _, tensors in fitted.values() for key, tensor in tensors.items()}

    def _outputs(self, subject: Subject, stage: str) -> list[torch.Tensor]:
        report = reporter(stage, self._progress, self._access.cancel, "prompts")
        outputs: list[torch.Tensor] = []
        with explaining(stage):
            for prompt in self._held_out:
                outputs.append(subject.output(prompt, self._request.seed + len(outputs)))
                report(len(outputs), len(self._held_out))
        return outputs

    def _export_for_the_hub(self, record: CalibrationRecord, tensors: Stored, folder: Path) -> None:
        request = self._request
        snapshot = self._source.snapshot
        location = self._source.record.pinned if snapshot and not snapshot.offline else request.location
        with scratch_folder() as scratch:
            path = self._places.calibration
            if path is None:
                path = scratch / "calibration.safetensors"
                files.save_calibration(record, tensors, path)
            result = convert(
                str(location),
                next(name for name, scheme in SCHEMES.items() if scheme.calibrated_as == record.format),
                loader="modelopt",
                calibration=path,
                output=folder,
                overwrite=request.overwrite,
                token=self._access.token,
                progress=self._progress,
                cancel=self._access.cancel,
            )
        self._notes += result.outputs[0].notes

    def _export_onnx(self, subject: Subject) -> list[Path]:
        from hubconv.calibration.simulation.onnx_export import export_onnx

        calls = self._first_calls(subject)
        written = []
        around = getattr(torch, self._request.trt_high_precision_dtype)
        for name, folder in self._places.onnx_folders.items():
            if name not in calls:
                self._notes.append(f"{name} has no ONNX export: the pipeline does not call it as a whole.")
                continue
            written.append(folder / files.ONNX_FILES[0])
            export = partial(export_onnx, subject.backbone(name).to(self._device), calls[name], around)
            files.write_whole(written[-1], export, files.ONNX_FILES[1:])
        return written

    def _first_calls(self, subject: Subject) -> dict[str, Any]:
        """Records each backbone's first call, which fixes the shapes of the ONNX model's inputs."""
        calls: dict[str, Any] = {}

        def remember(name: str, _module: object, arguments: Sequence[Any], options: dict[str, Any]) -> None:
            calls.setdefault(name, (arguments, options))
            if len(calls) == len(self._parts):
                raise _AllCalled("Every backbone has been called.")

        handles = [
            subject.backbone(name).register_forward_pre_hook(partial(remember, name), with_kwargs=True)
            for name in self._parts
        ]
        with suppress(_AllCalled), explaining("running the model"):
            subject.run(self._prompts[: subject.batch_size], self._request.seed, lambda _step: None)
        for handle in handles:
            handle.remove()
        return calls
