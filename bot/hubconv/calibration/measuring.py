"""Chooses a backbone's layers, runs the model with hooks on them, and fits the calibration."""

import re
from collections.abc import Callable, Mapping, Sequence

from torch import nn

from hubconv.calibration.fitting import Method, Watched, fit
from hubconv.calibration.presets import VAE_KEPT, Preset, preset_for
from hubconv.calibration.request import CalibrationRequest
from hubconv.calibration.simulation.attention import OUTPUT
from hubconv.calibration.simulation.layers import QUANTIZABLE, modules_by_name, unwrapped
from hubconv.calibration.simulation.numerics import Stored
from hubconv.calibration.statistics import Watcher
from hubconv.calibration.subjects import Pipeline, Subject
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats.calibration_file import Component
from hubconv_core.globs import Globs
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Part

_BLOCK = re.compile(r"(?:transformer_)?blocks\.(\d+)\.")
_QUERIES = ("to_q", "q_proj", "to_qkv", "qkv_proj", "to_qkv_mlp_proj")


class Measurement:
    def __init__(self, subject: Subject, parts: Mapping[str, Part], request: CalibrationRequest) -> None:
        self.notes: list[str] = []
        self._subject = subject
        self._parts = parts
        self._request = request
        self._preset = subject.preset if isinstance(subject, Pipeline) else None
        self._watcher = Watcher(request.seed, samples_rows=request.quant_algo == "svdquant")
        # Filtered first: a layer that stays in full precision must not be smoothed.
        self._layers = {name: self._chosen_layers(name) for name in parts}
        self._attention = {name: self._attention_modules(name) for name in parts}

    def run(self, prompts: Sequence[str], report: Callable[[int, int], None]) -> None:
        watcher = self._watcher
        size = self._subject.batch_size
        for name in self._parts:
            for module in self._layers[name].values():
                watcher.watch_layer(module)
            for module in self._attention[name].values():
                watcher.watch_attention(module)

        def on_step(step: int) -> None:
            watcher.step = step
            report(watcher.batch * size, len(prompts))

        try:
            for batch, start in enumerate(range(0, len(prompts), size)):
                watcher.batch = batch
                on_step(0)
                self._subject.run(prompts[start : start + size], self._request.seed + batch, on_step)
        finally:
            watcher.stop()
        report(len(prompts), len(prompts))

    def fit(self, name: str, check_cancel: Callable[[], None]) -> tuple[Component, Stored]:
        request = self._request
        seen = self._watcher.inputs
        tensors = self._parts[name].checkpoint.tensors
        unsmoothed = self._preset.unsmoothed if self._preset and request.quant_algo == "svdquant" else "(?!)"
        watched = [
            Watched(
                name=layer,
                module=module,
                source=tensors[f"{layer}.weight"],
                inputs=seen[module],
                fused_group=self._parts[name].family.fused_group(f"{layer}.weight"),
                may_smooth=not re.search(unsmoothed, layer),
            )
            for layer, module in self._layers[name].items()
            if module in seen
        ]
        if not watched:
            raise HubconvError(
                f"{name} never ran.", Phrase("Raise --n-steps, or leave it out of --backbone.")
            )
        if unused := [layer for layer, module in self._layers[name].items() if module not in seen]:
            self.notes.append(
                f"These layers of {name} never ran, and stay in full precision: {some_of(unused)}."
            )
        method = Method(
            format=request.format,
            algorithm=request.quant_algo,
            alpha=request.alpha,
            rank=request.lowrank,
            block=request.block_size,
            collect=request.collect_method,
            collected_steps=request.collected_steps,
        )
        layers, corrections = fit(name, watched, method, check_cancel)
        own_preset = preset_for(type(self._subject.backbone(name)).__name__)
        with_output = request.rules.has_blocks and own_preset.quantizes_attention_output
        attention = {
            f"{owner}.{role}._amax": peak
            for owner, module in self._attention[name].items()
            for role, peak in self._watcher.attention[module].items()
            if role != OUTPUT or with_output
        }
        if request.quantize_mha and not attention:
            self.notes.append(
                f"--quantize-mha does nothing in {name}: it has no attention with a head size that divides "
                "by 16."
            )
        return Component(layers=layers, attention=attention), corrections

    def _chosen_layers(self, backbone: str) -> dict[str, nn.Module]:
        """Gives the layers to quantize, under the names that the source's files give them."""
        part = self._parts[backbone]
        request = self._request
        keep = Globs(self._request.keep)
        weights = {unwrapped(name): tensor for name, tensor in part.checkpoint.tensors.items()}
        layers = {
            weight.name.removesuffix(".weight"): module
            for name, module in self._subject.backbone(backbone).named_modules()
            if isinstance(module, QUANTIZABLE)
            and (weight := weights.get(f"{unwrapped(name)}.weight"))
            and weight.shape == module.weight.shape
        }
        if any(".experts." in name for name in weights):
            self.notes.append(
                f"The experts of {backbone} are not Linear modules, so they stay in full precision."
            )
        is_vae = "vae" in backbone
        if part.is_transformers or not self._preset:
            names = [
                name for name in layers if not part.reason_to_keep(part.checkpoint.tensors[f"{name}.weight"])
            ]
        else:
            names = [
                name for name in layers if not re.search(VAE_KEPT if is_vae else self._preset.kept, name)
            ]
            names = self._without_kept_blocks(names, self._preset)
        if request.rules.has_blocks:
            names = [name for name in names if is_vae or isinstance(layers[name], nn.Linear)]
            if misfits := {name for name in names if layers[name].weight.shape[1] % request.block_size}:
                self.notes.append(
                    f"These layers' widths do not divide by {request.block_size}, so they stay in full "
                    f"precision: {some_of(sorted(misfits))}."
                )
            names = [name for name in names if name not in misfits]
        if not (chosen := {name: layers[name] for name in names if not keep.match(name)}):
            raise HubconvError(
                Phrase(
                    "{} has no layer that hubconv knows how to quantize in {}, or --keep took them all.",
                    backbone,
                    request.format,
                ),
                "Choose another backbone or format.",
            )
        return chosen

    def _without_kept_blocks(self, names: list[str], preset: Preset) -> list[str]:
        blocks = {name: int(found[1]) for name in names if (found := _BLOCK.match(name))}
        count = max(blocks.values(), default=0) + 1
        kept = {count + number if number < 0 else number for number in preset.kept_blocks}
        if blocks and kept.issuperset(blocks.values()):
            self.notes.append(
                "The model has too few blocks to spare the first and last ones, so all are quantized."
            )
            return names
        return [name for name in names if blocks.get(name) not in kept]

    def _attention_modules(self, backbone: str) -> dict[str, nn.Module]:
        if not self._request.quantize_mha:
            return {}
        modules = modules_by_name(self._subject.backbone(backbone))
        owners = [
            name.rpartition(".")[0] for name in self._layers[backbone] if name.rpartition(".")[2] in _QUERIES
        ]
        return {owner: modules[unwrapped(owner)] for owner in owners}
