"""Calibrated quantization. Only `file.py` works without torch, and only it is imported to convert."""
