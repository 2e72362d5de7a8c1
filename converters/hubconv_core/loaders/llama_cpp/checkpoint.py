"""A language model as the tensors and keys of its GGUF. No weights are read."""

from collections.abc import Mapping

from gguf import GGUFType, Keys

from hubconv_core.blob import Blob
from hubconv_core.errors import HubconvError, some_of
from hubconv_core.formats import gguf
from hubconv_core.loaders.llama_cpp.architecture import Architecture, ModelKeys
from hubconv_core.loaders.llama_cpp.tensor_names import with_gguf_names
from hubconv_core.loaders.llama_cpp.tokenizer.keys import tokenizer_keys
from hubconv_core.tensor import Checkpoint, Tensor


def language_model_checkpoint(
    source: Mapping[str, Tensor],
    architecture: Architecture,
    files: Mapping[str, Blob] | None,
    further_keys: ModelKeys | None = None,
) -> Checkpoint:
    """Gives a language model's tensors and keys as its GGUF holds them.

    `files` hold the tokenizer, if the model has one. Notes for the user go to `architecture.notes`.
    """
    keys = architecture.keys() | (further_keys or {})
    named = with_gguf_names(source, architecture)
    _check_complete(named, architecture)
    architecture.check_shapes(named)
    tensors = [*map(architecture.adapt, named.values()), *architecture.extra_tensors()]
    rows = named["token_embd.weight"].shape[0]
    vocabulary: dict[str, gguf.Value] = {Keys.Tokenizer.MODEL: "none"}
    if files is not None:
        vocabulary, notes = tokenizer_keys(
            files, architecture.settings.values, architecture.tokenizer_rules, rows
        )
        architecture.notes += notes
    fields = {
        **gguf.fields_of({Keys.General.ARCHITECTURE: architecture.name, Keys.General.TYPE: GGUFType.MODEL}),
        **model_fields(architecture, {**keys, Keys.LLM.VOCAB_SIZE: rows}),
        **gguf.fields_of(vocabulary),
    }
    return Checkpoint({tensor.name: tensor for tensor in tensors}, {}, fields)


def model_fields(architecture: Architecture, keys: ModelKeys) -> dict[str, bytes]:
    return gguf.fields_of({key.format(arch=architecture.name): value for key, value in keys.items()})


def _check_complete(tensors: Mapping[str, Tensor], architecture: Architecture) -> None:
    in_each_block = list(architecture.block_tensors())
    needed = [f"blk.{layer}.{name}" for layer in range(architecture.layers) for name in in_each_block]
    if missing := [name for name in ("token_embd.weight", *needed) if name not in tensors]:
        raise HubconvError(
            f"The source has nothing for {some_of(missing)}, which config.json implies.", "Download it again."
        )
