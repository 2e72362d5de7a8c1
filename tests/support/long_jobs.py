"""Jobs of many pieces, and ways to cut them short."""

import itertools
from contextlib import contextmanager
from pathlib import Path

import pytest

from hubconv.output.kept_work import KeptWork
from hubconv_core.engine import prefetch, sink
from tests.support.files import llama_folder


def in_small_pieces(monkeypatch):
    """Makes a model of a few megabytes behave as one of many gigabytes does."""
    monkeypatch.setattr(sink, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 200_000)
    monkeypatch.setattr("hubconv.output.kept_work._WORTH_KEEPING_BYTES", 1)


def long_model(hub):
    return hub.add("lab/model", llama_folder("source", layers=64, width=320))


@contextmanager
def interrupted_after(entries):
    """Expects a job that gets Ctrl-C just before it would note that many pieces or weights files."""
    count = itertools.count(1)

    def counting(original):
        def note(work, file, finished):
            if file.part and next(count) >= entries:
                raise KeyboardInterrupt
            original(work, file, finished)

        return note

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        for name in ("note_piece", "note_whole"):
            patch.setattr(KeptWork, name, counting(getattr(KeptWork, name)))
        yield caught


def kept_files(folder="."):
    """Lists the unfinished files, the largest first."""
    return sorted(Path(folder).rglob("kept/*.partial"), key=lambda path: -path.stat().st_size)


def source_size():
    return sum(path.stat().st_size for path in Path("source").glob("*.safetensors"))
