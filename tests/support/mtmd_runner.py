"""Has llama.cpp's libraries answer a prompt with one picture or sound in it, and prints the values as JSON.

It is a program of its own, since llama.cpp ends the process when an assertion fails. Its arguments are the
folder of the libraries, the model, the mmproj, a file of raw RGB bytes or float samples, and for a picture
its width and height.
"""

import ctypes
import json
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

PROMPT = b"It was <__media__> that struck."
TEXT_CHUNK = 0


def structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


class Libraries:
    def __init__(self, folder):
        self._libraries = [ctypes.CDLL(min(Path(folder).glob(f"lib{name}.*"))) for name in ("llama", "mtmd")]

    def has(self, name):
        return any(hasattr(library, name) for library in self._libraries)

    def call(self, name, result, *arguments):
        function = next(getattr(library, name) for library in self._libraries if hasattr(library, name))
        function.restype = result
        value = function(*arguments)
        if result is c_void_p:
            assert value, f"{name} failed"
            return c_void_p(value)
        return value


def main(folder, model_path, mmproj_path, media_path, *size):
    libraries = Libraries(folder)
    call = libraries.call
    # Two structures have gained a field since b9222. The fields that stay at their defaults are one blob.
    is_newer = libraries.has("mtmd_support_audio_stream")
    rest = ("rest", c_size_t * 64)
    mtmd_settings = structure(
        ("use_gpu", c_bool),
        *([("device", c_void_p)] if is_newer else []),
        ("print_timings", c_bool),
        ("threads", c_int),
        ("markers", c_void_p * 2),
        ("flash_attention", c_int),
        ("warmup", c_bool),
        ("least_image_tokens", c_int),
        ("most_image_tokens", c_int),
        rest,
    )
    text = structure(
        ("text", c_char_p),
        *([("length", c_size_t)] if is_newer else []),
        ("add_special", c_bool),
        ("parse_special", c_bool),
    )(text=PROMPT, length=len(PROMPT), parse_special=True)

    call("llama_backend_init", None)
    defaults = call("llama_model_default_params", structure(rest))
    model = call("llama_model_load_from_file", c_void_p, model_path.encode(), defaults)
    defaults = call("llama_context_default_params", structure(rest))
    context = call("llama_init_from_model", c_void_p, model, defaults)
    call("llama_set_n_threads", None, context, 1, 1)
    settings = call("mtmd_context_params_default", mtmd_settings)
    settings.use_gpu = False
    settings.threads = 1
    settings.flash_attention = 0
    settings.warmup = False
    # No picture is then resized for being too small.
    settings.least_image_tokens = 1
    settings.most_image_tokens = 256
    mtmd = call("mtmd_init_from_file", c_void_p, mmproj_path.encode(), model, settings)

    media = Path(media_path).read_bytes()
    if size:
        bitmap = call("mtmd_bitmap_init", c_void_p, *map(int, size), media)
    else:
        bitmap = call("mtmd_bitmap_init_from_audio", c_void_p, c_size_t(len(media) // 4), media)
    chunks = call("mtmd_input_chunks_init", c_void_p)
    assert call("mtmd_tokenize", c_int, mtmd, chunks, ctypes.byref(text), ctypes.byref(bitmap), 1) == 0

    width = call("llama_model_n_embd_inp", c_int, model)
    # The picture's or sound's own are None.
    tokens = []
    embeddings = []
    position = c_int(0)
    for number in range(call("mtmd_input_chunks_size", c_size_t, chunks)):
        chunk = call("mtmd_input_chunks_get", c_void_p, chunks, c_size_t(number))
        arguments = mtmd, context, chunk, position, 0, 512, True
        assert call("mtmd_helper_eval_chunk_single", c_int, *arguments, ctypes.byref(position)) == 0
        count = call("mtmd_input_chunk_get_n_tokens", c_size_t, chunk)
        if call("mtmd_input_chunk_get_type", c_int, chunk) == TEXT_CHUNK:
            found = call("mtmd_input_chunk_get_tokens_text", POINTER(c_int), chunk, ctypes.byref(c_size_t()))
            tokens += found[:count]
        else:
            assert call("mtmd_encode_chunk", c_int, mtmd, chunk) == 0
            tokens += [None] * count
            embeddings += call("mtmd_get_output_embd", POINTER(c_float), mtmd)[: count * width]
    vocabulary = call("llama_vocab_n_tokens", c_int, call("llama_model_get_vocab", c_void_p, model))
    logits = call("llama_get_logits_ith", POINTER(c_float), context, -1)[:vocabulary]
    json.dump({"tokens": tokens, "embeddings": embeddings, "logits": logits}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
