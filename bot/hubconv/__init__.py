"""Convert Hugging Face Hub models to other weight formats, streaming, in constant memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from hubconv_core import __version__
from hubconv_core.errors import Cancelled, HubconvError, UsageError

if TYPE_CHECKING:
    from hubconv.api.convert import convert
    from hubconv.api.imatrix import imatrix
    from hubconv.api.inspect import inspect
    from hubconv.api.push import push
    from hubconv.api.verify import verify
    from hubconv.calibration.api import calibrate, load_quantized
    from hubconv.job.results import (
        CalibrationResult,
        ImatrixResult,
        Inspection,
        OutputResult,
        Progress,
        Result,
        Verification,
    )

__all__ = [
    "CalibrationResult",
    "Cancelled",
    "HubconvError",
    "ImatrixResult",
    "Inspection",
    "OutputResult",
    "Progress",
    "Result",
    "UsageError",
    "Verification",
    "__version__",
    "calibrate",
    "convert",
    "imatrix",
    "inspect",
    "load_quantized",
    "push",
    "verify",
]

# Imported at first use, so that `hubconv --help` loads neither NumPy nor pydantic.
_MODULES = {
    "calibrate": "calibration.api",
    "load_quantized": "calibration.api",
    "convert": "api.convert",
    "imatrix": "api.imatrix",
    "inspect": "api.inspect",
    "push": "api.push",
    "verify": "api.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'hubconv' has no attribute {name!r}")
        return getattr(import_module(f"hubconv.{_MODULES.get(name, 'job.results')}"), name)
