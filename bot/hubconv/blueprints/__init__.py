"""Learns a model's blueprint from the installed transformers or diffusers. `asking` imports neither."""
