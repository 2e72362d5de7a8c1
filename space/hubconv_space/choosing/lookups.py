"""Looks models up for the page, which asks about the same one at each click."""

import hashlib

import hubconv
from hubconv import Inspection
from hubconv_space.choosing.form import Form
from hubconv_space.recent import Recent
from hubconv_space.visitor import Visitor

_MOST_VISITORS = 200
_SECONDS_TO_KEEP = 600


class Lookups:
    """Keeps what was found for each visitor's latest model, and shares nothing between visitors."""

    def __init__(self) -> None:
        self._by_visitor: Recent[str, Recent[str, Inspection]] = Recent(_MOST_VISITORS, _SECONDS_TO_KEEP)

    def inspect(self, form: Form, visitor: Visitor, loader: str | None = None) -> Inspection:
        selection = form.selection()
        loader = loader or form.chosen("for")
        known = self._by_visitor.get(_key_of(visitor)) or Recent(most=12, seconds=_SECONDS_TO_KEEP)
        self._by_visitor.put(_key_of(visitor), known)
        question = repr((selection, loader))
        if found := known.get(question):
            return found
        found = hubconv.inspect(**selection, loader=loader, hub_only=True, token=visitor.token)
        # A file's metadata can take megabytes, and the page shows none.
        parts = [part.model_copy(update={"metadata": {}}) for part in found.parts]
        found = found.model_copy(update={"parts": parts})
        known.put(question, found)
        return found

    def forget(self, visitor: Visitor) -> None:
        self._by_visitor.remove(_key_of(visitor))


def _key_of(visitor: Visitor) -> str:
    return hashlib.sha256(f"{visitor.secret} {visitor.token}".encode()).hexdigest()
