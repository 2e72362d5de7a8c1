"""A finished job: its files, its card, and what to do next."""

import re
import subprocess
import zipfile
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

import hubconv
from hubconv_core.units import format_size
from tests.hub import BOB
from tests.released import sources
from tests.support.browser import PHONE, convert, convert_button, fill, tick, untick
from tests.support.files import blocks, llama_folder, ltx2, randn, save
from tests.support.programs import program

pytestmark = pytest.mark.browser

WIDE_FOR_OLLAMA = "source=lab/wide&for=ollama"


@pytest.fixture(scope="module")
def settings():
    return {"HUBCONV_MAX_DISK": "3MB"}


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name).first.click()
    started.value.save_as(started.value.suggested_filename)
    return Path(started.value.suggested_filename)


def test_a_single_file_downloads_as_itself_and_may_nearly_fill_the_disk(wide, visit):
    expected = hubconv.convert("lab/wide", "gguf:f32").outputs[0].path / "wide-F32.gguf"
    assert expected.stat().st_size > 2_800_000
    page = visit(f"{WIDE_FOR_OLLAMA}&to=f32")
    job = convert(page)
    file = download(page, f"Download wide-F32.gguf {format_size(expected.stat().st_size)}")
    assert (file.name, file.read_bytes()) == (expected.name, expected.read_bytes())
    expect(job.locator(".app-steps[open]")).to_contain_text(
        re.compile("With Ollama.*FROM ./wide-F32.gguf", re.S)
    )
    expect(job).to_contain_text("lms import ./wide-F32.gguf")


def test_a_name_that_every_repo_has_gets_the_models(hub, visit):
    hub.add("lab/bare", save("source/model.safetensors", blocks()).parent)
    page = visit("source=lab/bare&for=native&to=fp16")
    job = convert(page)
    assert download(page, "Download").name == "bare-model_fp16.safetensors"
    expect(job.locator(".app-steps")).to_contain_text("bare-model_fp16.safetensors")


def test_a_folder_is_a_zip_that_any_program_opens_and_that_resumes(hub, space, visit):
    hub.add("lab/model", llama_folder("source", width=1100))
    page = visit("source=lab/model&for=transformers")
    link = convert(page).get_by_role("link", name="Download model-FP8.zip")
    archive = download(page, "Download model-FP8.zip")
    expect(link).to_contain_text(format_size(archive.stat().st_size))
    assert archive.stat().st_size > 2_400_000
    subprocess.run([program("unzip"), "-q", archive, "-d", "got"], check=True)
    assert hubconv.verify("got").ok
    cookies = "; ".join(f"{each['name']}={each['value']}" for each in page.context.cookies())
    rest = httpx2.get(
        space.url + link.get_attribute("href"), headers={"cookie": cookies, "range": "bytes=999-"}
    )
    assert (rest.status_code, rest.content) == (206, archive.read_bytes()[999:])


def test_the_chosen_file_names_the_download_on_a_phone(hub, visit):
    for name in ("dev", "distilled"):
        save(f"source/ltx-{name}.safetensors", ltx2())
    hub.add("lab/ltx", Path("source"))
    page = visit("source=lab/ltx", **PHONE)
    tick(page, "ltx-distilled.safetensors")
    tick(page, "ComfyUI")
    expect(convert(page)).to_contain_text("ComfyUI/models/")
    assert download(page, "Download").name == "ltx-distilled_fp8.safetensors"
    download(page, "hubconv.json")
    assert hubconv.verify(".").ok


def test_each_folder_has_its_own_zip(hub, visit):
    sources.add_to_hub(hub, "pipeline")
    page = visit("source=lab/pipeline&for=diffusers&to=fp8,fp16&component=transformer")
    convert(page)
    for label in ("FP8", "FP16"):
        with zipfile.ZipFile(download(page, f"Download pipeline-transformer-{label}.zip")) as archive:
            archive.extractall(label)
        assert hubconv.verify(label).ok


def test_several_gguf_types_are_one_result_with_a_file_each(wide, visit):
    page = visit(f"{WIDE_FOR_OLLAMA}&to=q8_0,q4_k_m,q2_k")
    job = convert(page)
    expect(job.locator(".result")).to_have_count(1)
    expect(job).to_contain_text("Start with GGUF Q4_K_M")
    for name in ("wide-Q8_0.gguf", "wide-Q4_K_M.gguf", "wide-Q2_K.gguf", "hubconv.json"):
        assert download(page, name).name == name
    assert hubconv.verify(".").ok


def test_a_published_ladder_has_the_repos_own_card_and_links_that_open_beside_it(hub, visit):
    sources.add_to_hub(hub, "small")
    hubconv.convert("lab/small", "gguf:f16", push=True, token=BOB)
    page = visit("source=lab/small&for=ollama&to=gguf:ladder&destination=push", "bob", **PHONE)
    job = convert(page)
    expect(job.locator(".app-steps[open]")).to_contain_text("ollama run hf.co/bob/small-GGUF:Q4_K_M")
    card = job.locator(".model-card")
    expect(card.get_by_role("table").first).to_contain_text("small-F16.gguf")
    expect(card).not_to_contain_text(re.compile("<details>|<!--|base_model:"))
    assert card.get_by_role("img").evaluate("image => image.naturalWidth && image.width") >= 700
    labels = job.locator(".chart .type b")
    assert labels.count() == len([name for name in hub.repos["bob/small-GGUF"].files if "Q" in name])
    assert float(labels.first.evaluate("label => parseFloat(getComputedStyle(label).fontSize)")) >= 14
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("a[href^=http]:not([target=_blank])").count() == 0
    with page.expect_popup() as opened:
        job.get_by_role("link", name="Open bob/small-GGUF").click()
    expect(opened.value.locator("body")).to_contain_text("base_model: lab/small")


def test_an_expired_download_says_so_and_leads_back(wide, visit):
    first, second = (visit(f"{WIDE_FOR_OLLAMA}&to=f32") for _ in range(2))
    link = convert(first).get_by_role("link", name="Download")
    expect(link).to_be_visible()
    # The second needs the room.
    expect(convert(second)).to_contain_text("Ready to download")
    link.click()
    expect(first.get_by_role("alert")).to_contain_text("This download has expired")
    first.get_by_role("link", name="Convert it again").click()
    expect(convert_button(first)).to_be_enabled()


def test_markup_from_a_repo_or_an_address_stays_text(hub, visit):
    markup = "<img src=x onerror=window.hit=1>${window.hit=1}{{7*7}}[a](javascript:1)"
    save("source/model.safetensors", {**blocks(), f"{markup}.weight": randn(64, 64) / 50})
    repo = hub.add("lab/markup", Path("source"))
    repo.update({"README.md": f"---\ntags: ['{markup}']\n---\n{markup}".encode()})
    hub.add("lab/refused", save("other/model.safetensors", {markup: randn(8, 8, 8)}).parent)
    page = visit(f'source=lab/refused&repo=">{markup}&keep=</textarea>{markup}&job={markup}')

    def is_inert():
        has_markup = page.locator("img[src=x], a[href^=javascript]").count()
        return page.evaluate("window.hit") is None and not has_markup

    expect(page.locator("#nothing-fits")).to_contain_text(markup)
    assert is_inert()
    fill(page, "Model", "lab/markup")
    tick(page, "Its own code")
    # Only a quantized output's card names tensors.
    untick(page, "BF16")
    tick(page, "FP8 8-bit")
    expect(convert(page).locator(".model-card")).to_contain_text(markup)
    assert is_inert()
