"""Runs a language model a layer at a time, for an importance matrix or to evaluate an output."""
