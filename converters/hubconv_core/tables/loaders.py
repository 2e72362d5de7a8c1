"""The table of loaders. A loader is a program that reads weights, and each has a module in `loaders/`."""

from dataclasses import dataclass
from enum import Enum, auto

from hubconv_core.errors import UsageError


class SourceForm(Enum):
    """A form in which a repo holds a model. Many have both a diffusers pipeline and a file in their root."""

    PIPELINE = auto()
    SINGLE_FILE = auto()


@dataclass(frozen=True)
class LoaderEntry:
    name: str
    # What people call it.
    title: str
    summary: str
    # The form to convert where a repo has both. None takes the pipeline, but asks if there are several files.
    prefers: SourceForm | None = None
    # Whether it reads only calibrated models. A calibration then makes it the default.
    needs_calibration: bool = False
    # Whether asking for it takes the tensors as they are: unchecked, and an adapter without its base.
    takes_any_tensors: bool = False

    @property
    def module(self) -> str:
        return self.name.replace(".", "_")


LOADERS = {
    entry.name: entry
    for entry in (
        LoaderEntry("transformers", "transformers", "A folder for transformers' `from_pretrained`"),
        LoaderEntry("vllm", "vLLM", "A folder for `vllm serve`, which SGLang reads too in most formats"),
        LoaderEntry(
            "diffusers", "diffusers", "A pipeline, a component or a GGUF for diffusers", SourceForm.PIPELINE
        ),
        LoaderEntry(
            "comfyui", "ComfyUI", "One file for each denoiser or text encoder", SourceForm.SINGLE_FILE
        ),
        LoaderEntry(
            "native",
            "its own code",
            "The source's own names, for the model's own code",
            SourceForm.SINGLE_FILE,
            takes_any_tensors=True,
        ),
        LoaderEntry("llama.cpp", "llama.cpp", "GGUF for llama.cpp and the apps built on it, such as Ollama"),
        LoaderEntry(
            "modelopt",
            "modelopt",
            "A calibrated model in NVIDIA Model-Optimizer's layout",
            needs_calibration=True,
        ),
    )
}


def find_loader(name: str) -> str:
    """Gives a loader's name as the table spells it."""
    if (loader := name.strip().lower()) in LOADERS:
        return loader
    raise UsageError(f"There is no loader called {name!r}.", f"The loaders are: {', '.join(LOADERS)}.")
