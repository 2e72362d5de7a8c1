"""From a model to an app and a format, in the browser."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import hubconv
from hubconv_core.units import format_size
from tests.released import sources
from tests.support.browser import (
    OLLAMA,
    choose,
    convert_button,
    fill,
    in_address,
    settle,
    tick,
    ticked,
    unfold,
    untick,
)
from tests.support.files import llama_lora, ltx2, save, write
from tests.support.programs import wait_until
from tests.support.space import Gate

pytestmark = pytest.mark.browser

WIDE_FOR_OLLAMA = "source=lab/wide&for=ollama"


def apps(page):
    return page.locator("#app-list b").all_inner_texts()


def recommended(page):
    return page.locator(".format", has_text="Recommended")


def test_a_pasted_url_leads_to_the_apps_that_fit_and_one_recommendation(hub, wide, visit):
    page = visit()
    fill(page, "Model", f" {hub.url}/lab/wide/tree/main ")
    assert apps(page) == [OLLAMA, "vLLM", "A Mac", "transformers", "Its own code"]
    expect(convert_button(page)).to_be_disabled()
    tick(page, OLLAMA)
    size = format_size(hubconv.convert("wide", "gguf:q4_k_m").outputs[0].weight_bytes)
    expect(recommended(page)).to_have_text(re.compile(rf"GGUF Q4_K_M.*4-bit · Some loss\s+{size}", re.DOTALL))
    shown = page.locator(".format:visible b").all_inner_texts()
    assert shown == ["GGUF Q4_K_M", "GGUF Q8_0", "GGUF Q5_K_M", "GGUF Q3_K_M"]
    expect(convert_button(page)).to_be_enabled()
    for app, pick in {"A Mac": "mlx:4bit", "vLLM": "fp8"}.items():
        tick(page, app)
        assert ticked(page) == [pick]


def test_a_pipeline_gets_fp8_for_comfyui_at_once(hub, visit):
    sources.add_to_hub(hub, "pipeline")
    page = visit()
    choose(page, "lab/pipeline", "ComfyUI")
    assert apps(page) == ["ComfyUI", "diffusers", "Its own code"]
    assert ticked(page) == ["fp8"]
    expect(page.locator(".format", has_text="GGUF Q8_0")).to_contain_text("Needs the ComfyUI-GGUF nodes")


def test_the_recommendation_follows_the_memory_until_the_visitor_ticks(wide, visit):
    page = visit(WIDE_FOR_OLLAMA)
    memory = page.get_by_label("How much memory?")
    for text, best in {"7,5": "q8_0", "700 KB": "q5_k_m", "100kb": "q2_k"}.items():
        memory.fill(text)
        settle(page)
        assert ticked(page) == [f"gguf:{best}"]
    expect(page.locator("#advice")).to_contain_text("None of the usual formats fits in the 80.0 kB")
    expect(recommended(page)).to_contain_text("Too big for your memory")
    tick(page, "GGUF Q8_0")
    memory.fill("lots")
    expect(page.get_by_role("alert")).to_have_text(
        "That is not an amount of memory. Give it in GB, such as 16."
    )
    assert sorted(ticked(page)) == ["gguf:q2_k", "gguf:q8_0"]
    tick(page, "transformers")
    expect(memory).to_be_hidden()
    expect(page.locator("#advice")).to_contain_text("saves no memory")


def test_a_look_up_hides_the_last_model_and_shows_its_work(hub, wide, upstream, visit):
    page = visit(WIDE_FOR_OLLAMA)
    gate = Gate(hub, "GET /api/models/lab/model")
    page.get_by_label("Model", exact=True).fill("lab/model")
    wait_until(lambda: gate.waiting)
    expect(page.get_by_text("Looking it up")).to_be_visible()
    expect(convert_button(page)).to_be_disabled()
    assert "wide" not in page.locator("main").inner_text()
    gate.open()
    expect(page.locator("#summary")).to_contain_text("lab/model")


def test_a_typo_or_a_passing_error_costs_no_choice(hub, wide, visit):
    page = visit(f"{WIDE_FOR_OLLAMA}&keep=*.ffn_up.*")
    untick(page, "GGUF Q4_K_M")
    expect(page.locator("#plan")).to_contain_text("Tick a format")
    tick(page, "GGUF Q8_0")
    before = in_address(page)
    fill(page, "Model", "lab/widex")
    expect(page.get_by_role("alert")).to_contain_text("lab/widex was not found on the Hub.")
    expect(convert_button(page)).to_be_disabled()
    hub.fail("GET /api/models/", 400)
    fill(page, "Model", "LAB/wide")
    page.get_by_role("button", name="Try again").click()
    expect(convert_button(page)).to_be_enabled()
    assert ticked(page) == ["gguf:q8_0"]
    assert in_address(page) == before | {"source": "LAB/wide"}


def test_typing_keeps_its_place_while_the_page_changes(wide, visit):
    page = visit(WIDE_FOR_OLLAMA)
    unfold(page, "More options")
    page.get_by_label("Keep in full precision").click()
    for piece in ("*.ffn", "_up.*\n", "*.attn_q.*"):
        page.keyboard.type(piece)
        settle(page)
    assert in_address(page)["keep"] == "*.ffn_up.*\n*.attn_q.*"


def test_a_dropped_connection_costs_no_choice(wide, visit):
    page = visit(WIDE_FOR_OLLAMA)
    page.context.set_offline(True)
    page.get_by_role("checkbox", name="GGUF Q8_0").check()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    expect(page.locator("#plan")).to_contain_text("GGUF Q8_0")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_which_model_stays_once_it_is_answered(hub, visit):
    for name in ("dev", "distilled"):
        save(f"source/ltx-{name}.safetensors", ltx2())
    hub.add("lab/ltx", Path("source"))
    page = visit("source=lab/ltx")
    for name in ("ltx-distilled.safetensors", "ltx-dev.safetensors"):
        tick(page, name)
        tick(page, "ComfyUI")
        expect(page.get_by_role("group", name="Which model?").get_by_role("radio")).to_have_count(2)
        expect(page.locator("#plan")).to_contain_text(name)


def test_a_repo_with_a_pipeline_and_single_files_offers_each(hub, visit):
    repo = sources.add_to_hub(hub, "pipeline")
    hubconv.convert("pipeline", "comfy", output="single.safetensors")
    single = Path("single.safetensors").read_bytes()
    repo.update({"flux-dev.safetensors": single})
    page = visit("source=lab/pipeline&for=comfyui")
    expect(page.locator("#plan")).to_contain_text("flux-dev.safetensors")
    repo.update({"flux-schnell.safetensors": single})
    page.reload()
    tick(page, "The whole pipeline")
    assert apps(page) == ["diffusers"]
    expect(page.locator("#plan")).to_contain_text("transformer/diffusion_pytorch_model.safetensors")
    expect(convert_button(page)).to_be_enabled()


def test_when_nothing_fits_the_reason_is_on_show(hub, visit):
    sources.add_to_hub(hub, "unknown")
    write(sources.build("wide") / "config.json", {"model_type": "llama", "hidden_size": 8})
    hub.add("lab/broken", Path("wide"))
    page = visit("source=lab/broken")
    expect(page.get_by_role("alert").get_by_text("does not fit config.json").first).to_be_visible()
    fill(page, "Model", "lab/unknown")
    expect(page.get_by_role("alert")).to_contain_text("None of the usual apps is known to take this model.")
    expect(page.locator("#app-comfyui")).to_contain_text("It may not load this model")
    assert "--" not in page.locator("main").inner_text()


def test_a_lora_is_called_one_and_leads_to_baking(hub, upstream, visit):
    sources.add_to_hub(hub, "lora")
    hub.add("lab/style", llama_lora("style"))
    write("style/adapter_config.json", {"peft_type": "LORA", "r": 4, "base_model_name_or_path": "lab/model"})
    hub.add("lab/adapter", Path("style"))
    page = visit("source=lab/adapter")
    expect(page.locator("#summary")).to_contain_text("It will be baked into lab/model")
    for source in ("lab/lora", "lab/style"):
        fill(page, "Model", source)
        expect(page.locator("#summary")).to_contain_text("LoRA or other adapter")
    expect(page.locator("#summary")).to_contain_text("512 parameters")
    page.get_by_role("link", name="Bake it into a model").click()
    expect(page.locator("#found")).to_contain_text("Name the model that lab/style was trained for")
    fill(page, "Model", "lab/m")
    choose(page, "lab/model", "transformers")
    expect(page.locator("#plan")).to_contain_text(re.compile(r"LoRA\s*lab/style"))
    expect(page.locator("#plan")).to_contain_text("into 1 layer at")


@pytest.mark.parametrize(
    ("label", "text", "message"),
    [
        ("Merge base", "../base", "In “Merge base”: That is not a Hub model."),
        (
            "LoRAs to bake in",
            "https://example.com/a",
            "In “LoRAs to bake in”: example.com is not the Hugging",
        ),
        ("Largest shard", "big", "In “Largest shard”: 'big' is not a size."),
        ("Importance matrix", "/etc/imatrix.dat", "In “Importance matrix”: This server reads only the Hub."),
        (
            "Importance matrix",
            "auto",
            "hubconv convert lab/wide --to gguf:q4_k_m --for llama.cpp --imatrix auto",
        ),
        ("Calibration file", "hf://lab/wide/x", "“Calibration file” is for FP8"),
    ],
)
def test_a_message_names_the_field_at_fault(wide, visit, label, text, message):
    page = visit(WIDE_FOR_OLLAMA)
    unfold(page, "More options")
    fill(page, label, text)
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.get_by_label(label, exact=True)).to_be_visible()
    expect(convert_button(page)).to_be_disabled()


def test_an_address_typed_by_hand_gives_the_usual_form(wide, visit):
    page = visit("Source=lab/wide&FOR=LM+Studio&to=Q8_0,q6_k&destination=PUSH&visibility=privat&x=1")
    usual = {"source": "lab/wide", "for": "llama.cpp", "to": "gguf:q8_0,gguf:q6_k", "destination": "push"}
    assert in_address(page) == usual | {"visibility": "private"}
    expect(page.get_by_role("checkbox", name="GGUF Q6_K")).to_be_visible()
    page = visit("source=lab/wide&keep=" + "x" * 8000)
    expect(page.get_by_role("alert")).to_contain_text("too much for an address")


def test_a_token_in_a_field_never_reaches_the_address(hub, wide, visit):
    page = visit()
    token = "hf_" + "a1B2" * 9
    fill(page, "Model", f"{hub.url}/lab/wide?token={token}")
    expect(page.get_by_role("alert")).to_contain_text("That held a token")
    expect(page.locator("#summary")).to_contain_text("lab/wide")
    assert token not in page.url + page.content()
