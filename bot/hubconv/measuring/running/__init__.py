"""The parts that need torch and transformers."""
