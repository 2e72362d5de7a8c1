"""ComfyUI: one file for each denoiser or text encoder, under the names by which it detects them."""

import posixpath
from collections.abc import Iterator, Mapping

from hubconv_core.errors import some_of
from hubconv_core.loaders.base import Fit, Loader
from hubconv_core.loaders.comfyui.all_in_one import (
    fit_of_plain_component,
    folder_and_advice,
    with_note_on_prediction,
)
from hubconv_core.loaders.comfyui.names import (
    can_be_renamed,
    with_bare_names,
    with_bare_names_if_needed,
    with_detectable_names,
    with_note_on_ignored_scales,
    with_prefix_and_names,
    with_settings_in_metadata,
)
from hubconv_core.loaders.comfyui.quantized import QUANTIZED_WRITERS
from hubconv_core.loaders.comfyui.text_encoders import (
    is_text_encoder,
    text_encoder_fit,
    with_text_encoder_names,
)
from hubconv_core.loaders.gguf_kinds import is_for_llama_cpp
from hubconv_core.loaders.snippets import Location, fetching
from hubconv_core.loaders.stored import StoredPart
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.schemes.scaled import Scaled
from hubconv_core.source.model import Model, Part
from hubconv_core.source.weight_sets import STANDARD_STEMS
from hubconv_core.tables.containers import Container
from hubconv_core.tables.schemes import FP8_PLAIN, INT8, INT8_CONVROT, MXFP8, NVFP4, ONLY_FOR_LLAMA_CPP, W4A8
from hubconv_core.tables.targets import COMFY_COPY, GGUF_TARGETS, TARGETS, Target
from hubconv_core.transforms.chain import LoaderTransforms, Transform
from hubconv_core.transforms.one_checkpoint import as_one_checkpoint
from hubconv_core.writers.base import Writer
from hubconv_core.writers.common import file_name_from
from hubconv_core.writers.layout import Layout
from hubconv_core.writers.order import Order
from hubconv_core.writers.unscaled import LargeTensorWriter
from hubconv_core.writers.whole_model import COPY_AND_CAST_WRITERS, CopyWriter

# The first ComfyUI that reads each of the newer schemes.
_SINCE_VERSION = {INT8: "0.27", INT8_CONVROT: "0.27", MXFP8: "0.18", NVFP4: "0.8", W4A8: "0.31"}
_UNDETECTED = "ComfyUI is not known to detect a model under these tensor names"
_TOO_SLOW = (
    "ComfyUI-GGUF unpacks the K and IQ4 types on the GPU, but the IQ2, IQ3 and MXFP4 types only on the CPU, "
    "which is too slow to use"
)
_LOADING_A_DENOISER = (
    "Load it with the **Load Diffusion Model** node, leaving `weight_dtype` at `default`. A file that also "
    "holds the VAE can go in `models/checkpoints` instead."
)


class _SingleFiles(Layout):
    is_single_file = True

    def stem(self, model: Model, part: Part, suffix: str) -> str:
        folder = posixpath.basename(part.weights.folder)
        stem = part.weights.stem
        if stem in STANDARD_STEMS:
            return file_name_from([model.short_name, folder], "_") + suffix
        stems = [other.weights.stem for other in model.primary_parts]
        if len(set(stems)) < len(stems):
            return f"{folder}_{stem}{suffix}"
        return stem + suffix


def _gguf_writer(order: Order) -> Writer:
    # Other targets never pay for importing gguf.
    from hubconv_core.loaders.comfyui.gguf_writer import comfyui_gguf_writer

    return comfyui_gguf_writer(order)


class ComfyUI(Loader):
    writers = {
        **QUANTIZED_WRITERS,
        FP8_PLAIN.name: LargeTensorWriter,
        **COPY_AND_CAST_WRITERS,
        COMFY_COPY.name: CopyWriter,
        **{target.name: _gguf_writer for target in GGUF_TARGETS if target.scheme not in ONLY_FOR_LLAMA_CPP},
    }
    layout = _SingleFiles()
    library_name = "diffusion-single-file"
    renames_by_family = True

    def fit(self, model: Model, target: Target) -> Fit | str:
        if target.scheme in ONLY_FOR_LLAMA_CPP:
            return _TOO_SLOW
        if verdict := fit_of_plain_component(model, target):
            return verdict
        parts = model.primary_parts
        if all(map(is_text_encoder, parts)):
            return text_encoder_fit(parts[0], target)
        is_gguf = target.container is Container.GGUF
        if is_gguf and is_for_llama_cpp(model):
            return "ComfyUI does not read this model as GGUF"
        if all(part.match.has_comfyui_names for part in parts):
            return Fit.AS_IT_IS
        if all(map(can_be_renamed, parts)):
            return Fit.AFTER_RENAMING
        if is_gguf and not parts[0].match.is_denoiser:
            # The user vouches with --arch that ComfyUI detects it.
            return Fit.UNCHECKED
        if target is COMFY_COPY and all(map(_is_unknown, parts)):
            # That adds a prefix and no scales, so a model that we do not know cannot come to harm.
            return Fit.ON_REQUEST
        return _UNDETECTED

    def transforms(self, target: Target) -> LoaderTransforms:
        renaming = with_prefix_and_names if target is COMFY_COPY else with_detectable_names
        finishing: tuple[Transform, ...] = (with_text_encoder_names, with_settings_in_metadata)
        if target.scheme is None:
            finishing += (with_note_on_ignored_scales,)
        if target.container is Container.GGUF:
            from hubconv_core.loaders.comfyui.gguf_writer import as_comfyui_gguf_reads_it

            return LoaderTransforms(
                (renaming, with_note_on_prediction),
                (*finishing, with_bare_names, as_comfyui_gguf_reads_it),
                writes_denoisers_only=True,
            )
        return LoaderTransforms(
            (renaming, with_note_on_prediction, as_one_checkpoint), (*finishing, with_bare_names_if_needed)
        )

    def usage(self, record: OutputRecord, location: Location) -> str:
        target = TARGETS[record.target]
        own_place = folder_and_advice(record)
        if record.hints.text_encoder and not own_place:
            command = fetching(record, location, "ComfyUI/models/text_encoders")
            if target.container is Container.GGUF:
                return f"{command}\n\nInstall ComfyUI-GGUF, and load it with the **CLIPLoader (GGUF)** node."
            return f"{command}\n\nLoad it with the **Load CLIP** node."
        folder, advice = own_place or ("diffusion_models", _LOADING_A_DENOISER)
        command = fetching(record, location, f"ComfyUI/models/{folder}")
        if target.container is Container.GGUF:
            return f"{command}\n\nInstall ComfyUI-GGUF, and load it with the **Unet Loader (GGUF)** node."
        if target.scheme in _SINCE_VERSION:
            advice += f" It needs ComfyUI {_SINCE_VERSION[target.scheme]} or later."
        return f"{command}\n\n{advice}"

    def tags(self, record: OutputRecord) -> list[str]:
        return ["comfyui"]

    def scale_problems(
        self, stored: StoredPart, scaled: Mapping[str, Scaled], source: Part | None
    ) -> Iterator[str]:
        if unmarked := [name for name, layer in scaled.items() if not _is_marked(layer)]:
            yield f"ComfyUI would not apply the scales of {some_of(unmarked)}: a marker is missing or wrong."


def _is_marked(layer: Scaled) -> bool:
    return layer.marker is not None and layer.marker.format is not None


def _is_unknown(part: Part) -> bool:
    return not (part.is_transformers or part.is_diffusers or part.match.is_denoiser)


LOADER = ComfyUI()
