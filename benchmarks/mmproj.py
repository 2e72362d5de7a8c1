"""llama.cpp's error on a tiny model of each kind of mmproj, in builds that CI does not have.

Run it as `python -m benchmarks.mmproj FOLDER...`, where each folder holds a build's programs. It fails if the
last build, which should be the newest, is beyond a case's tolerances.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from tests.support.vision_models import CASES, NEWER_CASES, errors_of


def compare(folders: Sequence[str]) -> list[str]:
    """Prints the relative error of the embeddings in each build, and names the cases that the last fails."""
    print(f"| Case | {' | '.join(folders)} |\n|---|{'---|' * len(folders)}")
    failed = []
    for name, case in (CASES | NEWER_CASES).items():
        cells = []
        for folder in folders:
            try:
                errors = errors_of(replace(case, ignores_lengths=False), folder)
            except AssertionError:
                errors = None
            cells.append(f"{errors.embeddings:.2%}" if errors else "does not run")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if not errors or not errors.are_within(case.tolerances):
            failed.append(name)
    return failed


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if beyond := compare(sys.argv[1:]):
        sys.exit(f"Beyond the tolerances: {'; '.join(beyond)}.")
