"""`hubconv.calibrate` and `hubconv.load_quantized`, which need torch."""
