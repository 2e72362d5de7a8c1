"""One module for each entry of `tables/loaders.py`, with all that hubconv knows about that loader."""
