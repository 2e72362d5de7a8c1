"""A small memory that strangers can fill, and that therefore forgets."""

import threading
import time
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Holds the latest values, each for a limited time. It is never written to disk."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most = most
        self._seconds = seconds
        self._entries: dict[Key, tuple[Value, float]] = {}
        self._lock = threading.Lock()

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value, time.monotonic() + self._seconds
            self._forget_the_oldest()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            self._forget_the_oldest()
            return self._entries[key][0] if key in self._entries else None

    def remove(self, key: Key) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def values(self) -> list[Value]:
        """Lists the values, the oldest first."""
        with self._lock:
            self._forget_the_oldest()
            return [value for value, _ in self._entries.values()]

    def _forget_the_oldest(self) -> None:
        while self._entries:
            key, (_, deadline) = next(iter(self._entries.items()))
            if len(self._entries) <= self._most and deadline > time.monotonic():
                return
            del self._entries[key]
