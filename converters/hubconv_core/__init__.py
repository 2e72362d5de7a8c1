"""The converter core: plan from headers, then stream. Internal; the public API is `hubconv`."""

__version__ = "0.1.0"
__all__: list[str] = []
