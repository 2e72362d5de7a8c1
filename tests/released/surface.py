"""Lists everything that users' programs may rely on, one line for each name, argument, flag or field."""

import dataclasses
import inspect
import typing

import httpx2
import pydantic
import typer
import yaml

import hubconv
from hubconv.cli import app
from hubconv.job.results import BatchResult
from hubconv_core.tables.loaders import LOADERS
from hubconv_core.tables.targets import TARGETS
from tests.support.programs import ROOT


def python_api():
    for name in hubconv.__all__:
        yield f"api {name}"
        member = getattr(hubconv, name)
        if inspect.isfunction(member) or dataclasses.is_dataclass(member):
            yield from _parameters(name, member)
        elif inspect.isclass(member) and issubclass(member, Exception):
            yield from (f"api {name} is a {base.__name__}" for base in member.__mro__[1:-2])
        elif inspect.isclass(member):
            yield from _fields(f"api {name}", member)
            methods = (method for method in vars(member) if method in ("documents", "refusals"))
            yield from (f"api {name}.{method}()" for method in methods)
    yield from _fields("json batch", BatchResult)


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        yield f"api {name}({parameter.name}) {place}, {default}"


def _fields(prefix, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield f"{prefix} is one of {sorted(typing.get_args(annotation))}"
    elif inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{prefix}.{name}"
            yield from _fields(f"{prefix}.{name}", field.annotation)
    else:
        for inner in typing.get_args(annotation):
            yield from _fields(prefix, inner)


def command_line(command=None, prefix="cli hubconv"):
    if command is None:
        command = typer.main.get_command(app)
        yield from (f"target {name}" for name in TARGETS)
        yield from (f"loader {name}" for name in LOADERS)
    for parameter in command.params:
        default = "required" if parameter.required else f"default {parameter.default!r}"
        repeats = ", repeats" if parameter.multiple else ""
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            yield f"{prefix} {spelling}: {default}{repeats}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_line(inner, f"{prefix} {name}")


def action():
    definition = yaml.safe_load((ROOT / ".github/actions/convert/action.yml").read_text())
    yield from (f"action input {name}" for name in definition["inputs"])
    yield from (f"action output {name}" for name in definition["outputs"])


def space_endpoints(url):
    for route, endpoint in httpx2.get(f"{url}/gradio_api/info").json()["named_endpoints"].items():
        for position, parameter in enumerate(endpoint["parameters"]):
            has_default = parameter["parameter_has_default"]
            default = f"default {parameter['parameter_default']!r}" if has_default else "required"
            yield f"space {route} {parameter['parameter_name']} at {position}, {default}"


def everything(space_url):
    return [*python_api(), *command_line(), *action(), *space_endpoints(space_url)]
