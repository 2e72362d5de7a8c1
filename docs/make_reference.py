"""Writes reference.md from hubconv's tables. Run it after changing one: python docs/make_reference.py"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from hubconv_core.loaders.base import loader_named
from hubconv_core.loaders.llama_cpp.architectures import ARCHITECTURES
from hubconv_core.markdown import table
from hubconv_core.models.family import built_in
from hubconv_core.tables.ladder import RUNGS
from hubconv_core.tables.loaders import LOADERS, PROGRAMS
from hubconv_core.tables.option import Kind, Option, options_of
from hubconv_core.tables.options import CONVERT_GROUPS
from hubconv_core.tables.schemes import GGUF_SCHEMES
from hubconv_core.tables.target_spellings import aliases_of
from hubconv_core.tables.targets import TARGETS, Target
from hubconv_core.tables.unwritten import UNWRITTEN

PAGE = Path(__file__).with_name("reference.md")


def page() -> str:
    sections = [
        "# Reference",
        "`python docs/make_reference.py` writes this page from hubconv's own tables.",
        *_targets(),
        *_loaders(),
        *_options(),
        *_models(),
    ]
    return "\n\n".join(sections) + "\n"


def _targets() -> Iterator[str]:
    yield "## Targets"
    yield (
        "A target is refused for a loader that is not listed beside it. "
        "[Stored formats](formats.md) describes the bytes."
    )
    rows = [(_code(target.name), target.summary, _readers(target)) for target in TARGETS.values()]
    yield table(("`--to`", "Writes", "`--for`"), rows)
    yield from _spellings()
    yield "### GGUF block types"
    yield "A matrix whose rows do not divide into whole blocks gets the fallback type."
    rows = [
        (dtype, str(scheme.block), scheme.fallback.dtype, "yes" if scheme.uses_importance else "no")
        for dtype, scheme in GGUF_SCHEMES.items()
        if scheme.fallback
    ]
    yield table(("Type", "Weights in a block", "Fallback", "Uses `--imatrix`"), rows)


def _spellings() -> Iterator[str]:
    yield "### Other spellings"
    yield (
        "Letter case and separators do not matter, and a GGUF type needs no prefix. "
        "[Names](names.md) has the rules."
    )
    rows = [(_code(name), _codes(aliases_of(each))) for name, each in TARGETS.items() if aliases_of(each)]
    yield table(("`--to`", "Also"), rows)
    yield "### Formats that hubconv does not write"
    yield "Asking for one is an error that names the nearest target."
    yield table(("Format", "Nearest"), [(each.title, _code(each.nearest)) for each in UNWRITTEN])


def _readers(target: Target) -> str:
    return _codes(name for name in LOADERS if target.name in loader_named(name).writers)


def _loaders() -> Iterator[str]:
    yield "## Loaders"
    rows = [(_code(each.name), each.summary, _codes(each.aliases)) for each in PROGRAMS]
    yield table(("`--for`", "Gets", "Also"), rows)


def _options() -> Iterator[str]:
    yield "## Options"
    yield (
        "These are the options of `hubconv convert`. A [jobs file](batch.md) and the [Action](action.md) "
        "take "
        "the same names without the dashes. The [Python API](api.md) has underscores, and `loader` for "
        "`--for`."
    )
    for group in CONVERT_GROUPS:
        yield str(group.__doc__).splitlines()[0]
        rows = [(_spelling(option), option.help, _concerned(option)) for option in options_of(group)]
        if any(concerned for _, _, concerned in rows):
            yield table(("Option", "Meaning", "Only for"), rows)
        else:
            yield table(("Option", "Meaning"), [row[:2] for row in rows])
    yield (
        "Every command also takes `--verbose`, which adds the traceback to an error, and most take `--json`."
    )


def _spelling(option: Option) -> str:
    if option.is_positional:
        return _code(option.name.upper())
    flags = [f"--{option.name}"]
    if option.kind is Kind.SWITCH:
        flags.append(f"--no-{option.name}")
    if option.short_flag:
        flags.append(option.short_flag)
    return _codes(f"{flag} {option.metavar or ''}".strip() for flag in flags)


def _concerned(option: Option) -> str:
    if option.concerns is None:
        return ""
    return _codes(dict.fromkeys(target.format for target in TARGETS.values() if option.applies_to(target)))


def _models() -> Iterator[str]:
    yield "## Model families"
    yield (
        "A transformers model is recognised by the `model_type` in its `config.json`, and a denoiser by its "
        "tensor names. [Describe a new model](families.md) explains the entries. The `transformers` family "
        "covers every other type in [the catalogue](models.md)."
    )
    rows = [(_code(name), family.title, _codes(family.model_types)) for name, family in built_in().items()]
    yield table(("`--family`", "Models", "`model_type`"), rows)
    yield "## Language models for llama.cpp"
    yield f"`--to gguf` takes these values of `model_type`: {_codes(ARCHITECTURES)}."
    yield f"`--to gguf:ladder` chooses among these: {_codes(target.name for target in RUNGS)}."


def _code(name: str) -> str:
    return "`" + name.replace("|", "\\|") + "`"


def _codes(names: Iterable[str]) -> str:
    return ", ".join(map(_code, names))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
