"""Each diffusers family under ComfyUI's names, judged by diffusers' converters and by ComfyUI's layouts."""

import gguf
import pytest
import torch

import hubconv
from hubconv_core.models.family import built_in
from tests.support.comfyui_layouts import layout, pattern_of
from tests.support.denoisers import all_cases
from tests.support.files import assert_same_tensors, load_all

pytestmark = pytest.mark.usefixtures("_library_in_this_process")

CASES = all_cases()
PREFIX = "model.diffusion_model."


@pytest.mark.parametrize("name", CASES)
def test_the_names_are_comfyuis_and_lead_back_to_the_same_weights(name):
    case = CASES[name]
    family = built_in()[case.family]
    model = case.random_model()
    if case.save:
        case.save(model, "source")
    else:
        model.save_pretrained("source")

    (output,) = hubconv.convert("source", "comfy", output="out").outputs
    assert output.family == family.title
    assert not [note for note in output.notes if "lacks" in note]
    bare = {
        key.removeprefix(PREFIX): value for key, value in load_all("out").items() if key.startswith(PREFIX)
    }

    def patterns(names):
        return {pattern_of(family.as_comfyui_spells(each)) for each in names} - family.only_in_comfyui

    assert patterns(bare) == patterns(layout(case.layout or case.family).shapes)
    if case.back:
        assert_same_tensors(case.back(dict(bare), model), model.state_dict())
    if family.diffusers_reads_original_names:
        assert case.back
        return

    hubconv.convert("out", "gguf:f32", loader="diffusers", output="back.gguf")
    back = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("back.gguf").tensors}
    weights = dict(model.named_parameters())
    assert_same_tensors({key: back[key].reshape(weights[key].shape) for key in weights}, weights)
