"""Tiny diffusers models of the families that hubconv renames for ComfyUI.

Each module of this package has a dict `CASES`, from a name to a `Case`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch


@dataclass(frozen=True)
class Case:
    family: str
    # Gives the diffusers model.
    build: Callable
    # Takes the bare tensors under ComfyUI's names and the model, and gives them under diffusers' names by
    # diffusers' own single-file converter. It is None if diffusers has no such converter.
    back: Callable | None = None
    # The recorded layout that has the same tensor names, if it is not the family's own.
    layout: str | None = None
    # Takes the model and a folder, and saves a source there. By default that is the model alone.
    save: Callable | None = None

    def random_model(self):
        """Gives the model with every parameter random, so that no swap of two of them goes unseen."""
        torch.manual_seed(0)
        model = self.build()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        return model


def all_cases():
    modules = [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {name: case for module in modules for name, case in module.CASES.items()}
