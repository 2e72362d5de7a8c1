"""Puts a single file's weights into the folders of a diffusers base: `--onto BASE --for diffusers`."""
