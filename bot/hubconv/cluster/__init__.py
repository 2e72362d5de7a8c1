"""Connects to Ray, and spreads the files of one conversion over its workers."""
