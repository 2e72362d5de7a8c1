"""The card's `vllm serve` line, and the GPUs that gain from the format."""

import posixpath
from collections.abc import Iterator

from hubconv_core.loaders.snippets import Location, folder_for_command, shell
from hubconv_core.models.vllm_models import VLLM_VERSION, vllm_class
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.source.tree import join
from hubconv_core.tables.schemes import FP8, FP8_BLOCK, INT8, MXFP8, NVFP4, W4A16, W8A8

_TOKENIZER_FILES = frozenset(("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"))
_SAVES_MEMORY = (
    "The weights stay small on NVIDIA GPUs from Turing on (compute capability 7.5: T4, A100, RTX 4090, H100, "
    "B200), and are multiplied in 16 bits. That saves memory, and time in small batches."
)
_OLDER_GPUS = "Older ones, such as the A100, multiply in 16 bits and only save memory."
_IN_INT8 = (
    "NVIDIA GPUs from Turing to Hopper (compute capability 7.5 to 9.0: T4, A100, RTX 4090, H100) multiply in "
    "INT8, which saves time and memory. On Blackwell, prefer fp8."
)
# By target, for outputs whose inputs are quantized too.
_WITH_QUANTIZED_INPUTS = {
    FP8.name: (
        "NVIDIA GPUs from Ada on (compute capability 8.9: RTX 4090, L40S, H100, B200) multiply in FP8, "
        f"which saves time and memory. {_OLDER_GPUS}"
    ),
    FP8_BLOCK.name: (
        "NVIDIA GPUs from Hopper on (compute capability 9.0: H100, B200) multiply in FP8, which saves time "
        f"and memory. {_OLDER_GPUS}"
    ),
    INT8.name: _IN_INT8,
    W8A8.name: _IN_INT8,
    NVFP4.name: (
        "NVIDIA's Blackwell GPUs (compute capability 10.0: B200, RTX 5090) multiply in FP4, which saves time "
        f"and memory. {_OLDER_GPUS}"
    ),
}
_WITH_WEIGHTS_ONLY = {
    **dict.fromkeys((scheme.name for scheme in (FP8, FP8_BLOCK, INT8, NVFP4, W4A16)), _SAVES_MEMORY),
    MXFP8.name: (
        "NVIDIA's Blackwell GPUs (compute capability 10.0: B200, RTX 5090) quantize the inputs too and "
        f"multiply in MXFP8, which saves time and memory. {_OLDER_GPUS}"
    ),
}


def vllm_usage(record: OutputRecord, location: Location) -> str:
    fetching, model = folder_for_command(location, join(location.folder, record.folder))
    return "\n\n".join([shell(*fetching, ["vllm", "serve", model]), *_remarks(record)])


def _remarks(record: OutputRecord) -> Iterator[str]:
    has_quantized_inputs = record.hints.has_dynamic_inputs or record.options.calibration is not None
    gains = _WITH_QUANTIZED_INPUTS if has_quantized_inputs else _WITH_WEIGHTS_ONLY
    if record.target in gains:
        yield gains[record.target]
    model = vllm_class(record.hints.class_name)
    if model and not model.is_listed:
        yield (
            f"vLLM {VLLM_VERSION} does not list this architecture, and falls back on its generic backend for "
            "transformers' models. That loads the weights of such a model, and may still fail to run it."
        )
    elif model and not model.was_loaded and record.target in gains:
        yield (
            f"vLLM {VLLM_VERSION} lists this architecture, but no quantized model of it has been loaded "
            "there. Check its answers before you rely on it."
        )
    if _TOKENIZER_FILES.isdisjoint(posixpath.basename(file.path) for file in record.files):
        yield "There is no tokenizer here, so name one with `--tokenizer`."
    if record.hints.custom_code:
        yield "The repo has code of its own. Read it before you pass `--trust-remote-code`."
