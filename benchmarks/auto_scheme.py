"""auto-round's AutoScheme, as a peer. It runs in an environment of its own."""

import json
import sys
from pathlib import Path

from auto_round import AutoRound, AutoScheme
from transformers import AutoTokenizer

_TOKENS = 512
_OPTIONS = ["GGUF:Q2_K_S", "GGUF:Q3_K_S", "GGUF:Q4_K_S", "GGUF:Q5_K_S", "GGUF:Q6_K", "GGUF:Q8_0"]


def convert(source: str, text: str, bits: str, output: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer.encode(Path(text).read_text(encoding="utf-8"))
    # It drops any sample that is shorter than its length, so each has a few tokens to spare.
    starts = range(0, len(tokens) - _TOKENS - 8, _TOKENS)
    samples = [tokenizer.decode(tokens[start : start + _TOKENS + 8]) for start in starts]
    dataset = Path(output).with_name("samples.json")
    dataset.write_text(json.dumps(samples), encoding="utf-8")
    sampling = {"dataset": str(dataset), "nsamples": len(samples), "seqlen": _TOKENS, "batch_size": 1}
    # It scores the types on as many samples as it does by default, and rounds by all of them.
    scheme = AutoScheme(avg_bits=float(bits), options=_OPTIONS, dataset=str(dataset), low_gpu_mem_usage=False)
    settings = {"iters": 0, "device_map": "cpu", "amp": False, "enable_torch_compile": False}
    AutoRound(source, scheme=scheme, **sampling, **settings).quantize_and_save(output, format="gguf:q4_k_s")


if __name__ == "__main__":
    convert(*sys.argv[1:])
