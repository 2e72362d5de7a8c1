"""Checks an output against its receipt and its source, without the kernels that wrote it."""
