"""hubconv's web page, for a Hugging Face Space or for `hubconv serve`."""

__all__: list[str] = []
