"""A tokenizer's files as the `tokenizer.*` keys of a GGUF."""
