"""Generates the catalogue of blueprints from the installed transformers and diffusers."""
