"""The compressed-tensors format, which transformers and vLLM both read, each by rules of its own."""
