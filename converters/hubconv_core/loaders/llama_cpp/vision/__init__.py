"""A multimodal model's `mmproj`: the towers that turn pictures and sound into the language model's inputs.

Tensor names, keys and assumed settings follow tools/mtmd of llama.cpp b9222 and f5e6915.
"""
