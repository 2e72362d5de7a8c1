"""Files that several outputs of one job put in the same place, such as a licence or an `mmproj`."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from hubconv.job.bundles import PlannedOutput
from hubconv_core.errors import HubconvError
from hubconv_core.phrases import Phrase
from hubconv_core.plan import PlannedFile


class SharedFiles:
    """Gives all outputs the same planned file for a place, so that it is written and uploaded once."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, PlannedFile] = {}

    def joined_by(self, member: PlannedOutput, places: Mapping[str, Hashable]) -> PlannedOutput:
        """Gives the output with the files that have one of `places`, which go by their paths in it."""
        files = [
            self._file_at(places[file.path], file) for file in member.output.files if file.path in places
        ]
        return replace(member, output=replace(member.output, files=files))

    def _file_at(self, place: Hashable, file: PlannedFile) -> PlannedFile:
        first = self._by_place.setdefault(place, file)
        if first is not file and (bytes(first.head), first.size) != (bytes(file.head), file.size):
            raise HubconvError(
                f"Two of the targets would write {file.path}, each with other contents.",
                Phrase("Convert them one at a time, each with its own --output or --repo."),
            )
        return first
