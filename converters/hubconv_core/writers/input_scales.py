"""Matches a calibration to a model, and gives the input scales and the evidence that it holds."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from typing import cast

from hubconv_core.blob import Blob, Extent
from hubconv_core.errors import HubconvError
from hubconv_core.formats.calibration_file import FORMAT_RULES, PICTURE, Calibration, Format, difference_from
from hubconv_core.phrases import Phrase
from hubconv_core.plan import Output, PlannedFile
from hubconv_core.schemes.scaling import scales_for
from hubconv_core.source.model import Model, Part
from hubconv_core.tables.schemes import Scheme
from hubconv_core.tensor import Reader, Tensor
from hubconv_core.writers.order import Order

_MAX_PICTURE_BYTES = 20_000_000


def calibration_format(scheme: Scheme) -> Format:
    """Gives the scheme's name in a calibration file. Only a scheme that has one is given a calibration."""
    return cast(Format, scheme.calibrated_as)


def input_scale(peak: float, scheme: Scheme) -> float:
    return float(scales_for(peak, FORMAT_RULES[calibration_format(scheme)].range)[0])


def calibrated_parts(model: Model, calibration: Calibration) -> dict[Part, str]:
    """Finds each part that the calibration covers, with its name there."""
    components = calibration.record.components
    found = {}
    difference = "it names none of the source's components"
    for part in model.parts:
        # A component that was taken out of its pipeline has no folder to tell it by.
        for name in [name for name in components if part.folder in (name, "")]:
            own_difference = difference_from(components[name], part.weights.checkpoint)
            if own_difference is None:
                found[part] = name
                break
            difference = own_difference
    if not found or any(part.folder in components and part not in found for part in model.parts):
        raise HubconvError(
            f"{calibration.name} was made from another model ({calibration.record.source[:200]}): "
            f"{difference}.",
            "Calibrate this one.",
        )
    return found


class InputPeaks:
    """Each layer's largest input, for loaders that take an input scale and nothing else."""

    def __init__(self, order: Order, calibration: Calibration) -> None:
        self.calibration = calibration
        # For each file, where each calibrated weight starts and ends, and its peak.
        self._layers: dict[Blob, list[tuple[int, int, float]]] = defaultdict(list)
        for part, name in calibrated_parts(order.model, calibration).items():
            for layer, own in calibration.record.components[name].layers.items():
                if calibration.corrections(name, layer):
                    raise HubconvError(
                        f"{calibration.name} has smoothing or low-rank tensors, which {order.loader} would "
                        "ignore, and compute garbage.",
                        Phrase("Use --for=modelopt, or calibrate with --quant-algo=max."),
                    )
                extent = part.weights.checkpoint.tensors[f"{layer}.weight"].extent
                self._layers[extent.blob].append((extent.offset, extent.end, own.input_peak))
        for layers in self._layers.values():
            layers.sort()

    def of(self, weight: Tensor) -> float | None:
        """Finds the peak by where the weight's bytes come from, which no renaming, fusing or cut changes."""
        peaks = map(self._peak_at, weight.planned_reads())
        return max((peak for peak in peaks if peak is not None), default=None)

    def _peak_at(self, extent: Extent) -> float | None:
        layers = self._layers[extent.blob]
        started = bisect_right(layers, extent.offset, key=lambda layer: layer[0])
        if not started:
            return None
        _, end, peak = layers[started - 1]
        return peak if extent.offset < end else None


def with_evidence(output: Output, order: Order, calibration: Calibration) -> Output:
    """Adds what calibrating measured, and its picture, for the card."""
    record = calibration.record
    if record.format != calibration_format(order.scheme):
        note = f"The calibration was made for {record.format}, so its evidence does not apply here."
        return replace(output, notes=[*output.notes, note])
    if not record.evidence:
        return output
    output = replace(output, notes=[*output.notes, *record.warnings])
    hints = replace(output.hints, evidence=f"{record.evidence}, with {record.algorithm} calibration")
    picture = calibration.tensors.get(PICTURE)
    if not picture or picture.size > _MAX_PICTURE_BYTES or order.file_name:
        return replace(output, hints=hints)
    file = PlannedFile(f"hubconv-evidence-{order.target.name}.png", Reader().whole(picture).tobytes())
    return replace(output, files=[*output.files, file], hints=replace(hints, evidence_picture=file.path))
