"""What the card says about running a language model, drawn from the keys of its files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gguf import Keys, PoolingType

from hubconv_core.formats.gguf_keys import StoredKeys
from hubconv_core.hints import Hints, Use
from hubconv_core.tables.prompt_formats import prompt_format_of
from hubconv_core.writers.gguf_facts.cache_size import ENCODERS, cache_size
from hubconv_core.writers.gguf_facts.sampling import SAMPLING_PREFIX

_USUAL_CONTEXT = 8192
# Each output's entry in the receipt has a copy.
_LONGEST_TEMPLATE = 20_000
_MOST_SETTINGS = 12
_POOLED = (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST)
_PROJECTOR_KEYS = {"pictures": Keys.Clip.HAS_VISION_ENCODER, "audio": Keys.Clip.HAS_AUDIO_ENCODER}
_USES_BY_ARCHITECTURE = {"clip": Use.PROJECTOR, "t5": Use.TEXT_TO_TEXT}


def with_card_hints(hints: Hints, files: Sequence[Mapping[str, bytes]], tensor_names: Iterable[str]) -> Hints:
    """Adds the facts. `files` has the keys of the model with those tensors, and then its companions'."""
    keys = StoredKeys(files[0])
    use = _use_of(keys)
    length = keys.count(Keys.LLM.CONTEXT_LENGTH)
    context = min(length, _USUAL_CONTEXT)
    cache = cache_size(keys, tensor_names, context) if context else None
    template = keys.text(Keys.Tokenizer.CHAT_TEMPLATE) if use is Use.CHAT else ""
    known = prompt_format_of(template)
    return replace(
        hints,
        use=use,
        takes=tuple(
            kind for kind, key in _PROJECTOR_KEYS.items() if any(StoredKeys(f).count(key) for f in files)
        ),
        context_length=length,
        cache_context=0 if cache is None else context,
        cache_bytes=cache or 0,
        prompt_format=known.name if known else "",
        chat_template="" if known or len(template) > _LONGEST_TEMPLATE else template,
        sampling=_sampling(files[0], keys),
    )


def _use_of(keys: StoredKeys) -> Use:
    pooling = keys.count(Keys.LLM.POOLING_TYPE)
    if pooling == PoolingType.RANK:
        return Use.RERANKING
    if pooling in _POOLED:
        return Use.EMBEDDING
    if keys.architecture in ENCODERS:
        return Use.TOKEN_EMBEDDING
    if keys.architecture in _USES_BY_ARCHITECTURE:
        return _USES_BY_ARCHITECTURE[keys.architecture]
    return Use.CHAT if keys.text(Keys.Tokenizer.CHAT_TEMPLATE) else Use.COMPLETION


def _sampling(fields: Mapping[str, bytes], keys: StoredKeys) -> tuple[str, ...]:
    names = [key.removeprefix(SAMPLING_PREFIX) for key in fields if key.startswith(SAMPLING_PREFIX)]
    values = {name[:20]: keys.value(SAMPLING_PREFIX + name) for name in names[:_MOST_SETTINGS]}
    return tuple(f"{name} {value:g}" for name, value in values.items() if isinstance(value, int | float))
