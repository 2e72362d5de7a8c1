"""What a language model's GGUF says about itself: keys for its header, and hints for its card."""
