"""A job's options, checked alone and against each other before anything is read."""

import difflib
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hubconv.hub.address import parse_address
from hubconv.job.placeholders import check_placeholders, check_placeholders_in_path, with_name
from hubconv.job.validation import checked_values
from hubconv_core.errors import UsageError
from hubconv_core.phrases import Phrase, Setting, argument_name
from hubconv_core.source.tree import is_hidden, is_safe_path
from hubconv_core.tables.fit import FITTED
from hubconv_core.tables.ladder import targets_among
from hubconv_core.tables.loaders import loader_for
from hubconv_core.tables.lora_syntax import split_lora
from hubconv_core.tables.option import Kind, Option, options_of
from hubconv_core.tables.options import (
    MEASURE_NOW,
    NO_IMATRIX,
    EvaluatingOptions,
    ImatrixOptions,
    MeasuringOptions,
    OutputOptions,
    PublishingOptions,
    Recipe,
    RunningOptions,
    SourceOptions,
    WaitingOptions,
)
from hubconv_core.tables.target_names import find_targets
from hubconv_core.tables.targets import TARGETS, Target

_VISIBILITIES = ("private", "public", "gated")
# It takes the place of `{name}` while a repo's ID is checked.
_STAND_IN = "_0_name_0_"


def long_option(key: str) -> str:
    """Gives an option's name as the command line spells it, from a key as people write it."""
    return key.strip().lower().removeprefix("--").replace("_", "-")


class _Checked:
    @classmethod
    def of(cls, **given: Any) -> Self:
        """Checks the arguments of the Python API. It is the only way in for values that people gave."""
        return cls(**checked_values(options_of(cls), given))._consistent()

    @classmethod
    def of_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Takes its own options from among all the arguments of a function."""
        return cls.of(**{option.argument: arguments[option.argument] for option in options_of(cls)})

    def _consistent(self) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class Selection(SourceOptions, _Checked):
    """Names one model, with its merge base and LoRAs."""

    @property
    def inputs(self) -> list[str]:
        bases = [self.onto] if self.onto else []
        return [self.source, *bases, *(split_lora(lora).source for lora in self.lora)]

    def _consistent(self) -> Self:
        if not self.source:
            raise UsageError("The source is empty.", "Give a repo ID such as org/model, a URL or a path.")
        return super()._consistent()


@dataclass(frozen=True, kw_only=True)
class ImatrixRequest(ImatrixOptions, MeasuringOptions, Selection):
    """All the options of `hubconv imatrix`."""


@dataclass(frozen=True, kw_only=True)
class Publishing(WaitingOptions, PublishingOptions, _Checked):
    """Says where on the Hub a result goes."""

    @property
    def publishes(self) -> bool:
        return self.push or self.pr

    @property
    def visibility(self) -> str | None:
        return next((name for name in _VISIBILITIES if getattr(self, name)), None)

    def _consistent(self) -> Self:
        repo = _repo_id(self.repo) if self.repo else None
        if self.push and self.pr:
            raise UsageError(Phrase("--push and --pr are two ways to publish."), "Give only one.")
        if len([name for name in _VISIBILITIES if getattr(self, name)]) > 1:
            raise UsageError(Phrase("Give only one of --private, --public and --gated."))
        if (repo or self.visibility) and not self.publishes:
            idle = Setting(self.visibility or "repo")
            raise UsageError(Phrase("{} does nothing by itself.", idle), Phrase("Add --push or --pr."))
        return replace(super()._consistent(), repo=repo)


def _repo_id(text: str) -> str:
    """Gives the ID in its plain form, with any `{name}` still to be filled in."""
    check_placeholders(Setting("repo"), text)
    address = parse_address(with_name(text, _STAND_IN))
    is_whole_repo = address and not (address.path or address.tag) and address.revision in (None, "main")
    if not address or not is_whole_repo or re.search(r"--|\.\.|[.-](/|$)", address.repo):
        raise UsageError(Phrase("--repo is not a valid repo ID."), "Give one such as your-name/model-FP8.")
    return address.repo.replace(_STAND_IN, "{name}")


@dataclass(frozen=True, kw_only=True)
class Request(
    RunningOptions, MeasuringOptions, EvaluatingOptions, Recipe[str], Selection, Publishing, OutputOptions
):
    """All the options of one conversion."""

    @classmethod
    def from_long_options(cls, options: Mapping[str, object]) -> Self:
        """Takes the keys of a jobs file or the Action's inputs. An empty value counts as not given."""
        known = sorted(option.name for option in options_of(cls))
        negated = {f"no-{option.name}" for option in options_of(cls) if option.kind is Kind.SWITCH}
        arguments = {}
        for key, value in options.items():
            name = long_option(key)
            if name in negated and str(value).lower() in ("true", "false"):
                name = name.removeprefix("no-")
                value = str(value).lower() == "false"
            if name not in known:
                guesses = difflib.get_close_matches(name, known, 1)
                remedy = f"Did you mean {guesses[0]}?" if guesses else f"The options are: {', '.join(known)}."
                raise UsageError(f"There is no option called {key[:100]!r}.", remedy)
            if value not in (None, ""):
                arguments[argument_name(name)] = value
        return cls.of(**arguments)

    def as_long_options(self) -> dict[str, Any]:
        """Gives the options that were set, in the form that JSON holds and `from_long_options` reads."""
        given = {option.name: value for option, value in self._values() if value != option.default}
        return {name: str(value) if isinstance(value, Path) else value for name, value in given.items()}

    def as_command(self) -> str:
        in_order = sorted(self._values(), key=lambda entry: not entry[0].is_positional)
        return shlex.join(
            ["hubconv", "convert", *(word for option, value in in_order for word in option.as_words(value))]
        )

    @property
    def targets(self) -> list[Target]:
        """Lists the targets, with every rung of a ladder. Planning chooses among those."""
        return targets_among(self.to)

    @property
    def imatrix_file(self) -> str | None:
        """Gives the value of `--imatrix` if it names a file. One may be called `auto`."""
        is_word = self.imatrix and self.imatrix.lower() in (MEASURE_NOW, NO_IMATRIX)
        return None if is_word and not Path(str(self.imatrix)).is_file() else self.imatrix

    @property
    def asks_to_measure(self) -> bool:
        return not self.imatrix_file and str(self.imatrix).lower() == MEASURE_NOW

    @property
    def measures(self) -> bool:
        """Tells whether an importance matrix is measured, as it is for `--fit` unless one is named."""
        is_implied = bool(self.fit) and not self.imatrix and self.scale_search is not False
        return self.asks_to_measure or is_implied

    def for_model(self, source_name: str, suffix: str) -> Self:
        """Fills in the `{name}` of the output's path. That of a repo waits for each output's record."""
        return replace(self, output=self.output and Path(with_name(str(self.output), source_name, suffix)))

    @property
    def file_name(self) -> str | None:
        """Gives the name of the one weights file, if that is all the output."""
        if self.output and self.output.suffix.lower() in {each.container.value for each in TARGETS.values()}:
            return self.output.name
        return None

    def _values(self) -> list[tuple[Option, Any]]:
        return [(option, getattr(self, option.argument)) for option in options_of(Request)]

    def _consistent(self) -> Self:
        if self.calibration and self.weights_only:
            raise UsageError(
                Phrase("--calibration quantizes the activations, and --weights-only leaves them alone."),
                "Leave one of them out.",
            )
        if self.output:
            check_placeholders_in_path(Setting("output"), self.output)
        request = super()._consistent()._with_usual_names()
        request._check_against_targets()
        request._check_fit()
        if self.max_scratch and (self.output or not self.publishes):
            raise UsageError(
                Phrase("--max-scratch is for a job that publishes and has no --output."), "Leave it out."
            )
        if (self.text or self.device) and not (self.measures or self.evaluate):
            idle = "text" if self.text else "device"
            raise UsageError(
                Phrase("{} does nothing by itself.", Setting(idle)),
                Phrase("Add --imatrix=auto or --evaluate."),
            )
        return request

    def _with_usual_names(self) -> Self:
        """Settles what guessed names mean, so that the request equals one with the tables' names."""
        suffix = self.output.suffix if self.output else ""
        targets = find_targets(self.to, self.loader, suffix, fits=bool(self.fit))
        loaders = {loader_for(self.loader, target) for target in targets}
        # An app's name stays only where the targets need several of its loaders.
        loader = loaders.pop() if len(loaders) == 1 else self.loader
        return replace(self, to=tuple(target.name for target in targets), loader=loader)

    def _check_fit(self) -> None:
        if self.fit and FITTED.keys().isdisjoint(self.to):
            format = next(target.format for target in self.targets if target.format in FITTED)
            raise UsageError(
                Phrase("--fit chooses the types of GGUF or MLX, so it needs a format's name without a type."),
                Phrase("Use --to={}.", format),
            )

    def _check_against_targets(self) -> None:
        for option, value in self._values():
            if value != option.default and not any(map(option.applies_to, self.targets)):
                raise _concerns_no_target(option)
            if (
                value
                and option.kind is Kind.GIVEN_FILE
                and self.output
                and _is_same_file(self.output, Path(value))
            ):
                raise UsageError(
                    Phrase("--output would overwrite a file that another option names."), "Choose another."
                )
        if self.file_name:
            self._check_file_name(self.file_name)

    def _check_file_name(self, name: str) -> None:
        suffix = self.targets[0].container.value
        if not name.lower().endswith(suffix):
            raise UsageError(Phrase("For {}, --output must end in {}, or be a folder.", self.to[0], suffix))
        if len(self.fit) > 1:
            raise UsageError("Several sizes do not fit in one file.", Phrase("Give a folder to --output."))
        if len(self.targets) > 1 or len(self.to) > 1:
            raise UsageError("Several targets do not fit in one file.", Phrase("Give a folder to --output."))
        if is_hidden(name) or not is_safe_path(name):
            raise UsageError(f"{name!r} is hidden, or not a name on every platform.", "Choose another.")


def _concerns_no_target(option: Option) -> UsageError:
    formats = list(dict.fromkeys(target.format for target in TARGETS.values() if option.applies_to(target)))
    return UsageError(
        Phrase("{} is for {}.", Setting(option.name), ", ".join(formats).upper()),
        Phrase("Leave it out, or add --to={}.", formats[0]),
    )


def _is_same_file(left: Path, right: Path) -> bool:
    return left.expanduser().resolve() == right.expanduser().resolve()
