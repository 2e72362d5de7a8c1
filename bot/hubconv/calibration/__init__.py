"""Everything that runs a model under torch: `hubconv calibrate` and `load_quantized`."""
