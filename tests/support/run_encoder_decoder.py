"""Prints an encoder-decoder's last logits from libllama. It is a program, since llama.cpp may abort."""

import ctypes
import json
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path


class Parameters(ctypes.Structure):
    """Has room for the parameters of a model or a context, which are only passed on."""

    _fields_ = (("opaque", ctypes.c_char * 1024),)


class Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("pointers", c_void_p * 32))


def main(program, path, tokens, decoder_tokens):
    folder = Path(program).resolve().parent
    library = ctypes.CDLL(
        next(file for each in (folder, folder.parent / "lib") for file in each.glob("libllama.so"))
    )

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    call("backend_init", None)
    defaults = call("model_default_params", Parameters)
    model = c_void_p(call("model_load_from_file", c_void_p, c_char_p(path.encode()), defaults))
    assert model, "the model did not load"
    context = c_void_p(call("init_from_model", c_void_p, model, call("context_default_params", Parameters)))
    call("set_n_threads", None, context, 1, 1)
    for step, listed in (("encode", json.loads(tokens)), ("decode", json.loads(decoder_tokens))):
        array = (c_int32 * len(listed))(*listed)
        assert call(step, c_int32, context, call("batch_get_one", Batch, array, len(listed))) == 0
    size = call("vocab_n_tokens", c_int32, c_void_p(call("model_get_vocab", c_void_p, model)))
    json.dump(call("get_logits_ith", POINTER(c_float), context, -1)[:size], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
