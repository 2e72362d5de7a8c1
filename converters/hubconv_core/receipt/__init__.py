"""The receipt: what an output was made from, and the hashes by which a rerun knows it."""
