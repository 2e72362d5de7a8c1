"""Gives MLX's names back as transformers has them."""

from hubconv_core.models.mlx_types import MlxType


def with_own_prefix(name: str, rules: MlxType) -> str:
    """Applies the longest of MLX's prefixes that the name has. Of equal ones, the first is the usual."""
    matching = [(own, in_mlx) for own, in_mlx in rules.prefixes if name.startswith(in_mlx)]
    own, in_mlx = max(matching, key=lambda pair: len(pair[1]), default=("", ""))
    return own + name.removeprefix(in_mlx)


def with_own_words(name: str, rules: MlxType) -> str:
    for own, in_mlx in rules.renames:
        name = f".{name}.".replace(f".{in_mlx}.", f".{own}.")[1:-1]
    return name


def split_at(name: str, words: str) -> tuple[str, str] | None:
    """Gives what stands before these dotted words, with its dot, and the one word that follows them."""
    module, _, kind = name.rpartition(".")
    return (module.removesuffix(words), kind) if f".{module}".endswith(f".{words}") else None


def as_one_matrix(name: str, rules: MlxType) -> str:
    """Names the matrix of transformers that a weight holds. For a stack, that is its first expert's."""
    name = with_own_prefix(name, rules)
    if experts := rules.experts:
        for own, stacked in zip(experts.names, experts.stacked_names, strict=True):
            if found := split_at(name, f"{experts.stacked_module}.{stacked}"):
                return f"{found[0]}{experts.module}.0.{own}.{found[1]}"
    return with_own_words(name, rules)
