"""Reads a model that MLX saved as the model of transformers that it was made from."""
