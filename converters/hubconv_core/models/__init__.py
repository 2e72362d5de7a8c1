"""What hubconv knows about each kind of model. The knowledge is in the TOML files in `families/`."""
