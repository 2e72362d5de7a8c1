"""The memory that llama.cpp sets aside for one conversation: its KV cache and any recurrent state.

The rules are those of `create_memory` in src/llama-model.cpp and of src/llama-hparams.cpp, llama.cpp f5e6915.
"""

import re
from collections.abc import Iterable

from gguf import Keys

from hubconv_core.formats.gguf_keys import StoredKeys

# These read a whole text at once, and keep nothing.
ENCODERS = frozenset(
    (
        *("bert", "modern-bert", "neo-bert", "eurobert", "nomic-bert", "nomic-bert-moe"),
        *("jina-bert-v2", "jina-bert-v3", "gemma-embedding", "gemma-embedding2", "t5encoder"),
    )
)
# Where the file states no pattern, the last of every so many layers sees the whole context.
_WINDOW_PERIODS = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    **dict.fromkeys(
        ("afmoe", "cohere2", "exaone4", "exaone-moe", "llama4", "mellum", "muse-glimmer", "olmo2"), 4
    ),
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
}
_UNSTATED_WINDOWS = {"gemma2": 4096, "llama4": 8192}
# Later layers read an earlier one's cache, whatever the file says.
_LAYERS_WITH_CACHE = {"gemma3n": 20}
_MOST_LAYERS = 1024
_CELL_PADDING = 256
# A sliding window's cache also holds one batch.
_BATCH = 512
_CACHE_BYTES = 2
_STATE_BYTES = 4
_RECURRENT = re.compile(r"blk\.(\d{1,6})\.(?:ssm_|shortconv|time_mix)")
_ATTENTION = re.compile(r"blk\.(\d{1,6})\.attn_output\.")


def cache_size(keys: StoredKeys, tensor_names: Iterable[str], context: int) -> int | None:
    """Gives the bytes for that many tokens, with llama.cpp's defaults. It is None if the keys do not tell."""
    if keys.architecture in ENCODERS:
        return 0
    layers = keys.count(Keys.LLM.BLOCK_COUNT) - keys.count(Keys.LLM.NEXTN_PREDICT_LAYERS)
    if not 0 < layers <= _MOST_LAYERS:
        return None
    names = list(tensor_names)
    recurrent = _layers_with(_RECURRENT, names).intersection(range(layers))
    only_recurrent = recurrent - _layers_with(_ATTENTION, names)
    heads = keys.for_each_layer(Keys.Attention.HEAD_COUNT, layers) or [0] * layers
    key_heads = keys.for_each_layer(Keys.Attention.HEAD_COUNT_KV, layers) or heads
    window = keys.count(Keys.Attention.SLIDING_WINDOW, _UNSTATED_WINDOWS.get(keys.architecture, 0))
    slides = _sliding_layers(keys, layers) if window else [False] * layers
    values = 0
    unshared = layers - keys.count(Keys.Attention.SHARED_KV_LAYERS)
    for layer in range(min(layers, _LAYERS_WITH_CACHE.get(keys.architecture, unshared))):
        if key_heads[layer] and layer not in only_recurrent:
            tokens = min(context, window + _BATCH) if slides[layer] else context
            width = key_heads[layer] * _head_width(keys, max(heads), slides=slides[layer])
            values += (tokens + -tokens % _CELL_PADDING) * (width + _indexer_width(keys))
    return _CACHE_BYTES * values + _STATE_BYTES * len(recurrent) * _state_size(keys, max(heads)) or None


def _layers_with(pattern: re.Pattern[str], names: Iterable[str]) -> set[int]:
    return {int(found[1]) for name in names if (found := pattern.match(name))}


def _sliding_layers(keys: StoredKeys, layers: int) -> list[bool]:
    key = Keys.Attention.SLIDING_WINDOW_PATTERN
    if isinstance(keys.value(key), list):
        return [bool(each) for each in keys.for_each_layer(key, layers) or [0] * layers]
    period = keys.count(key, _WINDOW_PERIODS.get(keys.architecture, 1))
    return [period == 0 or layer % period < period - 1 for layer in range(layers)]


def _head_width(keys: StoredKeys, heads: int, *, slides: bool) -> int:
    """Gives the values that one head caches for a token."""
    usual = keys.count(Keys.LLM.EMBEDDING_LENGTH) // max(heads, 1)
    key = keys.count(Keys.Attention.KEY_LENGTH, usual)
    value = keys.count(Keys.Attention.VALUE_LENGTH, usual)
    if keys.count(Keys.Attention.KEY_LENGTH_MLA):
        # Latent attention reads its values out of the keys.
        return key
    if slides:
        return keys.count(Keys.Attention.KEY_LENGTH_SWA, key) + keys.count(
            Keys.Attention.VALUE_LENGTH_SWA, value
        )
    return key + value


def _indexer_width(keys: StoredKeys) -> int:
    """Gives the values that sparse attention caches for a token, to choose the tokens to look at."""
    width = keys.count(Keys.Attention.Indexer.KEY_LENGTH)
    return width if keys.count(Keys.Attention.KEY_LENGTH_MLA) else 2 * width


def _state_size(keys: StoredKeys, heads: int) -> int:
    """Gives the values that one recurrent layer keeps, however long the text."""
    width = keys.count(Keys.LLM.EMBEDDING_LENGTH)
    if head := keys.count(Keys.WKV.HEAD_SIZE):
        return width * (head + keys.count(Keys.LLM.TOKEN_SHIFT_COUNT, 2))
    if kernel := keys.count(Keys.ShortConv.L_CACHE):
        return width * (kernel - 1)
    history = max(keys.count(Keys.SSM.CONV_KERNEL) - 1, 0)
    if head := keys.count(Keys.KDA.HEAD_DIM):
        return heads * head * (3 * history + head)
    inner = keys.count(Keys.SSM.INNER_SIZE)
    state = keys.count(Keys.SSM.STATE_SIZE)
    return history * (inner + 2 * keys.count(Keys.SSM.GROUP_COUNT) * state) + state * inner
