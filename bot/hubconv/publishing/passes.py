"""Chooses which files of a push pass through the disk, and which are converted straight into the upload."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from hubconv.uploading.payloads import can_be_piped
from hubconv.uploading.sending import MAX_INLINE_BYTES, needs_hash_first
from hubconv_core.engine.run import Schedule
from hubconv_core.plan import PlannedFile


@dataclass(frozen=True)
class Passes:
    # Each takes a read of its own from the source. Through LFS, one more read finds all their hashes.
    piped: Sequence[PlannedFile]
    scratch_bytes: int

    @classmethod
    def within(cls, room: int, outputs: Sequence[Sequence[PlannedFile]], spill: int) -> Self:
        """Pipes as few files as it can, the largest first, since only a file on disk can be resumed.

        `spill` is the disk space that reading the source takes.
        """
        files = dict.fromkeys(file for output in outputs for file in output)
        candidates = [file for file in files if can_be_piped(file) and file.size > MAX_INLINE_BYTES]
        candidates.sort(key=lambda file: file.size)
        piped: set[PlannedFile] = set()
        while (needed := spill + _at_once(outputs, piped)) > room and candidates:
            piped.add(candidates.pop())
        return cls([file for file in files if file in piped], needed)

    @property
    def outside_first_pass(self) -> Collection[PlannedFile]:
        return set() if needs_hash_first() else set(self.piped)

    def note_on(self, files: Sequence[PlannedFile]) -> list[str]:
        """Explains why an output fetches more, or resumes less, than usual."""
        count = len(set(files).intersection(self.piped))
        if not count:
            return []
        subject = "One file is" if count == 1 else f"{count} files are"
        how = "twice: for the hash, and into the upload" if needs_hash_first() else "straight into the upload"
        return [f"{subject} too large for the scratch space, and converted {how}."]


def bytes_to_fetch(first_pass: Schedule, piped: Sequence[PlannedFile]) -> int:
    return first_pass.fetch_size + sum(Schedule([file]).fetch_size for file in piped)


def _at_once(outputs: Sequence[Sequence[PlannedFile]], piped: Collection[PlannedFile]) -> int:
    """Gives the most bytes on disk: each output has a file open, and one more is being uploaded."""
    on_disk = [[file for file in output if file not in piped] for output in outputs]
    files = {file for output in on_disk for file in output}
    largest = [max((file.size for file in output), default=0) for output in on_disk]
    small = sum(file.size for file in files if not file.part and file.size <= MAX_INLINE_BYTES)
    return min(sum(largest) + max(largest, default=0) + small, sum(file.size for file in files))
