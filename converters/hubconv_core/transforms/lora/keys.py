"""Splits an adapter's key into the module that it changes and the tensor's role, in each trainer's dialect.

The dialects are those of PEFT, and of comfy/lora.py, lora_convert.py and weight_adapter/ in ComfyUI 0.29.
"""

import re
from collections.abc import Collection

MAX_KEY_LENGTH = 300
LOHA_ROLES = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2")
LOKR_ROLES = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")

_PAIR = re.compile(
    r"(?P<module>.+?)(?:"
    r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(?P<side>up|down|mid)(?:\.[\w-]+)?\.weight"
    r"|\.lora_(?P<letter>[AB])(?:(?:\.[\w-]+)?\.(?P<kind>weight|bias))?)"
)
_LOHA = {role: role for role in LOHA_ROLES}
_LOKR = {role: role for role in LOKR_ROLES}
_TOKENS = {"token_adapter.trainable_tokens_delta": "tokens", "trainable_tokens_delta": "tokens"}
# For each `peft_type`: how its further keys end, and the role of each. Any file that PEFT did not save
# counts as "LORA".
ENDINGS: dict[str, dict[str, str]] = {
    "LORA": {
        "weight.diff": "diff",
        "bias.diff": "diff_b",
        **{role: role for role in ("alpha", "diff", "diff_b", "dora_scale", "set_weight", "reshape_weight")},
        "w_norm": "diff",
        "b_norm": "diff_b",
        "lora_embedding_A": "embedding_down",
        "lora_embedding_B": "embedding_up",
        "lora_magnitude_vector": "magnitude",
        "lora_magnitude_vector.weight": "magnitude",
        "lora_magnitude_vector.default.weight": "magnitude",
        **_LOHA,
        **_LOKR,
        **_TOKENS,
    },
    "ADALORA": {"lora_A": "down", "lora_B": "up", "lora_E": "weights_of_ranks"},
    "IA3": {"ia3_l": "multipliers"},
    "LOHA": _LOHA,
    "LOKR": _LOKR,
    "LN_TUNING": {},
    "TRAINABLE_TOKENS": _TOKENS,
}
# Each of these is replaced in a key, in order, before the key is read.
_RESPELLINGS = (
    # XLabs and USO name Flux's layers after their own attention processors.
    (".processor.qkv_lora1.", ".img_attn.qkv.lora."),
    (".processor.qkv_lora2.", ".txt_attn.qkv.lora."),
    (".processor.proj_lora1.", ".img_attn.proj.lora."),
    (".processor.proj_lora2.", ".txt_attn.proj.lora."),
    (".processor.qkv_lora.", ".linear1_qkv.lora."),
    (".processor.proj_lora.", ".linear2.lora."),
    # diffusers' attention processors name a projection through themselves.
    (".processor.to_out", ".to_out.0"),
    (".processor.", "."),
)
# LightX2V's name for a difference to a block's table of modulations.
_MODULATION_DIFF = re.compile(r"\.diff_m$")
# Black Forest Labs' control LoRAs hold each norm's new scale whole. These two keys tell such a file.
_BFL_KEYS = {"img_in.lora_A.weight", "single_blocks.0.norm.key_norm.scale"}


def is_bfl_control(keys: Collection[str]) -> bool:
    return all(key in keys for key in _BFL_KEYS)


def parse_key(key: str, method: str, *, is_bfl: bool = False) -> tuple[str, str | None]:
    """Gives the module that a key belongs to, and the tensor's role in it, which is None if unknown."""
    if len(key) > MAX_KEY_LENGTH:
        return "", None
    if is_bfl and key.endswith("_norm.scale"):
        return key.removesuffix(".scale"), "set_weight"
    for old, new in _RESPELLINGS:
        key = key.replace(old, new)
    key = _MODULATION_DIFF.sub(".modulation.diff", key)
    for ending, role in ENDINGS[method].items():
        if key.endswith(f".{ending}"):
            return key.removesuffix(f".{ending}"), role
    found = _PAIR.fullmatch(key) if method == "LORA" else None
    if not found:
        return "", None
    role = found["side"] or {"A": "down", "B": "up"}[found["letter"]]
    return found["module"], f"{role}_bias" if found["kind"] == "bias" else role
