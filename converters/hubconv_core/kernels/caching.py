"""Numba's cache of compiled kernels, made safe to lose: whatever is wrong with it, the kernel is compiled.

This subclasses Numba's internals, which is why pyproject.toml bounds its version.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _TolerantCache(function)
    except RuntimeError:
        # Neither the installation nor the home folder can be written to.
        return NullCache()


class _Checksummed(CompileResultCacheImpl):
    """Stores a kernel with its checksum.

    Machine code with a flipped bit would crash, or write wrong weights.
    """

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        content = dumps(super().reduce(compiled))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        checksum, content = stored
        if hashlib.sha256(content).digest() != checksum:
            raise ValueError("The compiled kernel is damaged.")
        return super().rebuild(context, pickle.loads(content))


class _TolerantCache(FunctionCache):
    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method imports all that compiling needs, even SciPy. Loading needs only its runtime.
        rtsys.initialize(context)
        try:
            compiled = self._load_overload(signature, context)
        except Exception:
            # Unpickling a damaged file can raise anything. An empty index lets the next save mend it.
            with suppress(OSError):
                self.flush()
            return None
        # Two processes that compile at once can give two signatures the same file.
        return compiled if compiled and compiled.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        # Numba watches only a kernel's own file, and would miss a fix in a helper that it inlines.
        return *super()._index_key(signature, codegen), _hash_of_kernels()


@cache
def _hash_of_kernels() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
