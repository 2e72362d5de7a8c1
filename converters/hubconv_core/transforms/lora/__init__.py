"""Baking LoRAs into weights."""
