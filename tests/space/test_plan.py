"""What the page says beside Convert, and that the job then does just that."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import hubconv
from hubconv_core.units import format_size
from tests.hub import BOB
from tests.released import sources
from tests.support.browser import (
    choose,
    convert,
    convert_button,
    fill,
    in_address,
    query_of,
    select,
    tick,
    ticked,
    unfold,
    untick,
)
from tests.support.files import cli, llama_folder, llama_lora

pytestmark = pytest.mark.browser

WIDE_FOR_OLLAMA = "source=lab/wide&for=ollama"
MODEL = "source=lab/model&for=transformers"
PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@pytest.fixture(scope="module")
def settings():
    return {"HUBCONV_MAX_DISK": "9MB"}


def plan(page):
    return page.locator("#plan")


def total_of(result):
    sizes = {file.path: file.bytes for output in result.outputs for file in output.files}
    return re.compile(rf"All files\s+{format_size(sum(sizes.values()))}")


def test_the_sizes_follow_every_option(wide, visit):
    page = visit(WIDE_FOR_OLLAMA)
    tick(page, "GGUF Q8_0")
    expect(plan(page)).to_contain_text(total_of(hubconv.convert("lab/wide", "gguf:q4_k_m,q8_0", output="a")))
    unfold(page, "More options")
    fill(page, "Keep in full precision", "*.ffn_up.*\r\n\r\n*.attn_q.*")
    kept = hubconv.convert("lab/wide", "gguf:q4_k_m,q8_0", keep=["*.ffn_up.*", "*.attn_q.*"], output="b")
    expect(plan(page)).to_contain_text(total_of(kept))
    size = format_size(kept.outputs[0].weight_bytes)
    expect(page.locator(".format", has_text="Recommended")).to_contain_text(size)


def test_a_size_to_fit_and_an_importance_matrix_reach_the_job(hub, wide, visit):
    sources.write_imatrix("imatrix.dat", {f"blk.0.{name}.weight": 256 for name in PROJECTIONS})
    hub.add("lab/measured", {"imatrix.dat": Path("imatrix.dat").read_bytes()})
    page = visit(WIDE_FOR_OLLAMA, "bob")
    tick(page, "A new repo")
    unfold(page, "More formats")
    fill(page, "Fit a size", "500 kb")
    assert ticked(page) == []
    expect(page.get_by_role("checkbox", name="GGUF IQ2_M")).to_have_count(0)
    unfold(page, "More options")
    fill(page, "Importance matrix", f"{hub.url}/lab/measured/blob/main/imatrix.dat")
    tick(page, "GGUF IQ2_M")
    expect(plan(page)).to_contain_text("GGUF in 500KB")
    expect(convert(page)).to_contain_text("Published")
    files = hub.repos["bob/wide-GGUF"].files
    assert "wide-IQ2_M.gguf" in files
    (fitted,) = [data for name, data in files.items() if "500KB" in name]
    assert 400_000 < len(fitted) <= 500_000


def test_a_calibration_file_adds_nvidias_tools(hub, visit):
    sources.add_to_hub(hub, "small")
    hub.add("lab/calibrated", {"c.safetensors": (sources.FROZEN / "calibration.safetensors").read_bytes()})
    page = visit("source=lab/small")
    expect(page.get_by_role("radio", name="NVIDIA's tools")).to_have_count(0)
    unfold(page, "More options")
    fill(page, "Calibration file", "hf://lab/calibrated/c.safetensors")
    tick(page, "NVIDIA's tools")
    assert ticked(page) == ["fp8"]
    expect(convert(page)).to_contain_text("With modelopt")


def test_it_names_the_destination_and_what_would_be_replaced(hub, upstream, visit):
    hubconv.convert("lab/model", "fp8", push=True, private=True, token=BOB)
    page = visit(f"{MODEL}&destination=push", "bob")
    expect(plan(page)).to_contain_text(re.compile(r"bob/model-FP8\s+Private"))
    expect(plan(page)).to_contain_text("This is on the Hub already")
    upstream.update(
        {"model.safetensors": (llama_folder("new", 4, seed=9) / "model.safetensors").read_bytes()}
    )
    page.reload()
    expect(plan(page)).to_contain_text(re.compile(r"Replaces.*model\.safetensors", re.DOTALL))
    hub.add("bob/mine", {"model.safetensors": b"mine"})
    fill(page, "Repo", "mine")
    expect(plan(page).get_by_role("alert")).to_contain_text("“Replace files that are in the way”")
    expect(convert_button(page)).to_be_disabled()
    tick(page, "Replace files that are in the way")
    expect(plan(page)).to_contain_text(re.compile(r"bob/mine\s+Public\s+Replaces\s*model\.safetensors"))
    expect(convert(page)).to_contain_text("Replaced model.safetensors.")
    assert "overwrite" not in in_address(page)


def test_what_is_too_big_is_marked_with_a_command_that_works(hub, visit):
    hub.add("lab/large", llama_folder("large", layers=1, width=4000))
    page = visit("source=lab/large&for=transformers")
    expect(page.locator(".format", has_text="Recommended")).to_contain_text("Too big to download here")
    expect(plan(page).get_by_role("alert")).to_contain_text("the limit here is 9.0 MB")
    expect(convert_button(page)).to_be_disabled()
    assert hub.bytes_served("GET /cdn/") < 50_000
    assert cli(*shlex.split(plan(page).locator("code").inner_text())[1:]).returncode == 0
    assert hubconv.verify("large-FP8").ok


def test_a_file_larger_than_the_servers_disk_is_published(hub, visit):
    hub.add("lab/large", llama_folder("large", layers=1, width=4000))
    page = visit("source=lab/large&for=transformers&destination=push", "bob")
    expect(convert(page)).to_contain_text("Published")
    assert len(hub.repos["bob/large-FP8"].files["model.safetensors"]) > 16_000_000


def test_what_was_for_one_model_or_destination_does_not_carry_over(hub, upstream, visit):
    hub.add("lab/style", llama_lora("style"))
    hub.add("lab/other", shutil.copytree("source", Path("other")))
    page = visit(f"{MODEL}&to=int8&destination=push&lora=lab/style:0.5", "bob")
    fill(page, "Repo", "bob/styled")
    select(page, "Visibility", "Public")
    expect(plan(page)).to_contain_text(re.compile(r"lab/style\s+at strength 0.5.*bob/styled", re.DOTALL))
    tick(page, "A pull request")
    expect(plan(page)).to_contain_text("A pull request on lab/model")
    tick(page, "A new repo")
    expect(page.get_by_label("Repo", exact=True)).to_have_value("bob/styled")
    fill(page, "Model", "lab/other")
    expect(page.locator("#remarks")).to_contain_text("reset “LoRAs to bake in”, “Repo”, “Visibility”")
    expect(plan(page)).to_contain_text("bob/other-INT8")
    assert in_address(page) == {
        "source": "lab/other",
        "for": "transformers",
        "to": "int8",
        "destination": "push",
    }
    untick(page, "INT8")
    expect(page.locator("#remarks")).to_have_count(0)


@pytest.mark.parametrize("restriction", [{"private": True}, {"gated": "auto"}])
def test_making_a_restricted_model_public_needs_a_confirmation(hub, upstream, visit, restriction):
    hub.add("bob/secret", Path("source"), **restriction)
    page = visit(f"{MODEL}&destination=push&visibility=public", "bob")
    choose(page, "bob/secret", "transformers")
    expect(plan(page)).to_contain_text(re.compile(r"bob/secret-FP8\s+Private"))
    select(page, "Visibility", "Public")
    expect(convert_button(page)).to_be_disabled()
    page.get_by_label("bob/secret is private or gated. I may share the weights").check()
    assert "share" not in page.url
    expect(convert(page)).to_contain_text(re.compile(r"Published\s+Public"))
    assert not hub.repos["bob/secret-FP8"].private


def test_a_model_that_became_private_after_the_plan_is_not_made_public(hub, visit):
    source = hub.add("bob/model", llama_folder("source"))
    page = visit("source=bob/model&for=transformers&destination=push&visibility=public", "bob")
    source.private = True
    expect(convert(page)).to_contain_text("This would put private or gated weights into a public repo.")
    assert "bob/model-FP8" not in hub.repos


def test_a_private_model_is_not_offered_as_a_download(hub, visit):
    hub.add("bob/secret", llama_folder("source"), private=True)
    page = visit("source=bob/secret&for=transformers&destination=download", "bob")
    expect(plan(page).get_by_role("alert")).to_contain_text("Choose “A new repo”, which will be private.")
    stranger = visit(query_of(page), "alice")
    expect(stranger.get_by_role("alert")).to_contain_text("bob/secret was not found")
