"""A Hub on loopback that the real huggingface_hub client talks to, with faults on demand."""

from tests.hub.server import LoopbackHub

__all__ = ["LoopbackHub"]
