"""Takes screenshots of the Space with a real model on the test Hub: desktop and phone, light and dark.

    python -m tools.space_screenshots FOLDER

docs/space.png is a copy of `form-desktop-light.png`.
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from playwright.sync_api import Page, expect

from tests.hub import LoopbackHub
from tests.support import browser
from tests.support.space import Gate, as_on_the_hub, running_space

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTHS = {"desktop": 1180, "phone": 375}


def photograph(page: Page, folder: Path, name: str) -> None:
    for device, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 760})
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=folder / f"{name}-{device}-{scheme}.png", full_page=True)


def tour(page: Page, hub: LoopbackHub, folder: Path) -> None:
    photograph(page, folder, "empty")
    browser.sign_in(page, "bob")
    browser.choose(page, MODEL, browser.OLLAMA)
    photograph(page, folder, "form")
    browser.tick(page, "GGUF Q8_0")
    browser.unfold(page, "More formats")
    browser.unfold(page, "More options")
    photograph(page, folder, "unfolded")
    browser.tick(page, "GGUF ladder")
    gate = Gate(hub, "PUT /upload")
    job = browser.convert(page)
    expect(job.get_by_role("progressbar").first).to_be_visible()
    photograph(page, folder, "running")
    gate.open()
    expect(job).to_contain_text("What to do next", timeout=600_000)
    photograph(page, folder, "published")
    page.get_by_role("link", name="Convert another model").click()
    browser.choose(page, MODEL, browser.OLLAMA)
    browser.tick(page, "A download")
    expect(browser.convert(page)).to_contain_text("What to do next")
    photograph(page, folder, "download")


def main() -> None:
    folder = Path(sys.argv[1])
    hub = LoopbackHub()
    hub.add(MODEL, Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.md", "model.safetensors"])))
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_space(hub, Path(scratch), **as_on_the_hub(hub)) as space,
        browser.chromium() as chromium,
    ):
        page = browser.new_visitor(chromium).new_page()
        page.goto(space.url)
        tour(page, hub, folder)


if __name__ == "__main__":
    main()
