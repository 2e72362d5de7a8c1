"""Plans every model that ComfyUI builds, at its full width, from a file that is only a header."""

import math
import re
from collections import defaultdict

import pytest

from hubconv.job.access import Access
from hubconv.job.opening import open_source
from hubconv.job.request import Request
from hubconv_core.models.family import NOT_UNDERSTOOD, built_in
from hubconv_core.models.recognition import recognise
from hubconv_core.tables.options import Recipe
from hubconv_core.tables.targets import TARGETS
from tests.support.comfyui_layouts import NAMES, layout, pattern_of, save_sparse

PREFIX = "model.diffusion_model."
# NVFP4 takes only matrices of whole blocks.
BLOCK_SIZE = 16
DEEP_STACK = 6


@pytest.mark.parametrize("name", NAMES)
def test_only_linear_layers_get_scales_and_most_of_them_do(name):
    recorded = layout(name)
    shapes = _without_repeated_blocks(recorded)
    for prefix in ("", PREFIX, "model.", "model.model.", "net."):
        match = recognise({prefix + each for each in shapes}, {})
        assert (match.family.title, match.prefix) == (built_in()[recorded.family].title, prefix)
        assert match.has_comfyui_names

    output = _planned(save_sparse("source.safetensors", shapes, metadata=recorded.metadata))
    assert not [note for note in output.notes if "lacks" in note]
    items = {item.tensor.name.removeprefix(PREFIX): item for item in output.items}
    assert {each: item.tensor.shape for each, item in items.items()} == shapes
    assert not [each for each, item in items.items() if item.kept == NOT_UNDERSTOOD]
    packed = {each for each, item in items.items() if not item.kept}
    assert packed <= recorded.linear
    assert not packed & recorded.measured

    # The blocks that were left out count like the ones that they repeat.
    packed_patterns = set(map(pattern_of, packed))
    fitting = [
        each for each in recorded.linear if all(size % BLOCK_SIZE == 0 for size in recorded.shapes[each])
    ]
    converted = [each for each in fitting if pattern_of(each) in packed_patterns]
    assert _count(converted, recorded) > 0.6 * _count(fitting, recorded)


def _planned(path):
    """Plans NVFP4, which packs two values into a byte, and so changes the widths that detection sees."""
    source = open_source(Request.of(source=path, to="nvfp4"), Access(token=False, cancel=None))
    return source.planner.plan(TARGETS["nvfp4"], "comfyui", Recipe())


def _without_repeated_blocks(recorded):
    """Leaves out the blocks of a deep stack that are like the two before them. That plans much sooner."""
    blocks = defaultdict(dict)
    for name, shape in recorded.shapes.items():
        if found := re.match(r"(\D+)\.(\d+)\.(.+)", name):
            blocks[found[1], int(found[2])][found[3]] = shape, name in recorded.measured
    repeated = tuple(
        f"{stack}.{number}."
        for (stack, number), block in blocks.items()
        if (stack, DEEP_STACK) in blocks
        and block == blocks.get((stack, number - 1)) == blocks.get((stack, number - 2))
    )
    return {name: shape for name, shape in recorded.shapes.items() if not name.startswith(repeated)}


def _count(names, recorded):
    return sum(math.prod(recorded.shapes[name]) for name in names)


def test_every_family_that_comfyui_reads_has_a_recorded_layout():
    denoisers = {
        name
        for name, family in built_in().items()
        if not family.comfyui_text_encoder and any(each.loader == "comfyui" for each in family.signatures)
    }
    # A family with the very names of another, as Wan Animate 2 has, is recorded as a variant of that one.
    assert denoisers <= {each for name in NAMES for each in (layout(name).family, name.replace("--", "-"))}
