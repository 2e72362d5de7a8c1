"""Stops building a model that is far larger than its checkpoint."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import count

import torch

# A model may have this many more parameters than four for each saved tensor, which could be split on load.
_SPARE_PARAMETERS = 10_000


@contextmanager
def in_proportion_to(saved: Sized) -> Iterator[None]:
    limit = 4 * len(saved) + _SPARE_PARAMETERS
    made = count()

    def check(*_: object) -> None:
        if next(made) > limit:
            raise ValueError("the model has too many parameters")

    with torch.nn.modules.module.register_module_parameter_registration_hook(check):
        yield
