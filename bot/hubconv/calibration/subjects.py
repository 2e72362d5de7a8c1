"""The two kinds of model that can be calibrated, loaded by their own library and never by a repo's code."""

import glob
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hubconv.calibration.presets import PRESETS, preset_for
from hubconv.calibration.request import IDLE_PARAMETERS, CalibrationRequest
from hubconv.job.access import Access
from hubconv.job.source import Source
from hubconv_core.blob import LocalBlob
from hubconv_core.errors import HubconvError, UsageError, some_of
from hubconv_core.formats import json_file
from hubconv_core.phrases import Phrase
from hubconv_core.source.model import Model

LANGUAGE_MODEL = "model"
_DEFAULT_TOKENS = 512
_SET_BY_HUBCONV = (
    "prompt",
    "num_inference_steps",
    "generator",
    "output_type",
    "return_dict",
    "callback_on_step_end",
)


def local_folder(source: Source, access: Access) -> Path:
    """Gives the source's folder on disk, after downloading a Hub source's chosen files to the Hub cache."""
    model = source.model
    snapshot = source.snapshot
    if snapshot is None:
        return next(
            blob.path.parents[name.count("/")]
            for name, blob in source.tree.files.items()
            if isinstance(blob, LocalBlob)
        )
    paths = [blob.name for blob in model.side_files.values()] + [
        path for part in model.parts for path in part.weights.paths
    ]
    with access.hub.explaining(snapshot.repo, f"downloading {snapshot.repo}"):
        patterns = list(map(glob.escape, paths))
        return Path(
            access.hub.api.snapshot_download(
                snapshot.repo,
                revision=snapshot.commit,
                allow_patterns=patterns,
                local_files_only=snapshot.offline,
            )
        )


@contextmanager
def explaining(doing: str) -> Iterator[None]:
    """Turns whatever diffusers and transformers raise into a `HubconvError`."""
    try:
        yield
    except HubconvError:
        raise
    except torch.OutOfMemoryError as error:
        raise HubconvError(
            f"The device ran out of memory while {doing}.",
            Phrase("Use --cpu-offloading, or a smaller --batch-size."),
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise HubconvError(
            f"{doing.capitalize()} failed ({type(error).__name__}: {cause}).",
            "Check the source and the options; --verbose shows more.",
        ) from error


def check_has_no_code(model: Model) -> None:
    if any(
        "_implementation" in key and "/" in str(value)
        for part in model.parts
        for key, value in _entries(part.config)
    ):
        raise HubconvError(
            f"{model.name} names a kernel on the Hub in its config, and hubconv runs no repo's code.",
            "Remove that key.",
        )
    if not model.is_pipeline:
        return
    index = json_file.read_object(model.side_files["model_index.json"])
    for name, entry in index.items():
        library = entry[0] if isinstance(entry, list) and entry else None
        is_own = library in (None, "diffusers", "transformers") or (
            str(library).isidentifier() and find_spec(f"diffusers.pipelines.{library}")
        )
        if not is_own or f"{name}/{library}.py" in model.side_files:
            raise HubconvError(
                f"{name} of {model.name} needs code from {str(library)[:100]}, and hubconv runs no repo's "
                "code.",
                "Use a pipeline that diffusers has built in.",
            )


def _entries(config: Any) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _entries(value)


class Subject(ABC):
    batch_size = 1

    @abstractmethod
    def backbone(self, name: str) -> nn.Module: ...

    @abstractmethod
    def run(self, prompts: Sequence[str], seed: int, on_step: Callable[[int], None]) -> None:
        """Runs the model on the prompts. `on_step` gets the number of the denoising step that comes next."""

    @abstractmethod
    def output(self, prompt: str, seed: int) -> torch.Tensor:
        """Gives logits, or a picture or video with its channels last."""


class Pipeline(Subject):
    def __init__(
        self, folder: Path, model: Model, request: CalibrationRequest, device: str, *, decodes: bool
    ) -> None:
        import diffusers

        kind: Any = getattr(diffusers, str(model.pipeline_class), None)
        if diffusers.DiffusionPipeline not in getattr(kind, "__mro__", ()):
            raise HubconvError(
                f"diffusers has no pipeline {model.pipeline_class}, and hubconv runs no repo's code.",
                "Try upgrading it.",
            )
        accepted = inspect.signature(kind.__call__).parameters
        given = {key: value for key, value in request.parameters.items() if key not in IDLE_PARAMETERS}
        _check_parameters(
            given, [key for key in list(accepted)[1:] if key not in _SET_BY_HUBCONV], kind.__name__
        )
        self.preset = PRESETS[request.model] if request.model else preset_for(kind.__name__)
        self._arguments = {
            key: value for key, value in self.preset.arguments.items() if key in accepted
        } | given
        self._arguments |= {"num_inference_steps": request.n_steps, "return_dict": False}
        self._reports_steps = "callback_on_step_end" in accepted
        self._decodes = decodes
        self.batch_size = request.batch_size
        variant = next((part.weights.variant for part in model.parts if part.weights.variant), None)
        dtypes = {name: getattr(torch, dtype) for name, dtype in request.dtypes.items()}
        self._pipeline = kind.from_pretrained(folder, dtype=dtypes, variant=variant, trust_remote_code=False)
        self._pipeline.set_progress_bar_config(disable=True)
        if request.cpu_offloading and device != "cpu":
            self._pipeline.enable_model_cpu_offload(device=device)
        else:
            self._pipeline.to(device, silence_dtype_warnings=True)

    def backbone(self, name: str) -> nn.Module:
        return getattr(self._pipeline, name)

    def run(self, prompts: Sequence[str], seed: int, on_step: Callable[[int], None]) -> None:
        def step_ended(_pipeline: object, step: int, _time: object, tensors: Any) -> Any:
            on_step(step + 1)
            return tensors

        callback = {"callback_on_step_end": step_ended} if self._reports_steps else {}
        self._call(prompts, seed, output_type="np" if self._decodes else "latent", **callback)

    def output(self, prompt: str, seed: int) -> torch.Tensor:
        return torch.as_tensor(self._call([prompt], seed, output_type="np")[0][0]).float()

    def _call(self, prompts: Sequence[str], seed: int, **options: Any) -> Any:
        arguments = dict(self._arguments)
        if isinstance(negative := arguments.get("negative_prompt"), str):
            arguments["negative_prompt"] = [negative] * len(prompts)
        # Some schedulers and VAEs draw from the global generator.
        torch.manual_seed(seed)
        return self._pipeline(
            prompt=list(prompts), generator=torch.Generator().manual_seed(seed), **arguments, **options
        )


class LanguageModel(Subject):
    """A transformers model. Texts run one at a time, so that no padding gets into the statistics."""

    def __init__(self, folder: Path, model: Model, request: CalibrationRequest, device: str) -> None:
        import transformers

        given = {key: value for key, value in request.parameters.items() if key not in IDLE_PARAMETERS}
        _check_parameters(given, ["max_length"], "A language model")
        self._tokens = given.get("max_length", _DEFAULT_TOKENS)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, request.model_dtype),
            variant=model.parts[0].weights.variant or None,
            trust_remote_code=False,
        ).to(device)

    def backbone(self, name: str) -> nn.Module:
        return self._model

    def run(self, prompts: Sequence[str], seed: int, on_step: Callable[[int], None]) -> None:
        for prompt in prompts:
            self.output(prompt, seed)

    def output(self, prompt: str, seed: int) -> torch.Tensor:
        tokens = self._tokenizer(
            prompt, return_tensors="pt", truncation=True, max_length=self._tokens
        ).input_ids
        return self._model(input_ids=tokens.to(self._model.device), use_cache=False).logits[0].cpu()


def _check_parameters(given: dict[str, Any], accepted: list[str], subject: str) -> None:
    if unknown := [key for key in given if key not in accepted]:
        raise UsageError(
            Phrase("{} takes no --extra-param={}.", subject, unknown[0][:100]),
            f"It takes: {some_of(accepted, 25)}.",
        )


def choose_device(name: str | None) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu", *([accelerator.type] if accelerator else [])]
    if name and not re.fullmatch(rf"({'|'.join(available)})(:\d+)?", name):
        raise UsageError(f"torch has no device {name} here.", f"Choose among: {', '.join(available)}.")
    # Apple's GPU has no fp8 type.
    return name or ("cuda" if "cuda" in available else "cpu")
