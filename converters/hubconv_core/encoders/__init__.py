"""Encoders: what one source tensor is stored as, and how a chunk of it gets there."""
