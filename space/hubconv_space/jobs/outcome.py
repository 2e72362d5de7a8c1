"""What a finished job has to show. The worker sends it to the server as JSON."""

from pydantic import BaseModel

from hubconv import OutputResult, Result
from hubconv_space.jobs.parcels import Parcel


class Card(BaseModel):
    text: str
    # A PNG, in Base64.
    picture: str | None


class Delivery(BaseModel):
    """One repo, pull request or folder, with all the outputs that went there."""

    outputs: list[OutputResult]
    # The position of the output to start with.
    recommended: int
    # Markdown on how to run that one, by the name of the app.
    steps: dict[str, str]
    # None if the Hub did not send it.
    card: Card | None
    # What to download: the model, and the small files that are optional beside it.
    parcels: list[Parcel] = []
    extras: list[Parcel] = []

    def parcels_of(self, output: OutputResult) -> list[Parcel]:
        paths = {file.path for file in output.files}
        return [parcel for parcel in self.parcels if parcel.file is None or parcel.file in paths]

    @property
    def shared_files(self) -> set[str]:
        """Gives the files that every output has, such as a vision model's `mmproj`."""
        return set.intersection(*({file.path for file in output.files} for output in self.outputs))


class Outcome(BaseModel):
    result: Result
    deliveries: list[Delivery]
    # All of a download, for a caller who asked for one zip.
    archive: Parcel | None = None

    @property
    def parcels(self) -> list[Parcel]:
        return [parcel for each in self.deliveries for parcel in (*each.parcels, *each.extras)]
