"""The model card, rendered from a receipt."""
