"""File formats: how bytes are laid out, with no knowledge of models."""
