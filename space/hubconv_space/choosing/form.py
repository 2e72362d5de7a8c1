"""What a visitor has filled in. It is a query string, so the page's address holds all of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode

from hubconv import HubconvError, UsageError
from hubconv.hub.address import is_url, parse_address
from hubconv.job.opening import hub_address
from hubconv.job.request import Request, long_option
from hubconv.job.validation import checked_values
from hubconv_core.phrases import Phrase, Setting
from hubconv_core.tables.loader_names import find_loader
from hubconv_core.tables.loaders import entries_of
from hubconv_core.tables.lora_syntax import split_lora
from hubconv_core.tables.option import Kind
from hubconv_core.units import parse_size
from hubconv_space.apps import APPS
from hubconv_space.fields import DESTINATIONS, FURTHER_FIELDS, LABELS, OPTIONS, VISIBILITIES

# Proxies refuse an address of over 8 kB.
MAX_LENGTH = 7000
# The repo that the other fields were filled in for. It differs from the source while another is typed.
CHOSEN_FOR = "chosen-for"
# The value of `to` once the visitor has unticked every format. An empty one follows the recommendation.
NO_FORMAT = "none"

_FURTHER = [each.name for each in FURTHER_FIELDS]
_OF_ONE_MODEL = [*_FURTHER, "choice", "fit", "repo", "pr-repo", "pr-visibility", "overwrite"]


@dataclass(frozen=True)
class Form:
    values: Mapping[str, str]

    @classmethod
    def parse(cls, query: str) -> Self:
        if len(query) > MAX_LENGTH:
            raise UsageError(
                f"The form holds over {MAX_LENGTH:,} characters, which is too much for an address.",
                "Shorten its lists, or use hubconv's command line.",
            )
        given: dict[str, list[str]] = defaultdict(list)
        for key, value in parse_qsl(query):
            given[long_option(key)] += [line.strip() for line in value.splitlines() if line.strip()]
        values = {
            name: _in_usual_spelling(name, given[name]) for name in (*LABELS, CHOSEN_FOR) if given[name]
        }
        return cls(values)

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "")

    def changed(self, values: Mapping[str, str]) -> Self:
        return type(self)({**self.values, **values})

    def without(self, names: Iterable[str]) -> Self:
        return self.changed(dict.fromkeys(names, ""))

    @property
    def query(self) -> str:
        names = [*LABELS, CHOSEN_FOR] if self.names_another_model else LABELS
        return urlencode([(name, self[name]) for name in names if self[name]], safe="/:,*")

    @property
    def repo(self) -> str:
        """Gives the ID of the source's repo, or nothing while the text names none."""
        with suppress(UsageError):
            address = parse_address(self["source"])
            if address and "/" in address.repo:
                return address.repo
        return ""

    @property
    def names_another_model(self) -> bool:
        return bool(self[CHOSEN_FOR]) and self[CHOSEN_FOR].lower() != self.repo.lower()

    def for_its_model(self) -> tuple[Self, list[str]]:
        """Clears what was filled in for another model, and lists the labels of those fields."""
        if not self.names_another_model:
            return self.changed({CHOSEN_FOR: self.repo}), []
        stale = [name for name in _OF_ONE_MODEL if self[name]]
        # Private is safe for any model.
        if self["visibility"] not in ("", "private"):
            stale.append("visibility")
        labels = dict.fromkeys(LABELS[name] for name in stale if name != "choice")
        return self.without(stale).changed({CHOSEN_FOR: self.repo}), list(labels)

    @property
    def further_options(self) -> list[str]:
        return [name for name in _FURTHER if self[name]]

    def memory_bytes(self) -> int | None:
        text = self["memory"].replace(",", ".")
        if not text:
            return None
        try:
            return parse_size(f"{text}GB" if re.fullmatch(r"[\d.]+", text) else text)
        except UsageError:
            raise UsageError("That is not an amount of memory.", "Give it in GB, such as 16.") from None

    def chosen(self, option: str) -> str | None:
        """Gives the value that the answer to "Which model?" has for an option: file, component or for."""
        name, _, value = self["choice"].partition("=")
        return value if name == option else None

    def selection(self) -> dict[str, Any]:
        """Gives the arguments of `hubconv.inspect` that name the model."""
        names = ("source", "revision", "file", "component", "onto")
        chosen = {name: value for name in ("file", "component") if (value := self.chosen(name))}
        return chosen | {name: self._checked(name) for name in names if self[name]}

    def request(self) -> Request:
        """Gives the job that the form describes. The app and the formats must have been settled."""
        options = {name: self._checked(name) for name in (*_FURTHER, "fit") if self[name]}
        options |= self.selection() | self._publishing()
        targets = [name for name in self["to"].split(",") if name not in ("", NO_FORMAT)]
        app = APPS.get(self["for"])
        if self["fit"] and app and app.fitted_format:
            targets.append(app.fitted_format)
        return Request.from_long_options({**options, "for": self["for"], "to": targets})

    def _publishing(self) -> dict[str, Any]:
        destination = self["destination"]
        if destination not in ("push", "pr"):
            return {}
        prefix = "pr-" if destination == "pr" else ""
        options: dict[str, Any] = {destination: True, "repo": self[f"{prefix}repo"]}
        options["overwrite"] = bool(self["overwrite"])
        if visibility := self[f"{prefix}visibility"]:
            options[visibility] = True
        return options

    def _checked(self, name: str) -> Any:
        """Gives a field's value for its option. An error says which field is wrong."""
        option = OPTIONS[name]
        value = self[name].splitlines() if option.repeats else self[name]
        try:
            checked_values((option,), {option.argument: value})
            if option.kind is Kind.PLACE:
                hub_address(self[name], hub_only=True)
            if option.kind is Kind.PLACES:
                for lora in value:
                    hub_address(split_lora(lora).source, hub_only=True)
            if option.kind is Kind.GIVEN_FILE and not is_url(self[name]) and not self[name].isalpha():
                raise UsageError("This server reads only the Hub.", "Give the URL of a file there.")
        except HubconvError as error:
            if name == "source" or Setting(name) in error.message.settings:
                raise
            raise UsageError(Phrase("In {}:", Setting(name)), error.message) from None
        return value


def _in_usual_spelling(name: str, entries: list[str]) -> str:
    """Gives one text for a field, also from an address that someone has typed."""
    word = entries[-1].lower()
    if name == "to":
        return ",".join(entry for entry in entries if entry != NO_FORMAT) or NO_FORMAT
    if name == "for":
        with suppress(UsageError):
            return entries_of(find_loader(word))[0].name
        return ""
    if name == "destination":
        return word if word in DESTINATIONS else ""
    if name.endswith("visibility"):
        # A misspelt choice must never publish more than was meant.
        return {"auto": ""}.get(word, word) if word in VISIBILITIES else "private"
    option = OPTIONS.get(name)
    if option and option.kind is Kind.FLAG:
        return "true" if word in ("true", "on", "yes", "1") else ""
    if option and option.repeats:
        return ("," if name == "fit" else "\n").join(entries)
    return entries[-1]
