"""A calibration's options, checked before anything is loaded."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from hubconv.calibration.presets import PRESETS
from hubconv.job.validation import CheckedOptions, Place, Text, Texts
from hubconv_core.errors import UsageError
from hubconv_core.formats.calibration_file import (
    FORMAT_RULES,
    Algorithm,
    BlockSize,
    CollectMethod,
    Format,
    FormatRules,
)
from hubconv_core.phrases import Phrase, Setting, argument_name, option_name

_DTYPES = {
    **dict.fromkeys(("half", "fp16", "float16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float", "fp32", "float32"), "float32"),
}
_SPELLINGS = {"nvfp4": "fp4", "global-min": "global_min"}
_LTX2_FILES = (
    "checkpoint_path",
    "distilled_lora_path",
    "distilled_lora_strength",
    "spatial_upsampler_path",
    "gemma_root",
)
_COMFYUI_LAYOUT = (
    "merged_base_safetensor_path",
    "padding_strategy",
    "enable_swizzle_layout",
    "enable_layerwise_quant_metadata",
)
_SET_BY_A_RESTORED_CALIBRATION = (
    *("format", "quant_algo", "alpha", "lowrank", "block_size", "percentile", "collect_method"),
    *("quantize_mha", "calib_size", "prompts_file", "dataset", "backbone", "keep"),
)
_FOR_PIPELINES = ("n_steps", "batch_size", "cpu_offloading", "component_dtype")
IDLE_PARAMETERS = {
    **dict.fromkeys(_LTX2_FILES, "LTX-2 runs as a diffusers pipeline, which holds all that it needs"),
    **dict.fromkeys(
        _COMFYUI_LAYOUT,
        "`hubconv convert --for comfyui --calibration FILE`, with --onto for a base, writes ComfyUI's layout",
    ),
    "fps": "no video file is written",
}


def _word(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("_", "-")
    return _SPELLINGS.get(word, word)


def _dtype(value: object) -> str:
    if dtype := _DTYPES.get(str(value).strip().lower().removeprefix("torch.")):
        return dtype
    raise UsageError(f"There is no dtype called {str(value)[:100]!r}.", "Choose Half, BFloat16 or Float.")


Dtype = Annotated[Literal["float16", "bfloat16", "float32"], BeforeValidator(_dtype)]
LocalPath = Annotated[
    Path | None, BeforeValidator(lambda value: Path(value).expanduser().absolute() if value else None)
]
Word = BeforeValidator(_word)


class CalibrationRequest(CheckedOptions):
    source: Place = None
    model: Annotated[Text, Word] = None
    override_model_path: Place = None
    revision: Text = None
    output: LocalPath = None
    format: Annotated[Format, Word] = "int8"
    quant_algo: Annotated[Algorithm, Word] = "max"
    alpha: Annotated[float, Field(ge=0, le=1)] = 1.0
    lowrank: Annotated[int, Field(ge=1, le=1024)] = 32
    block_size: BlockSize = 16
    percentile: Annotated[float, Field(gt=0, le=1)] = 1.0
    collect_method: Annotated[CollectMethod, Word] = "default"
    quantize_mha: bool = False
    compress: bool = False
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 2
    calib_size: Annotated[int, Field(ge=1, le=100_000)] = 128
    n_steps: Annotated[int, Field(ge=1, le=1000)] = 30
    prompts_file: LocalPath = None
    dataset: Text = None
    backbone: Texts = ()
    keep: Texts = ()
    model_dtype: Dtype = "float16"
    component_dtype: Texts = ()
    trt_high_precision_dtype: Dtype = "float16"
    cpu_offloading: bool = False
    device: Annotated[Text, Word] = None
    extra_param: Texts = ()
    ltx_skip_upsampler: bool = False
    seed: Annotated[int, Field(ge=0, lt=1 << 62)] = 0
    hf_ckpt_dir: LocalPath = None
    quantized_torch_ckpt_save_path: LocalPath = None
    restore_from: LocalPath = None
    onnx_dir: LocalPath = None
    overwrite: bool = False

    @property
    def location(self) -> str:
        return self.source or self.override_model_path or PRESETS[str(self.model)].repo

    @property
    def rules(self) -> FormatRules:
        return FORMAT_RULES[self.format]

    @property
    def collected_steps(self) -> int:
        return math.floor(self.n_steps * self.percentile + 1e-9)

    @property
    def dtypes(self) -> dict[str, str]:
        pairs = [entry.replace("=", ":").partition(":") for entry in self.component_dtype]
        if not all(name.strip() and colon for name, colon, _ in pairs):
            raise UsageError(Phrase("--component-dtype takes NAME:DTYPE, as in vae:Float."))
        return {"default": self.model_dtype} | {
            name.strip().lower(): _dtype(dtype) for name, _, dtype in pairs
        }

    @property
    def parameters(self) -> dict[str, Any]:
        parameters: dict[str, Any] = {}
        for key, equals, text in (map(str.strip, entry.partition("=")) for entry in self.extra_param):
            if not (key and equals):
                raise UsageError(Phrase("--extra-param takes KEY=VALUE, as in height=512."))
            parameters[key] = text
            with suppress(ValueError):
                parameters[key] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        return parameters

    @field_validator("backbone")
    @classmethod
    def _each_once(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(name for entry in entries for name in entry.lower().replace(",", " ").split())
        )

    @model_validator(mode="after")
    def _one_model_and_one_set_of_prompts(self) -> Self:
        has_source = self.source or self.override_model_path
        if self.model not in PRESETS and (self.model or not has_source):
            raise UsageError(Phrase("Give a source, or --model with one of: {}.", ", ".join(PRESETS)))
        if self.source and self.override_model_path:
            raise UsageError(Phrase("The source and --override-model-path both name the model."), "Give one.")
        if self.prompts_file and self.dataset:
            raise UsageError(Phrase("--prompts-file and --dataset both give prompts."), "Give one.")
        return self

    @model_validator(mode="after")
    def _method_fits_format(self) -> Self:
        # A restored calibration brings its own format, so the default one rules nothing out.
        is_format_known = self._is_given("format") or not self.restore_from
        for option in self.rules.refuses:
            if is_format_known and self._is_given(argument_name(option)):
                working = [format for format, rules in FORMAT_RULES.items() if option not in rules.refuses]
                raise UsageError(
                    Phrase("{} is not for {}.", Setting(option), self.format),
                    Phrase("Leave it out, or use --format={}.", working[0]),
                )
        if self.collect_method != "default" and not self.collected_steps:
            raise UsageError(
                Phrase("--percentile leaves none of the --n-steps to collect."), "Raise one of them."
            )
        return self

    @model_validator(mode="after")
    def _files_and_pairs_are_readable(self) -> Self:
        if self.restore_from and not self.restore_from.exists():
            raise UsageError(Phrase("--restore-from names nothing that exists."), "Check the path.")
        if self.output and self.output.suffix.lower() != ".safetensors":
            raise UsageError(Phrase("--output must be a file that ends in .safetensors."))
        # Both are parsed as they are read, and a mistake should show before the model is loaded.
        _ = self.dtypes, self.parameters
        return self

    def idle_notes(self, *, is_pipeline: bool, has_convolutions: bool, on_cpu: bool) -> Iterator[str]:
        """Yields a sentence for each option that was given and does nothing."""
        reasons = self._reasons_to_idle(
            is_pipeline=is_pipeline, has_convolutions=has_convolutions, on_cpu=on_cpu
        )
        said = set()
        for reason, arguments in reasons:
            for argument in arguments:
                if argument not in said and self._is_given(argument):
                    said.add(argument)
                    yield f"--{option_name(argument)} does nothing here: {reason}."
        for key in self.parameters:
            if key in IDLE_PARAMETERS:
                yield f"--extra-param {key} does nothing here: {IDLE_PARAMETERS[key]}."

    def _reasons_to_idle(
        self, *, is_pipeline: bool, has_convolutions: bool, on_cpu: bool
    ) -> Iterator[tuple[str, Sequence[str]]]:
        """Yields each reason that holds for this run, with the options that it makes idle."""
        if self.restore_from:
            yield "the calibration is restored", _SET_BY_A_RESTORED_CALIBRATION
        if self.quant_algo != "smoothquant":
            yield "only SmoothQuant uses it", ["alpha"]
        if self.quant_algo != "svdquant":
            yield "only SVDQuant uses it", ["lowrank"]
        if not self.rules.has_blocks:
            yield "only fp4 has blocks", ["block_size"]
        if not (self.rules.collects_by_step and has_convolutions):
            yield "it applies only to the inputs of int8 Conv2d layers", ["collect_method", "percentile"]
        if self.collect_method == "default":
            yield "the default --collect-method looks at every step", ["percentile"]
        if not self.onnx_dir:
            yield "it applies only with --onnx-dir", ["trt_high_precision_dtype"]
        if not is_pipeline:
            yield "a language model is one module, and reads each text once, alone", _FOR_PIPELINES
        if on_cpu:
            yield "the model runs on the CPU", ["cpu_offloading"]
        yield "the upsampler comes after the backbone, so hubconv never runs it", ["ltx_skip_upsampler"]

    def _is_given(self, argument: str) -> bool:
        return bool(getattr(self, argument) != type(self).model_fields[argument].default)
