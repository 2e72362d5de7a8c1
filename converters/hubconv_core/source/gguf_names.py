"""What the names of GGUF files say: their type, and whether they hold a model at all."""

import posixpath
import re

# As in `model-UD-Q4_K_XL.gguf`, `model.i1-IQ2_M.gguf` and `ggml-model-f16.gguf`.
_TYPE = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d(?:_[a-z\d]{1,3})*|B?FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z\d])",
    re.IGNORECASE,
)
# Files that llama.cpp loads beside a model. They are named by their type too.
_COMPANION = re.compile(r"mmproj|^(?:mtp|vocoder|tokenizer|eagle3|dflash)-", re.IGNORECASE)


def type_in(path: str) -> str | None:
    """Gives the type in a file's name, or else in its folder's, in upper case."""
    found = _TYPE.findall(path)
    return found[-1].upper() if found else None


def is_imatrix_name(path: str) -> bool:
    """Tells an importance matrix from a model that was made with one, whose name has its type too."""
    name = posixpath.basename(path).lower()
    return name.endswith(".gguf") and "imatrix" in name and not type_in(name)


def is_companion_name(path: str) -> bool:
    return bool(_COMPANION.search(posixpath.basename(path)))
