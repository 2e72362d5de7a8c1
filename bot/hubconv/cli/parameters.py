"""Turns the table of options into the parameters of a command."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import typer

from hubconv_core.tables.option import Kind, Option

Command = TypeVar("Command", bound=Callable[..., None])

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Add the traceback to an error.")]

# Values stay text until the request checks them, so that every front end gives the same errors.
_TYPES: dict[Kind, Any] = {
    Kind.TEXT: str | None,
    Kind.PLACE: str | None,
    Kind.GIVEN_FILE: str | None,
    Kind.LOCAL_PATH: str | None,
    Kind.SIZE: str | None,
    Kind.DURATION: str | None,
    Kind.TEXTS: list[str] | None,
    Kind.PLACES: list[str] | None,
    Kind.FLAG: bool,
    Kind.SWITCH: bool | None,
    Kind.COUNT: int | None,
}


def taking(options: Iterable[Option]) -> Callable[[Command], Command]:
    """Gives a command these options, before its own. It receives them in its `**` parameter."""

    def decorate(command: Command) -> Command:
        own = [
            each
            for each in inspect.signature(command).parameters.values()
            if each.kind is not each.VAR_KEYWORD
        ]
        parameters = [*map(_parameter, options), *(each.replace(kind=each.KEYWORD_ONLY) for each in own)]
        # typer reads both.
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(option: Option) -> inspect.Parameter:
    if option.is_positional:
        annotation: Any = Annotated[str, typer.Argument(help=option.help)]
        return inspect.Parameter(option.argument, inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
    flags = [f"--{option.name}/--no-{option.name}" if option.kind is Kind.SWITCH else f"--{option.name}"]
    if option.short_flag:
        flags.append(option.short_flag)
    annotation = Annotated[
        _TYPES[option.kind], typer.Option(*flags, metavar=option.metavar, help=option.help)
    ]
    default: object = None if option.repeats else option.default
    if option.is_required:
        default = inspect.Parameter.empty
    return inspect.Parameter(
        option.argument, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
