"""Quantized layers that run in torch, and the files that hold them."""
