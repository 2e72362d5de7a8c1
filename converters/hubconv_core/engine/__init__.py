"""Moves the bytes that a plan describes."""
