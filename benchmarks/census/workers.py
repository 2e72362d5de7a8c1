"""Runs a function for many model types, on every core, with no network and no chatter."""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import diffusers
import huggingface_hub.constants
import torch
import transformers

Result = TypeVar("Result")
_SECONDS_FOR_A_TYPE = 240


class _TooSlow(BaseException):
    """It is no `Exception`, so that it also stops the code that tries many things and ignores failures."""


def for_each_type(function: Callable[[str], Result], model_types: Sequence[str]) -> dict[str, Result | None]:
    """Gives each type's result. It is None for a type that raised an error or took too long."""
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), _prepare, maxtasksperchild=40) as pool:
        return dict(sorted(pool.imap_unordered(partial(_attempt, function), model_types)))


def _prepare() -> None:
    # Some default configs name kernels or backbones on the Hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _stop)


def _stop(*_: object) -> None:
    raise _TooSlow


def _attempt(function: Callable[[str], Result], model_type: str) -> tuple[str, Result | None]:
    signal.alarm(_SECONDS_FOR_A_TYPE)
    try:
        return model_type, function(model_type)
    except (Exception, _TooSlow) as error:
        print(f"{model_type} was skipped: {repr(error)[:300]}", file=sys.stderr, flush=True)
        return model_type, None
    finally:
        signal.alarm(0)
