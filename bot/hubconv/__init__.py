"""Convert Hugging Face Hub models to other weight formats, streaming, in constant memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from hubconv_core import __version__
from hubconv_core.errors import Cancelled, HubconvError, UsageError

if TYPE_CHECKING:
    from hubconv.calibration import calibrate, load_quantized
    from hubconv.conversion import convert
    from hubconv.inspection import inspect
    from hubconv.publishing.folder import push
    from hubconv.results import CalibrationResult, Inspection, OutputResult, Progress, Result, Verification
    from hubconv.verification import verify

__all__ = [
    "CalibrationResult",
    "Cancelled",
    "HubconvError",
    "Inspection",
    "OutputResult",
    "Progress",
    "Result",
    "UsageError",
    "Verification",
    "__version__",
    "calibrate",
    "convert",
    "inspect",
    "load_quantized",
    "push",
    "verify",
]

# Imported at first use, so that `hubconv --help` loads neither NumPy nor pydantic.
_MODULES = {
    "calibrate": "calibration",
    "load_quantized": "calibration",
    "convert": "conversion",
    "inspect": "inspection",
    "push": "publishing.folder",
    "verify": "verification",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'hubconv' has no attribute {name!r}")
        return getattr(import_module(f"hubconv.{_MODULES.get(name, 'results')}"), name)
