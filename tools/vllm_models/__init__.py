"""Draws what hubconv knows about vLLM's models from vLLM itself."""
