"""The Hub's tags that describe a repo's files, and so are not true of a conversion by inheritance."""

import re

from hubconv_core.tables.loader_names import LOADER_SPELLINGS
from hubconv_core.tables.spelling import squeezed

# These match a whole squeezed tag.
_FILE_FORMATS = re.compile(
    r"safetensors?|gguf|ggml|onnx|openvino|coreml|tflite|litert|(py)?torch|tf|tensorflow|jax|flax|keras|rust"
    r"|transformersjs|tensorboard|diffusionsinglefile|hubconv|.*myrepo|basemodel.*|b?f(p|loat)?(16|32)"
)
_QUANTIZATIONS = re.compile(
    r"quant(ized|ised|ization|isation)?|imatrix|compressedtensors|llmcompressor|(ud)?[it]?q\d.{0,4}|\d+bits?"
    r"|w\d+a\d+.*|(auto)?(awq|gptq).*|autoround|exl[23]|hqq|bnb.*|bitsandbytes|torchao|quanto|nf4"
    r"|(mx|nv)?(fp|float|int)[2-8].*"
)
# Services that load a repo with one of our loaders.
_SERVED_BY = dict.fromkeys(
    (
        "textgenerationinference",
        "textembeddingsinference",
        "endpointscompatible",
        "autotraincompatible",
        "customcode",
    ),
    "transformers",
)


def names_a_file_format(tag: str) -> bool:
    return bool(_FILE_FORMATS.fullmatch(squeezed(tag)))


def names_a_quantization(tag: str) -> bool:
    return bool(_QUANTIZATIONS.fullmatch(squeezed(tag)))


def program_named_by(tag: str) -> str | None:
    """Gives the loader or app that a tag promises, as `--for` spells it."""
    return LOADER_SPELLINGS.get(squeezed(tag)) or _SERVED_BY.get(squeezed(tag))


def describes_the_model(tag: str) -> bool:
    """Tells whether a tag holds in any format."""
    return not (names_a_file_format(tag) or names_a_quantization(tag) or program_named_by(tag))
