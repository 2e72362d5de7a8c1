"""Checkpoint in, checkpoint out, reading no weights."""
