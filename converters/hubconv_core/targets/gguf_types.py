"""Which GGUF type each tensor gets under each `gguf:` target. It imports nothing heavy."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Mix:
    summary: str
    base: str
    # What an attention's value projection, a fused qkv and a feed-forward's down projection are lifted to.
    value: str | None = None
    qkv: str | None = None
    down: str | None = None

    def type_for(self, name: str) -> str:
        """For a denoiser. Language models follow `llama_cpp/mixes.py`."""
        for lifted, role in ((self.qkv, _QKV), (self.value, _VALUE), (self.down, _DOWN)):
            if lifted and role.search(name):
                return lifted
        return self.base


MIXES = {
    "f32": Mix("32-bit float", "F32"),
    "f16": Mix("16-bit float", "F16"),
    "bf16": Mix("16-bit brain float", "BF16"),
    "q8_0": Mix("8.5 bits a weight; also plain `gguf`", "Q8_0"),
    "q6_k": Mix("6.6 bits a weight", "Q6_K"),
    "q5_k_m": Mix("5.5 bits, and 6.6 for sensitive layers", "Q5_K", "Q6_K", "Q6_K", "Q6_K"),
    "q5_k_s": Mix("5.5 bits a weight", "Q5_K"),
    "q5_1": Mix("6 bits a weight, in blocks of 32", "Q5_1"),
    "q5_0": Mix("5.5 bits a weight, in blocks of 32", "Q5_0"),
    "q4_k_m": Mix("4.5 bits, and up to 6.6 for sensitive layers", "Q4_K", "Q6_K", "Q5_K", "Q6_K"),
    "q4_k_s": Mix("4.5 bits a weight", "Q4_K"),
    "q4_1": Mix("5 bits a weight, in blocks of 32", "Q4_1"),
    "q4_0": Mix("4.5 bits a weight, in blocks of 32", "Q4_0"),
    "q3_k_l": Mix("3.4 bits, and up to 5.5 for sensitive layers", "Q3_K", "Q5_K", "Q4_K", "Q5_K"),
    "q3_k_m": Mix("3.4 bits, and 4.5 for sensitive layers", "Q3_K", "Q4_K", "Q4_K", "Q4_K"),
    "q3_k_s": Mix("3.4 bits a weight", "Q3_K"),
    "q2_k": Mix("2.6 bits, and 3.4 for sensitive layers", "Q2_K", "Q3_K", None, "Q3_K"),
}
# ComfyUI-GGUF refuses every other architecture.
IMAGE_ARCHITECTURES = (
    "flux",
    "sd1",
    "sdxl",
    "sd3",
    "aura",
    "hidream",
    "cosmos",
    "ltxv",
    "hyvid",
    "wan",
    "lumina2",
    "qwen_image",
)
TENSOR_TYPES = tuple(dict.fromkeys(mix.base for mix in MIXES.values()))
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}

_VALUE = re.compile(r"(^|\.)(to_v|v|v_proj|add_v_proj)\.weight$")
_QKV = re.compile(r"qkv(_proj)?\.weight$")
_DOWN = re.compile(r"(down_proj|\.net\.2|mlp\.2|mlp\.fc2|ffn\.2|\.w2)\.weight$")


def fitting(dtype: str, columns: int) -> str:
    """A row must be whole blocks. As in llama.cpp, a K type falls back to blocks of 32, and those to F16."""
    if dtype in _FALLBACKS and columns % 256:
        dtype = _FALLBACKS[dtype]
    return "F16" if dtype[0] == "Q" and columns % 32 else dtype
