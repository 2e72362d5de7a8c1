"""Cards and instructions as HTML. Any HTML in them stays text, but for the folds that hubconv writes."""

import re
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from hubconv.card.render import PICTURE_NAME
from hubconv_space.jobs.outcome import Card

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
# These three find what the renderer has escaped.
_FOLD_BEGINS = re.compile(r"<p>&lt;details&gt;&lt;summary&gt;([^<\n]*)&lt;/summary&gt;</p>")
_FOLD_ENDS = "<p>&lt;/details&gt;</p>"
_COMMENT = re.compile(r"<p>&lt;!--[^<]*--&gt;</p>")
# The page has headings of its own above a card's.
_HEADINGS = {"h1": "h3", "h2": "h4", "h3": "h5", "h4": "h6", "h5": "h6"}


def markdown_html(text: str, picture: str | None = None) -> Markup:
    """Renders Markdown. Its links open in a new tab, and its only picture is the given one, in Base64."""
    tokens = _MARKDOWN.parse(text)
    for token in tokens:
        token.tag = _HEADINGS.get(token.tag, token.tag)
        if token.children:
            token.children = list(_harmless(token.children, picture))
    html = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    html = _FOLD_BEGINS.sub(r"<details><summary>\1</summary>", html).replace(_FOLD_ENDS, "</details>")
    return Markup(_COMMENT.sub("", html))


def card_html(card: Card) -> Markup:
    return markdown_html(_FRONT_MATTER.sub("", card.text.replace("\r\n", "\n")), card.picture)


def _harmless(tokens: Sequence[Token], picture: str | None) -> Iterator[Token]:
    is_in_dead_link = False
    for token in tokens:
        if token.type == "image":
            # Any other would tell a stranger's server who is looking.
            if picture and token.attrs["src"] == PICTURE_NAME:
                token.attrs["src"] = f"data:image/png;base64,{picture}"
                yield token
        elif token.type == "link_open":
            # One to a file beside the card leads nowhere from this page.
            is_in_dead_link = not str(token.attrs["href"]).startswith(("https://", "http://"))
            if not is_in_dead_link:
                token.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
                yield token
        elif token.type != "link_close" or not is_in_dead_link:
            yield token
