"""Outputs on disk, and what a new output means for the files that are there already."""
