"""Every model type of the installed transformers, at a tiny size, through hubconv and back."""
