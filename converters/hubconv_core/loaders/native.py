"""The model's own code, which loads tensors under the source's names and applies no scales."""

from urllib.parse import quote

from hubconv_core.formats.png import THUMBNAIL_NAME, manifest_path
from hubconv_core.loaders.base import NO_TRANSFORMS, Fit, Loader
from hubconv_core.loaders.snippets import Location, download_import, literal, local_path, python_block
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tree import join
from hubconv_core.tables.containers import Container
from hubconv_core.tables.targets import PICTURE_TARGET, TARGETS, Target
from hubconv_core.transforms.chain import LoaderTransforms
from hubconv_core.writers.base import Writer
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.order import Order
from hubconv_core.writers.unscaled import UNSCALED_FP8_WRITERS
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS

_COUNTER = "num_batches_tracked"


class _OwnNames(Layout):
    def stem(self, model: Model, part: Part, suffix: str) -> str:
        stem = super().stem(model, part, suffix)
        return stem + suffix if self.names_say_the_target(part) else stem

    def names_say_the_target(self, part: Part) -> bool:
        # Code that reads a config, or a part beside the denoiser, expects the name that it had.
        return part.primary and not part.config and not part.is_adapter


def _png_writer(order: Order) -> Writer:
    # Other targets never pay for importing Pillow here.
    from hubconv_core.writers.png import PngWriter

    return PngWriter(order)


def _without_step_counters(model: Model) -> Model:
    """Drops each batch norm's count of training steps, which fp16 cannot hold."""
    first, *others = model.parts
    tensors = {
        name: tensor for name, tensor in first.checkpoint.tensors.items() if not name.endswith(_COUNTER)
    }
    if len(tensors) == len(first.checkpoint.tensors):
        return model
    note = f"{_COUNTER} tensors were left out. Only training uses them, and torch loads without them."
    return model.with_parts([first.with_tensors(tensors), *others], note)


class Native(Loader):
    writers = {**UNSCALED_FP8_WRITERS, **COPY_AND_CAST_WRITERS, PICTURE_TARGET.name: _png_writer}
    layout = _OwnNames()
    library_name = "safetensors"

    def fit(self, model: Model, target: Target) -> Fit | str:
        return Fit.UNCHECKED

    def transforms(self, target: Target) -> LoaderTransforms:
        if target.container is Container.PNG:
            return LoaderTransforms(finishing=(_without_step_counters,))
        return NO_TRANSFORMS

    def usage(self, record: OutputRecord, location: Location) -> str:
        if TARGETS[record.target].container is Container.PNG:
            return _picture_usage(record, location)
        files = record.weight_files
        paths = [literal(join(location.folder, file.path)) for file in files if file.part == files[0].part]
        lines = [
            *download_import(location),
            "from safetensors.torch import load_file",
            "",
            "state_dict = {}",
            f"for name in [{', '.join(paths)}]:",
            f"    state_dict.update(load_file({local_path(location, 'name')}))",
        ]
        advice = "The tensors have the source's names and no scales, so the model's own code loads them."
        return f"{advice}\n\n{python_block(lines)}"


def _picture_usage(record: OutputRecord, location: Location) -> str:
    path = join(location.folder, record.weight_files[0].path)
    picture = local_path(location, literal(path))
    manifest = local_path(location, literal(manifest_path(path)))
    lines = [
        "import json",
        "import numpy as np",
        *download_import(location),
        "from PIL import Image",
        "",
        "Image.MAX_IMAGE_PIXELS = None",
        f"pixels = np.asarray(Image.open({picture})).reshape(-1, 3).astype(np.uint16)",
        "values = (pixels[:, 0] << 8 | pixels[:, 1]).view(np.float16)",
        "state_dict = {}",
        f'for entry in json.load(open({manifest}))["params"]:',
        '    state_dict[entry["name"]] = values[: entry["numel"]].reshape(entry["shape"])',
        '    values = values[entry["numel"] :]',
    ]
    thumbnails = [file.path for file in record.files if file.path.endswith(THUMBNAIL_NAME)]
    shown = [f"![Every few pixels of the weights]({quote(path)})" for path in thumbnails]
    advice = "Resizing or recompressing the picture destroys it. `hubconv convert` takes it as a source."
    return "\n\n".join([*shown, advice, python_block(lines)])


LOADER = Native()
