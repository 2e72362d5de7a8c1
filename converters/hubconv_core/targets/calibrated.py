"""Matches a calibration to a model, and gives what every loader's output says about it."""

from dataclasses import replace

from hubconv_core.encoders.base import scales_for
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration import PICTURE, RANGES, TARGET_OF, Calibration, Format, difference_from
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Output, PlannedFile
from hubconv_core.source.model import Model, Part
from hubconv_core.targets.job import Job
from hubconv_core.tensor import Reader, Tensor

_MAX_PICTURE_BYTES = 20_000_000


def format_for(job: Job) -> Format:
    formats = {target: format for format, target in TARGET_OF.items()}
    if job.target.name not in formats or job.loader not in ("modelopt", "transformers", "comfyui"):
        raise HubconvError(
            Phrase(
                "{} for {} has no input scales, so --calibration would do nothing.",
                job.target.name,
                job.loader,
            ),
            Phrase("It works --to=int8, fp8 or nvfp4, --for=modelopt, transformers or comfyui."),
        )
    if (job.target.name, job.loader) == ("int8", "comfyui"):
        raise HubconvError(
            Phrase("ComfyUI scales int8 inputs as it runs, so --calibration would do nothing."),
            "Leave it out.",
        )
    return formats[job.target.name]


def input_scale(peak: float, format: Format) -> float:
    return float(scales_for(peak, RANGES[format])[0])


def calibrated_parts(model: Model, calibration: Calibration) -> dict[Part, str]:
    """Each part that the calibration covers, and its name there."""
    components, found, difference = (
        calibration.record.components,
        {},
        "it names none of the source's components",
    )
    for part in model.parts:
        # A component that was taken out of its pipeline has no folder to tell it by.
        for name in [name for name in components if part.folder in (name, "")]:
            if (own := difference_from(components[name], part.weights.checkpoint)) is None:
                found[part] = name
                break
            difference = own
    if not found or any(part.folder in components and part not in found for part in model.parts):
        raise HubconvError(
            f"{calibration.name} was made from another model ({calibration.record.source[:200]}): "
            f"{difference}.",
            "Calibrate this one.",
        )
    return found


class InputPeaks:
    """For loaders that take an input scale and nothing else."""

    def __init__(self, job: Job, calibration: Calibration) -> None:
        self._peaks: dict[tuple[object, int], float] = {}
        for part, name in calibrated_parts(job.model, calibration).items():
            for layer, own in calibration.record.components[name].layers.items():
                if calibration.corrections(name, layer):
                    raise HubconvError(
                        f"{calibration.name} has smoothing or low-rank tensors, which {job.loader} would "
                        "ignore, and compute garbage.",
                        Phrase("Use --for=modelopt, or calibrate with --quant-algo=max."),
                    )
                extent = part.weights.checkpoint.tensors[f"{layer}.weight"].extent
                self._peaks[extent.blob, extent.offset] = own.input_peak

    def of(self, weight: Tensor) -> float | None:
        """Found by where its bytes come from, which renaming and fusing do not change."""
        peaks = (self._peaks.get((extent.blob, extent.offset)) for extent in weight.planned_reads())
        return max((peak for peak in peaks if peak is not None), default=None)


def with_evidence(output: Output, job: Job, calibration: Calibration) -> Output:
    record, picture = calibration.record, calibration.tensors.get(PICTURE)
    notes, files, hints = list(output.notes), list(output.files), dict(output.hints)
    if job.loader != "modelopt" and any(component.attention for component in record.components.values()):
        notes.append(f"{job.loader} takes no attention scales, so attention stays in full precision.")
    if TARGET_OF[record.format] != job.target.name:
        notes.append(f"The calibration was made for {record.format}, so its evidence does not apply here.")
    elif record.evidence:
        hints["evidence"] = f"{record.evidence}, with {record.algorithm} calibration"
        if picture and picture.size <= _MAX_PICTURE_BYTES and not job.recipe.file_name:
            hints["evidence_picture"] = f"hubconv-evidence-{job.target.name}.png"
            files.append(PlannedFile(hints["evidence_picture"], Reader().whole(picture).tobytes()))
    return replace(output, notes=notes, files=files, hints=hints)
