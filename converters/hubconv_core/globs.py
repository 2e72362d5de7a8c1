"""Matching tensor names against shell-style patterns."""

import fnmatch
import re
from collections.abc import Iterable


class Globs:
    """A pattern matches a whole name or the module above it: `lm_head` matches `lm_head.weight`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        # Less the anchor that ends each translation.
        forms = "|".join(fnmatch.translate(pattern)[:-2] for pattern in patterns)
        self._regex = re.compile(rf"(?:{forms})(?:\.|\Z)" if forms else "(?!)")

    def match(self, name: str, prefix: str = "") -> bool:
        """Tells whether `name` matches, with or without its wrapper `prefix`."""
        if self._regex.match(name):
            return True
        return bool(prefix and self._regex.match(name.removeprefix(prefix)))
