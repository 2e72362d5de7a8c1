"""The page with a keyboard, on a phone, and in the dark."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import convert_button, settle, ticked, unfold

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("wide")]

WIDE_FOR_OLLAMA = "source=lab/wide&for=ollama"


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (
        each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(locator, property):
    """WCAG's ratio between one of an element's colours and the nearest background around it."""
    colours = locator.evaluate(
        """(element, property) => {
            let around = property === "color" ? element : element.parentElement;
            const isClear = (each) => getComputedStyle(each).backgroundColor === "rgba(0, 0, 0, 0)";
            while (isClear(around)) around = around.parentElement;
            return [getComputedStyle(element)[property], getComputedStyle(around).backgroundColor];
        }""",
        property,
    )
    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def test_a_keyboard_reaches_convert_in_a_few_presses(visit):
    page = visit()
    page.keyboard.type("lab/wide\n")
    settle(page)
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    settle(page)
    presses = 1
    while not convert_button(page).evaluate("button => button === document.activeElement"):
        page.keyboard.press("Tab")
        presses += 1
        assert presses <= 12
    assert ticked(page) == ["gguf:q4_k_m"]
    page.keyboard.press("Enter")
    expect(page.locator("#job")).to_contain_text("Ready to download")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_boxes_text_and_the_focus_stand_out(visit, scheme):
    page = visit(WIDE_FOR_OLLAMA, color_scheme=scheme)
    page.get_by_label("How much memory?").focus()
    page.keyboard.press("Tab")
    box = page.get_by_role("checkbox", name="GGUF Q4_K_M")
    expect(box).to_be_focused()
    expect(box).to_be_checked()
    expect(box).to_have_css("outline-style", "solid")
    assert contrast(box, "outlineColor") >= 3
    assert contrast(page.get_by_role("checkbox", name="GGUF Q8_0"), "borderTopColor") >= 3
    assert contrast(page.get_by_role("radio", name="vLLM"), "borderTopColor") >= 3
    for text in page.locator(".quiet, .help, .badge, summary, #convert").all():
        assert contrast(text, "color") >= 4.5, text.inner_text()


def test_nothing_is_wider_than_a_small_phone(visit):
    page = visit(f"{WIDE_FOR_OLLAMA}&destination=push&memory=600kB", viewport={"width": 320, "height": 640})
    unfold(page, "More formats")
    unfold(page, "More options")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_endpoints_are_still_described(visit):
    page = visit()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Use it from a program").click()
    opened.value.get_by_role("button", name="Use via API").click()
    expect(opened.value.get_by_text("/convert").first).to_be_visible()
