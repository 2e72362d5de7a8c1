"""The owner's own text on a card, on disk and in a repo."""

import re
import shutil
from pathlib import Path

import pytest

import hubconv
from tests.hub import ALICE
from tests.released import sources
from tests.support.cards import language_model
from tests.support.files import write

REPO = "alice/wide-GGUF"
TEXT = "## Thanks\n\nTo Zoë, for <b>testing</b>.\n\n    indented code".encode()
END = b"<!-- hubconv:own-text:end -->"
pytestmark = pytest.mark.usefixtures("scratch")


class Place:
    def __init__(self, hub, is_repo):
        self._hub = hub
        self._is_repo = is_repo

    def add(self, kind, **options):
        where = {"push": True, "token": ALICE} if self._is_repo else {"output": "out"}
        return hubconv.convert("wide", f"gguf:{kind}", **where, **options).outputs[0]

    @property
    def card(self):
        return (
            self._hub.repos[REPO].files["README.md"] if self._is_repo else Path("out/README.md").read_bytes()
        )

    @card.setter
    def card(self, content):
        if self._is_repo:
            self._hub.repos[REPO].update({"README.md": content})
        else:
            write("out/README.md", content)


@pytest.fixture(params=["folder", "repo"])
def place(request, hub):
    # A stranger's template must not pass for the end of the owner's text.
    language_model(template=END.decode())
    place = Place(hub, request.param == "repo")
    place.add("q8_0")
    place.card = with_text(place.card)
    return place


def with_text(card, text=TEXT):
    return re.sub(rb"(?s)(own-text:start.*?-->).*?(?=<!-- hubconv)", rb"\1\n" + text + b"\n", card, count=1)


@pytest.mark.parametrize(
    "saved", [bytes, lambda card: b"\xef\xbb\xbf" + card.replace(b"\n", b"\r\n").rstrip()]
)
def test_it_survives_every_update(place, saved):
    place.card = saved(place.card)
    assert not place.add("q4_0").notes
    assert TEXT in place.card and b"wide-Q4_0.gguf" in place.card
    before = place.card
    assert "README.md" not in place.add("q4_0", overwrite=True).replaced
    assert place.card == before and before.count(TEXT) == before.count(END) == 1


def test_an_edit_elsewhere_is_replaced_only_with_overwrite(place):
    edited = place.card = place.card + b"\nP.S."
    assert "README.md was edited" in place.add("q4_0").notes[-1]
    assert place.card == edited
    assert "README.md" in place.add("q5_0", overwrite=True).replaced
    assert TEXT in place.card and b"P.S." not in place.card and b"wide-Q4_0.gguf" in place.card


@pytest.mark.parametrize(
    "damage",
    [(END, b""), (END, END[:-1]), (b"<!-- hubconv:own-text:start", b"<!--")],
    ids=["gone", "cut", "start"],
)
def test_damaged_markers_lose_nothing(place, damage):
    whole = place.card
    damaged = place.card = whole.replace(*damage)
    output = place.add("q4_0", overwrite=True)
    assert place.card == damaged and "markers" in output.notes[-1] and not output.updated
    place.card = whole
    place.add("q5_0")
    assert TEXT in place.card and b"wide-Q4_0.gguf" in place.card


def test_a_push_carries_it_from_disk_unless_it_was_changed_on_the_hub(hub):
    language_model()
    folder = Place(hub, is_repo=False)
    repo = Place(hub, is_repo=True)

    def push(kind, text):
        folder.add(kind)
        folder.card = with_text(folder.card, text)
        return hubconv.push("out", token=ALICE).outputs[-1]

    push("q8_0", b"First.")
    push("q4_0", b"Second.")
    assert b"Second." in repo.card and b"First." not in repo.card
    repo.card = with_text(repo.card, b"From the web.")
    assert "The repo's was kept" in push("q5_0", b"Third.").notes[-1]
    assert b"From the web." in repo.card


@pytest.mark.parametrize("ending", [b"", b"Mine."])
def test_a_released_card_gets_the_section_unless_it_was_edited(hub, ending):
    sources.add_to_hub(hub, "small")
    shutil.copytree(sources.FROZEN / "outputs/llama-cpp", "out")
    before = write("out/README.md", Path("out/README.md").read_bytes() + ending).read_bytes()
    hubconv.convert("lab/small", "gguf:q5_0", output="out")
    after = Path("out/README.md").read_bytes()
    assert after == before if ending else END in after
