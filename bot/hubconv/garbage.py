"""Tunes Python's garbage collector, for a process that is ours alone."""

import gc


def collect_garbage_rarely() -> None:
    # Imports and plans make many objects and no garbage. Collecting among them is a fifth of the start-up.
    gc.set_threshold(400_000)
