"""A Hub on loopback that the real huggingface_hub client talks to, with faults on demand."""

from tests.hub.server import ALICE, ALICE_READ_ONLY, BOB, LoopbackHub

__all__ = ["ALICE", "ALICE_READ_ONLY", "BOB", "LoopbackHub"]
