"""The base of every table in a family file."""

from pydantic import BaseModel, ConfigDict


class Entry(BaseModel):
    """A table that refuses unknown keys, so that a misspelt rule is not silently ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
