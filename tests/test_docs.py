"""The manual stays true: its reference is current, its links lead somewhere, and its commands parse."""

import re
import shlex

import pytest
import typer

from docs import make_reference
from hubconv.cli import app
from hubconv.job.request import Request
from hubconv_core.models.family import Family
from tests.support.programs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    assert text_of(make_reference.PAGE) == make_reference.page(), "Run: python docs/make_reference.py"


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", text_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES if f"{page.name})" not in text_of(ROOT / "README.md")] == [
        "README.md"
    ]


def test_commands_parse():
    commands = typer.main.get_command(app).commands
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", text_of(page), re.DOTALL)]
    lines = re.findall(r"^hubconv [^#\n]+", "".join(blocks), re.MULTILINE)
    lines += re.findall(r"`(hubconv convert [^`]+)`", text_of(ROOT / "README.md"))
    assert len(lines) > 20
    for line in lines:
        _, name, *words = shlex.split(line)
        options = commands[name].make_context(name, words).params
        if name == "convert":
            assert Request.of_arguments(options).to, line


def test_every_key_of_a_family_file_is_explained():
    explained = re.findall(r"^\| `\[*(\w+)\]*` \|", text_of(ROOT / "docs/families.md"), re.MULTILINE)
    assert Family.model_fields.keys() <= set(explained)


def test_the_paths_on_the_contributors_page_exist():
    roots = [ROOT, ROOT / "converters/hubconv_core", ROOT / "bot/hubconv", ROOT / "tests/support"]
    roots.append(ROOT / "space/hubconv_space")
    roots += [
        ROOT / "converters/hubconv_core/loaders/llama_cpp" / folder
        for folder in ("", "architectures", "vision")
    ]
    paths = re.findall(r"`([a-z_./]+(?:/|\.py|\.yml|\.json|\.toml))`", text_of(ROOT / "CONTRIBUTING.md"))
    assert len(paths) > 40
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
