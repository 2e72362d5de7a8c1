"""Matching tensor names against shell-style patterns."""

import fnmatch
import re
from collections.abc import Iterable


class Globs:
    """A pattern matches a whole name or the module above it: `lm_head` matches `lm_head.weight`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        forms = [fnmatch.translate(form) for pattern in patterns for form in (pattern, f"{pattern}.*")]
        self._regex = re.compile("|".join(forms) or "(?!)")

    def match(self, name: str, prefix: str = "") -> bool:
        """Whether `name` matches, with or without its wrapper `prefix`."""
        if self._regex.match(name):
            return True
        return bool(prefix and self._regex.match(name.removeprefix(prefix)))
