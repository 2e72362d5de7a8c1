"""Numba kernels. Importing one loads Numba, so callers import them at first use."""
