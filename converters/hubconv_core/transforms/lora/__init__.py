"""Baking LoRAs and other adapters into weights."""
