"""The costliest files that limits let through are refused under a memory cap. Benchmarks time them."""

from pathlib import Path

import pytest

from benchmarks.hostile_files import FILES, arguments_for
from tests.support.files import cli

pytestmark = pytest.mark.slow

resource = pytest.importorskip("resource")
_CAP = 700 << 20


@pytest.mark.parametrize("name", FILES)
def test_it_is_refused_within_the_cap(name):
    result = cli(
        *arguments_for(Path("hostile"), name),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP)),
    )
    assert result.returncode in (1, 2)
    assert result.stderr.startswith("Error: ")
    assert "hit a bug" not in result.stderr
    assert len(result.stderr) < 2000
