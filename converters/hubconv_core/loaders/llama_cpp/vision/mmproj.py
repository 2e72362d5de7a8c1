"""A model's towers as the tensors and keys of its mmproj. No weights are read."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFType, Keys

from hubconv_core.blob import Blob, MemoryBlob
from hubconv_core.errors import HubconvError
from hubconv_core.formats import gguf
from hubconv_core.loaders.llama_cpp.model_config import ModelConfig
from hubconv_core.loaders.llama_cpp.vision.kinds import TOWERS
from hubconv_core.loaders.llama_cpp.vision.slots import filled
from hubconv_core.loaders.llama_cpp.vision.tower import Tower
from hubconv_core.source.model import Model, Part
from hubconv_core.source.tokenizer_files import MAX_TOKENIZER_BYTES, tokenizer_files
from hubconv_core.tensor import Checkpoint, Tensor
from hubconv_core.tensor_views import by_new_name

MMPROJ_ARCHITECTURE = MODEL_ARCH_NAMES[MODEL_ARCH.MMPROJ]
# Each version of transformers has had its own of these before the towers.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model)\.)*")


@dataclass
class Mmproj:
    """The towers that llama.cpp will compute as transformers does, and why any others were refused."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    fields: dict[str, bytes] = field(default_factory=dict)
    # The source's tensors that it stands for.
    taken: set[str] = field(default_factory=set)
    refusals: list[HubconvError] = field(default_factory=list)

    @property
    def checkpoint(self) -> Checkpoint:
        keys = {Keys.General.ARCHITECTURE: MMPROJ_ARCHITECTURE, Keys.General.TYPE: GGUFType.MMPROJ}
        return Checkpoint(self.tensors, {}, gguf.fields_of(keys) | self.fields)


def mmproj_of(model: Model, part: Part) -> Mmproj:
    config = ModelConfig(part.config)
    model_type = str(config.values.get("model_type"))
    kinds = [kind for kind in TOWERS.get(model_type, ()) if f"{kind.modality}_config" in config.values]
    if not kinds:
        return Mmproj(refusals=[_unknown_kind(model_type)])
    # They are fetched first, so that a failed download ends the job and does not pass for a refusal.
    files = _fetched(model, part, {name for kind in kinds for name in kind.reads})
    mmproj = Mmproj()
    for kind in kinds:
        try:
            source = _tensors_of(kind, part)
            tower = kind(config, files, _embedding_of(part))
            fields = gguf.fields_of(tower.keys())
            tensors = filled(tower.slots(), _under_usual_names(kind, source))
            tensors |= {tensor.name: tensor for tensor in tower.extra_tensors()}
        except HubconvError as refusal:
            mmproj.refusals.append(refusal)
            continue
        mmproj.tensors |= tensors
        mmproj.fields |= fields
        mmproj.taken.update(tensor.name for tensor in source)
    return mmproj


def _unknown_kind(model_type: str) -> HubconvError:
    return HubconvError(
        f"hubconv cannot write an mmproj for the model type {model_type[:100]}.",
        f"It writes one for: {', '.join(TOWERS)}. For another, try llama.cpp's converter with `--mmproj`.",
    )


def _fetched(model: Model, part: Part, names: Collection[str]) -> dict[str, Blob]:
    """Reads those files into memory. A pipeline keeps them in a folder beside its text encoder."""
    files: dict[str, Blob] = {}
    for name in names:
        blob = model.side_files.get(name) or tokenizer_files(part.weights, [name]).get(name)
        if blob and blob.size <= MAX_TOKENIZER_BYTES:
            files[name] = MemoryBlob(name, memoryview(blob.read(0, blob.size)))
        elif blob:
            # It is refused by its size, and never read.
            files[name] = blob
    return files


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)


def _tensors_of(kind: type[Tower], part: Part) -> list[Tensor]:
    tensors = part.checkpoint.tensors.values()
    own = [tensor for tensor in tensors if _unwrapped(tensor.name).partition(".")[0] in kind.modules]
    if not own:
        raise HubconvError(
            f"The source has no weights for its {kind.modality} tower.", "Convert the whole model."
        )
    return own


def _under_usual_names(kind: type[Tower], tensors: Collection[Tensor]) -> Mapping[str, Tensor]:
    named = []
    for tensor in tensors:
        name = _unwrapped(tensor.name)
        for other, usual in kind.prefixes.items():
            if name.startswith(other):
                name = usual + name.removeprefix(other)
        named.append((name, tensor))
    return by_new_name(named)


def _embedding_of(part: Part) -> Tensor:
    for name, tensor in part.checkpoint.tensors.items():
        if _unwrapped(name) == "embed_tokens.weight" and len(tensor.shape) == 2:
            return tensor
    raise HubconvError(
        "The source has no embed_tokens, which tells how wide the mmproj's outputs must be.",
        "Convert the whole model.",
    )
