"""Learns a model's blueprint from the installed transformers. Only `asking` can be imported without it."""
