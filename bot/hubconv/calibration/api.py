"""`hubconv.calibrate` and `hubconv.load_quantized`. torch is imported only once the options are sound."""

import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from hubconv.calibration.request import CalibrationRequest
from hubconv.job.access import Access
from hubconv.job.failures import explaining_os_errors
from hubconv.job.results import CalibrationResult, OnProgress
from hubconv_core.errors import missing_extra
from hubconv_core.phrases import Phrase

_Path = str | os.PathLike[str]


def calibrate(
    source: _Path | None = None,
    *,
    model: str | None = None,
    override_model_path: _Path | None = None,
    revision: str | None = None,
    output: _Path | None = None,
    format: str = "int8",
    quant_algo: str = "max",
    alpha: float = 1.0,
    lowrank: int = 32,
    block_size: int = 16,
    percentile: float = 1.0,
    collect_method: str = "default",
    quantize_mha: bool = False,
    compress: bool = False,
    batch_size: int = 2,
    calib_size: int = 128,
    n_steps: int = 30,
    prompts_file: _Path | None = None,
    dataset: str | None = None,
    backbone: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    model_dtype: str = "Half",
    component_dtype: str | Sequence[str] = (),
    trt_high_precision_dtype: str = "Half",
    cpu_offloading: bool = False,
    device: str | None = None,
    extra_param: str | Sequence[str] = (),
    ltx_skip_upsampler: bool = False,
    seed: int = 0,
    hf_ckpt_dir: _Path | None = None,
    quantized_torch_ckpt_save_path: _Path | None = None,
    restore_from: _Path | None = None,
    onnx_dir: _Path | None = None,
    overwrite: bool = False,
    token: str | bool | None = None,
    progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> CalibrationResult:
    """Runs a pipeline or language model on prompts, and saves its activation statistics.

    The options are those of `hubconv calibrate`, and the last three are as for `convert`.
    """
    options = {name: value for name, value in locals().items() if name in CalibrationRequest.model_fields}
    request = CalibrationRequest.of(**options)
    _require_libraries("Calibrating")
    if request.onnx_dir and not (find_spec("onnx") and find_spec("onnxscript")):
        raise missing_extra("onnx", Phrase("--onnx-dir"))
    from hubconv.calibration.calibrator import Calibrator

    with explaining_os_errors():
        result: CalibrationResult = Calibrator(request, Access(token, cancel), progress).run()
    return result


def load_quantized(
    path: _Path,
    *,
    component: str | None = None,
    dtype: Any = None,
    compress: bool | None = None,
    token: str | bool | None = None,
) -> Any:
    """Loads a calibrated model as a torch module on the CPU, which simulates its quantization.

    `path` is a checkpoint, a folder of them, or a folder or Hub repo in Model-Optimizer's layout. `component`
    chooses among several. `dtype` is a torch dtype, by default the one that was saved. With `compress`,
    weights stay packed and are expanded at each use.
    """
    _require_libraries("load_quantized")
    from hubconv.calibration.loading import load_module

    with explaining_os_errors():
        return load_module(os.fspath(path), component, dtype, Access(token), compress=compress)


def _require_libraries(purpose: str) -> None:
    if not all(map(find_spec, ("torch", "accelerate", "diffusers", "transformers"))):
        raise missing_extra("calibrate", purpose)
