"""Which of the files around the weights belong in an output."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping

from hubconv_core.blob import Blob
from hubconv_core.models.recognition import is_transformers
from hubconv_core.source.tree import Tree
from hubconv_core.source.weight_sets import ADAPTER_CONFIG, WeightSet, set_name

_DUPLICATE_FOLDER = re.compile(
    r"(^|/)(original|onnx|openvino|coreml|metal|runs|logs|__pycache__|checkpoint-\d+|global_step\d+)/",
    re.IGNORECASE,
)
_PICKLE = re.compile(r"\.(bin|pt|pth|ckpt)(\.index(\.\w+)?\.json)?$", re.IGNORECASE)
_EXPORT = re.compile(
    r"\.(h5|msgpack|ot|onnx(_data|\.data)?|pb|gguf|tflite|mlmodel|nemo|npz)(\.index\.json)?$"
    r"|(^|/)openvino_[^/]*$",
    re.IGNORECASE,
)
_TRAINING = re.compile(
    r"(^|/)(training_args\.bin|trainer_state\.json|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state.*\.pth"
    r"|\w+_results\.json|events\.out\.tfevents.*)$"
)
_CARD = re.compile(
    r"(^|/)readme(\.\w+)?$|(^|[/.])hubconv\.json$|_png\.json$|\.(png|jpe?g|gif|webp|mp4|webm|mov|wav|mp3|pdf)$",
    re.IGNORECASE,
)
# The names under which a model's own weights are saved again, or its adapter.
SAME_WEIGHTS = re.compile(r"(pytorch_model|model|consolidated|adapter_model)[.-]", re.IGNORECASE)
_LICENCE = re.compile(r"[^/]*(licen[cs]e|copying|notice|use[-_]?policy)[^/]*", re.IGNORECASE)


def is_export(path: str) -> bool:
    return bool(_EXPORT.search(path))


def is_licence(path: str) -> bool:
    return bool(_LICENCE.fullmatch(path)) and not set_name(path) and not is_pickle(path)


def licences_of(files: Mapping[str, Blob]) -> dict[str, Blob]:
    return {path: blob for path, blob in files.items() if is_licence(path)}


def is_pickle(path: str) -> bool:
    return bool(_PICKLE.search(path)) and not _TRAINING.search(path)


def in_duplicate_folder(path: str) -> bool:
    return bool(_DUPLICATE_FOLDER.search(path))


def _is_another_form(blob: Blob, path: str, used: Iterable[WeightSet]) -> bool:
    """Tells whether a pickle beside a library's model is that model again.

    A small one under another name is something that the model's class loads, such as a further head.
    """
    beside = [each for each in used if each.config and each.folder == posixpath.dirname(path)]
    if SAME_WEIGHTS.match(posixpath.basename(path)):
        return bool(beside)
    return any(not is_transformers(each.config) or 2 * blob.size > each.size for each in beside)


def sort_side_files(
    tree: Tree, paths: Iterable[str], base: str, used: Collection[WeightSet]
) -> tuple[dict[str, Blob], dict[str, str]]:
    """Gives the files to carry over, by their path below `base`, and the reason for dropping each other."""
    weight_paths = {path for weights in used for path in weights.paths}
    stems = {posixpath.join(weights.folder, weights.name) for weights in used}
    adapter_folders = {weights.folder for weights in used if weights.is_adapter}
    carried: dict[str, Blob] = {}
    left_out: dict[str, str] = {}
    for path in paths:
        if path in weight_paths:
            continue
        relative = path.removeprefix(f"{base}/")
        twin = is_pickle(path) and (
            posixpath.splitext(path)[0] in stems or _is_another_form(tree.files[path], path, used)
        )
        if is_licence(relative):
            carried[relative] = tree.files[path]
        elif posixpath.basename(path) == ADAPTER_CONFIG and posixpath.dirname(path) not in adapter_folders:
            # With it, transformers would load the adapter and its base in place of these weights.
            left_out[path] = "an adapter's settings"
        elif _CARD.search(path):
            left_out[path] = "part of the source's card"
        elif _TRAINING.search(path):
            left_out[path] = "training state"
        elif in_duplicate_folder(relative) or is_export(path) or set_name(path) or twin:
            left_out[path] = "other weights, or the same in another form"
        else:
            carried[relative] = tree.files[path]
    return licences_of(tree.files) | carried, left_out
