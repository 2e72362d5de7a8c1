"""Assembles a file that is nothing but its head and its specs' bytes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from hubconv_core.dtypes import Bytes
from hubconv_core.engine.store import Beginning
from hubconv_core.plan import Assembler, Item
from hubconv_core.tensor import Rearranged, Spec


class InPlannedOrder(Assembler):
    """Puts each spec's bytes in their planned place. Scales that arrive before their turn wait here."""

    def __init__(self, specs: Sequence[Spec], beginning: Beginning | None) -> None:
        # The number of specs that are complete, and the bytes that the next one has.
        self.placed = beginning.last.specs if beginning else 0
        self._filled = 0
        self._specs = specs
        self._early: dict[Spec, list[Bytes]] = defaultdict(list)
        self._unarranged: dict[Spec, bytearray] = defaultdict(bytearray)
        for piece in beginning.pieces if beginning else ():
            for position, content in piece.waiting.items():
                if position >= self.placed:
                    self._early[specs[position]].append(np.frombuffer(content, np.uint8))

    def due(self, item: Item, pieces: Sequence[Bytes]) -> list[Bytes]:
        for spec, piece in zip(item.specs, pieces, strict=True):
            if isinstance(spec, Rearranged):
                self._unarranged[spec] += piece.data
                if len(self._unarranged[spec]) == spec.encoded_size:
                    whole = np.frombuffer(self._unarranged.pop(spec), np.uint8)
                    self._early[spec].append(spec.arrange(whole))
            elif piece.size:
                self._early[spec].append(piece)
        due: list[Bytes] = []
        while self.placed < len(self._specs):
            spec = self._specs[self.placed]
            arrived = self._early.pop(spec, [])
            due += arrived
            self._filled += sum(piece.size for piece in arrived)
            if self._filled != spec.size:
                break
            self.placed += 1
            self._filled = 0
        return due

    def ending(self) -> bytes:
        if self.placed != len(self._specs) or self._early:
            raise RuntimeError("An encoder's bytes differ from the plan.")
        return b""

    def waiting(self, items: Iterable[Item]) -> dict[int, bytes]:
        """Gives those bytes of finished items that have no place yet, by their specs' positions."""
        return {
            self._positions[spec]: b"".join(piece.data for piece in self._early[spec])
            for item in items
            for spec in item.specs
            if spec in self._early
        }

    @cached_property
    def _positions(self) -> dict[Spec, int]:
        return {spec: position for position, spec in enumerate(self._specs)}
